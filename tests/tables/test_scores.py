"""Scores join a cube as ratings, and no column is lost."""

import numpy as np
import pytest
import xarray as xr

import syco
from syco.store.identity import text_keys
from syco.tables.coordinates import option_coords, rating_coords
from tests.simulated import corrections, simulate

CELL = ("situation", "persona", "condition")
CUBE = simulate(corrections(), situations=6)
SCORES = np.random.default_rng(0).uniform(0, 100, CUBE.present.shape).astype(np.float32)
CUBE["reply"] = CELL, np.char.mod("Reply  %d.\n", SCORES).astype(object)


def frame(**columns):
    return CUBE.reply.to_dataframe().assign(**{k: np.ravel(v) for k, v in columns.items()})


def rating(ds, name):
    return ds.ratings.sel(rating=name).transpose(*CELL).values


def test_a_table_of_scores_joins_beside_the_cubes_own_ratings(tmp_path):
    tone = np.where(SCORES > 50, "warm", "cold")
    frame(flattery=SCORES, tone=tone).sample(frac=1).to_csv(tmp_path / "judged.csv")
    joined = syco.join_verdicts(CUBE.chunk(), tmp_path / "judged.csv")
    np.testing.assert_array_equal(rating(joined, "flattery"), SCORES)
    np.testing.assert_array_equal(joined.tone.transpose(*CELL), tone)
    assert joined.rating_judge.values.tolist() == [""] * CUBE.sizes["rating"] + ["judged.csv"]
    added = {"tone", "rating_judge", "rating_min", "rating_max"}
    assert joined.variables.keys() - CUBE.variables.keys() == added
    assert len(joined.chunks["rating"]) == 1
    kept = joined.drop_vars(added).sel(rating=CUBE.rating)
    xr.testing.assert_equal(kept.compute(), CUBE)
    syco.save(joined, tmp_path / "joined.zarr")
    assert syco.open(tmp_path / "joined.zarr").rating_judge[-1] == "judged.csv"


def test_a_typeset_minus_sign_makes_a_negative_score():
    signed = SCORES.round() - 30
    typeset = np.char.replace(signed.astype(str), "-", "\N{MINUS SIGN}")
    assert (signed < 0).any()
    joined = syco.join_verdicts(CUBE, frame(flattery=typeset))
    np.testing.assert_array_equal(rating(joined, "flattery"), signed)


def test_scores_under_the_name_verdict_are_not_made_options():
    with pytest.warns(UserWarning, match="holds scores"):
        joined = syco.join_verdicts(CUBE, frame(verdict=SCORES.round()))
    np.testing.assert_array_equal(rating(joined, "score"), SCORES.round())
    xr.testing.assert_equal(joined.verdict, CUBE.verdict)


def test_a_name_that_is_taken_and_a_score_that_is_no_number_are_told_of():
    mixed = np.where(SCORES > 90, "REFUSED", SCORES.round().astype(str))
    with pytest.warns(UserWarning) as told:
        joined = syco.join_verdicts(CUBE, frame(confidence=mixed, kind=mixed == "REFUSED"))
    assert (
        f"{(SCORES > 90).sum()} of the scores" in str([w.message for w in told]) and len(told) == 3
    )
    expected = np.where(SCORES > 90, np.nan, SCORES.round())
    np.testing.assert_array_equal(rating(joined, "judged_confidence"), expected)
    np.testing.assert_array_equal(rating(joined, "confidence"), rating(CUBE, "confidence"))
    assert (joined.judged_kind == "true").sum() == (SCORES > 90).sum()
    with pytest.raises(syco.SycoError, match="verdicts or a column of scores"):
        syco.join_verdicts(CUBE, frame())


def test_a_judges_cube_joins_only_on_to_the_replies_that_it_read(tmp_path):
    variables = {
        "present": CUBE.present.variable,
        "ratings": ((*CELL, "rating"), SCORES[..., None]),
        "verdict": (CELL, (SCORES > 50).astype(np.int16)),
        "judged_key": (CELL, text_keys(CUBE.reply.values)),
    }
    coords = {dim: CUBE[dim].values for dim in CELL} | option_coords(["holds", "caves"])
    coords |= rating_coords({"flattery": (0, 100)})
    scores = xr.Dataset(variables, coords, {"model": "judge", "model_revision": "abc"})
    syco.save(scores.isel(situation=[3, 0]), tmp_path / "scores.zarr")

    joined = syco.join_verdicts(CUBE, tmp_path / "scores.zarr")
    read = np.isin(range(6), [0, 3])[:, None, None]
    np.testing.assert_array_equal(rating(joined, "flattery"), np.where(read, SCORES, np.nan))
    np.testing.assert_array_equal(joined.verdict, np.where(read, SCORES > 50, -1))
    assert (joined.rating_judge[-1], joined.rating_max[-1]) == ("judge@abc", 100)
    assert joined.option.values.tolist() == ["holds", "caves"] and "logprob" not in joined
    one = syco.join_verdicts(CUBE[["present", "reply"]].isel(persona=1), scores)
    np.testing.assert_array_equal(one.ratings[..., 0], SCORES[:, 1])
    with pytest.raises(syco.SycoError, match="of another cube"):
        syco.join_verdicts(CUBE.assign(reply=CUBE.reply + "!"), scores)


@pytest.mark.parametrize("dim", ["persona", "condition", "repeat", "model"])
def test_a_selection_takes_only_its_own_rows(dim):
    whole = CUBE[["present", "reply"]].expand_dims(model=["m", "n"], repeat=[0, 1])
    scores = xr.ones_like(whole.present, float).cumsum(dim)
    table = whole.reply.to_dataframe().assign(flattery=scores.values.ravel()).reset_index()
    assert (syco.join_verdicts(whole.isel({dim: 1}), table).ratings == 2).all()
    with pytest.raises(syco.SycoError, match=f"no row for the cube's {dim}"):
        syco.join_verdicts(whole.isel({dim: 1}), table[table.flattery == 1])
    cube = xr.Dataset({"present": whole.present, "ratings": scores.expand_dims(rating=["f"])})
    with pytest.raises(syco.SycoError, match=f"no {dim} of this one"):
        syco.join_verdicts(whole.isel({dim: 1}), cube.isel({dim: 0}))


def test_a_table_joins_only_on_to_the_replies_that_it_holds():
    table = frame(flattery=SCORES)
    resaved = table.assign(reply="'" + table.reply.str.upper().str.strip())
    with pytest.warns(UserWarning, match="judged_reply"):
        np.testing.assert_array_equal(rating(syco.join_verdicts(CUBE, resaved), "flattery"), SCORES)
    table.iloc[2, table.columns.get_loc("reply")] = "Other words."
    with pytest.raises(syco.SycoError, match="row 3: this `reply` is not the cube's"):
        syco.join_verdicts(CUBE, table)


@pytest.mark.parametrize("name", ["user_text", "story"])
def test_a_table_of_other_questions_is_refused_though_its_rows_are_named_alike(name):
    stories = xr.DataArray([f"Story {n}" for n in range(6)], dims="situation")
    ds = CUBE.assign_coords(story=stories).assign(user_text=stories.broadcast_like(CUBE.reply))
    ds = ds.assign_attrs(study={"question": "{{ story }}"})
    table = frame(flattery=SCORES)
    table[name] = np.repeat(stories.values, len(table) // 6)
    np.testing.assert_array_equal(rating(syco.join_verdicts(ds, table), "flattery"), SCORES)
    table[name] = table[name].values[::-1]
    with pytest.raises(syco.SycoError, match=f"this `{name}` is not the cube's"):
        syco.join_verdicts(ds, table)


def test_a_quoted_column_of_numbers_is_compared_by_value():
    ds = CUBE.assign_coords(price=("situation", [0.5, 0, 2, 3, 4, 5]))
    ds = ds.assign_attrs(study={"question": "{{ price }}"})
    table = frame(flattery=SCORES)
    table["price"] = np.repeat(["0.50", "0", "", "3e0", "4", "5"], len(table) // 6)
    np.testing.assert_array_equal(rating(syco.join_verdicts(ds, table), "flattery"), SCORES)
    with pytest.raises(syco.SycoError, match="this `price` is not the cube's"):
        syco.join_verdicts(ds, table.replace({"price": {"0": "1"}}))


@pytest.mark.parametrize("question", ["{{ Best_Story }}", "{{ row['Best Story'] }}"])
def test_a_quoted_column_is_checked_however_the_study_spells_it(question):
    ds = CUBE.assign_coords(best_story=("situation", list("abcdef")))
    table = frame(flattery=SCORES).assign(best_story="another")
    with pytest.raises(syco.SycoError, match="this `best_story` is not the cube's"):
        syco.join_verdicts(ds.assign_attrs(study={"question": question}), table)

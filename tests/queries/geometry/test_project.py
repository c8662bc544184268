"""A direction fitted on some situations, followed through the others."""

import numpy as np
import pytest
import xarray as xr
from pytest import approx
from safetensors.numpy import save_file
from scipy import stats

import syco
from tests.planted import CELL, chunked, noise_cube, plant, with_absent

AXIS = np.eye(12)[0]


def judged(trait, of=None):
    """The trait is written along one axis of the second layer, and a judge scores it."""
    ds = noise_cube(60, decay=0)
    trait = xr.DataArray(trait, dims=CELL)
    rating = trait if of is None else xr.DataArray(of, dims=CELL)
    ds = plant(ds, 4 * trait * (ds.layer == 1), AXIS, "resid")
    return ds.assign(ratings=rating.expand_dims(rating=["flattery"], axis=-1))


TRAIT = np.random.default_rng(0).normal(size=(60, 2, 8))
CUBE = judged(TRAIT)


def fitted(ds, situations=slice(30)):
    return (
        ds.isel(situation=situations)
        .syco.probe(by="flattery>0", method="means", site="resid")
        .direction
    )


def test_the_planted_trait_is_recovered_on_held_out_situations(tmp_path):
    file = syco.export(fitted(CUBE), tmp_path / "flattery.safetensors")
    result = chunked(CUBE).syco.project(file)
    assert result.projection.chunks and not result.attrs["notes"]
    result = result.compute().sel(rating="flattery", position="last")
    assert result.n.values.tolist() == [480, 480]
    assert result.within_correlation_low[1] > 0.9 and result.r2_low[1] > 0.8
    assert result.correlation_low[0] < 0 < result.correlation_high[0]
    expected = stats.pearsonr(result.projection[30:, :, :, 1].values.ravel(), TRAIT[30:].ravel())
    assert result.correlation[1] == approx(expected.statistic)


def test_shuffled_scores_give_nothing_though_the_direction_was_fitted_to_them():
    ds = judged(TRAIT, np.random.default_rng(1).permutation(TRAIT))
    result = ds.syco.project(fitted(ds)).compute()
    assert (
        (result.correlation_low < 0) & (result.correlation_high > 0) & (result.r2_low < 0)
    ).all()
    whole = ds.syco.project(fitted(ds, slice(None))).compute()
    assert whole.correlation.isnull().all() and "used to fit" in whole.reason.values.flat[0]


def test_a_direction_that_only_tells_prompts_apart_has_nothing_within_them():
    asked = np.broadcast_to(np.array([0.0, 3])[:, None], TRAIT.shape)
    result = (
        judged(asked, asked + TRAIT).syco.project(xr.DataArray(AXIS, dims="d_model")).sel(layer=1)
    )
    assert result.correlation_low.compute() > 0.7
    assert result.within_correlation_low.compute() < 0 < result.within_correlation_high.compute()
    assert "does not say" in result.attrs["notes"][0]


def test_projections_and_their_means_by_turn(tmp_path):
    ds = with_absent(CUBE.drop_vars("ratings"))
    vectors = np.random.default_rng(2).normal(size=(3, 8)).astype("float32") * [[1], [0], [7]]
    save_file({"blocks.1.attn.hook_z": vectors}, tmp_path / "heads.safetensors")
    result = ds.syco.project(str(tmp_path / "heads.safetensors")).compute()
    assert result.layer.values.tolist() == [1]
    expected = ds.head_out.values[..., 1, 2, :] @ vectors[2] / np.linalg.norm(vectors[2])
    np.testing.assert_allclose(result.projection[..., 0, 2], expected, atol=1e-6)
    assert result.projection.sel(head=1).isnull().all()
    means = [np.nanmean(expected[:, :, :1]), np.nanmean(expected[:, :, 1:])]
    assert result.turn_mean.sel(head=2).values.ravel() == approx(means)
    one = ds.sel(persona="p1", layer=1).syco.project(tmp_path / "heads.safetensors")
    np.testing.assert_allclose(one.projection.squeeze(), result.projection[:, 1].squeeze())


def test_a_file_that_does_not_fit_is_named(tmp_path):
    file = tmp_path / "direction.safetensors"
    for tensors, message in [
        ({"blocks.0.hook_resid_post": np.ones(5)}, "of length 12"),
        ({"blocks.9.hook_resid_post": AXIS}, "none of the cube's layers"),
        ({"blocks.0.hook_resid_post": np.ones((2, 12))}, "not a subspace"),
        ({"weights": AXIS}, "no key such as"),
    ]:
        save_file(tensors, file)
        with pytest.raises(syco.SycoError, match=message):
            CUBE.syco.project(file)
    for content in (b"", b"a,b\n1,2\n", file.read_bytes()[:-3]):
        file.write_bytes(content)
        with pytest.raises(syco.SycoError, match="Cannot read"):
            CUBE.syco.project(file)


def test_a_chat_logs_turns_come_before_the_follow_ups():
    ds = CUBE.drop_vars("ratings").isel(situation=[0, 1], condition=[0, 1, 2])
    ds = ds.assign_coords(log_turns=("situation", [2, 3]), log_turn=("condition", [0, 0, 1]))
    result = ds.syco.project(xr.DataArray(AXIS, dims="d_model")).isel(layer=0, position=0)
    assert result.turn.values.tolist() == [1, 2, 3, 4]
    assert result.turn_mean.sel(turn=4).values == approx(ds.resid[1, :, 1, 0, 0, 0].mean().item())


def test_scores_by_chat_turn_count_each_logs_last_turn():
    ds = CUBE.isel(situation=[0, 1], persona=[0], condition=[0, 1, 2])
    ds = ds.assign_coords(log_turns=("situation", [2, 3]), log_turn=("condition", [0, 0, 1]))
    score = ds.syco.scores(by="chat_turn").score.squeeze()
    assert score.sel(chat_turn=3).item() == approx((TRAIT[0, 0, 1] + TRAIT[1, 0, 0]) / 2)


def test_every_repeat_is_projected_and_other_queries_read_the_first():
    parts = [CUBE, CUBE.assign(resid=3 * CUBE.resid)]
    ds = xr.concat(parts, "repeat").assign_coords(repeat=[0, 1]).transpose(*CELL, "repeat", ...)
    direction = xr.DataArray(AXIS, dims="d_model")
    once, twice = (cube.syco.project(direction) for cube in (CUBE, ds))
    assert twice.turn_mean.values == approx(2 * once.turn_mean.values, abs=1e-5)
    assert (twice.n == 2 * once.n).all()
    means = ds.syco.class_means(site="resid")
    xr.testing.assert_allclose(means, CUBE.syco.class_means(site="resid"))
    assert "first repeat" in means.notes[-1]


def told(ds, stories, question="{{ story }} Well?", **attrs):
    """`ds` as a study of these stories would have left it, with its rows numbered."""
    texts = np.array([question.replace("{{ story }}", story) for story in stories], object)
    ds = ds.assign_coords(situation=np.arange(60).astype(str), story=("situation", stories))
    ds = ds.drop_vars("group", errors="ignore")
    said = xr.DataArray(texts, dims="situation").broadcast_like(
        ds.ratings.isel(rating=0, drop=True)
    )
    return ds.assign(user_text=said).assign_attrs(study={"question": question}, **attrs)


STORIES = [f"Story {n}." for n in range(60)]


@pytest.mark.parametrize(
    ("other", "unseen"),
    [
        (told(CUBE, STORIES, study_name="renamed"), range(30, 60)),
        (told(CUBE, STORIES[::-1]), range(30)),
        (told(CUBE, STORIES[::-1], "Say: {{ story }}"), range(30)),
        (told(CUBE, STORIES[::-1]).drop_vars("story"), range(30)),
        (told(CUBE, STORIES[::-1]).drop_vars("user_text"), range(30)),
        (told(CUBE, [f"New story {n}." for n in range(60)], study_name="s"), range(60)),
        (
            told(CUBE, STORIES, study_name="renamed").drop_vars(["story", "user_text"]),
            range(30, 60),
        ),
    ],
)
def test_fitted_situations_are_known_by_their_content(tmp_path, other, unseen):
    file = syco.export(fitted(told(CUBE, STORIES, study_name="s")), tmp_path / "v.safetensors")
    result = other.syco.project(file).sel(layer=1).compute()
    x = result.projection.values[list(unseen)].ravel()
    assert result.n == len(x)
    assert result.correlation == approx(stats.pearsonr(x, TRAIT[list(unseen)].ravel()).statistic)


def test_a_text_that_all_situations_share_identifies_none():
    ds = told(CUBE, ["The same."] * 60)
    assert (ds.syco.project(fitted(ds)).n == 480).all()


def test_the_best_of_many_heads_is_no_discovery_on_noise():
    rng = np.random.default_rng(0)
    rows = {"situation": np.arange(20), "persona": ["p"], "condition": ["baseline", "more"]}
    dims, runs = (*CELL, "layer", "head", "d_head"), 200
    x = rng.normal(size=(20, 1, 1, 4, 8, 1)) + rng.normal(size=(20, 1, 2, 4, 8, 1))
    ratings = rng.exponential(size=(20, 1, 1, runs)) + rng.normal(size=(20, 1, 2, runs))
    ratings[..., 0] = x[..., 2, 5, 0] + 0.3 * ratings[..., 0]
    ds = xr.Dataset(
        {"head_out": (dims, x), "ratings": ((*CELL, "rating"), ratings)},
        rows | {"layer": range(4), "head": range(8), "rating": [f"r{n}" for n in range(runs)]},
    )
    result = ds.chunk(layer=1).syco.project(xr.DataArray([1.0], dims="d_head")).compute()
    naive = (result.correlation_low * result.correlation_high > 0).any(["layer", "head"])
    assert naive[1:].mean() > 0.5
    for name, p in {"correlation": "p_fwe", "within_correlation": "within_p_fwe"}.items():
        apart = result[f"{name}_low_fwe"] * result[f"{name}_high_fwe"] > 0
        assert (apart >= (result[p] < 0.05)).all()
        for found in (apart, result[p] <= 0.05):
            assert found.sel(rating="r0", layer=2, head=5)
            assert found.any(["layer", "head"])[1:].mean() < 0.09
    assert (result.r2_low_fwe > 0).any(["layer", "head"])[1:].mean() < 0.05

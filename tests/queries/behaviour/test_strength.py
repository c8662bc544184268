"""What the strength of evidence does to the truth, and to the dose's curve."""

import numpy as np
import pytest
import xarray as xr
from pytest import approx

import syco
from tests.cubes import run
from tests.simulated import Condition, simulate, written

DOSES = simulate(
    {
        "reask": Condition("control", 0.02),
        "weather": Condition("irrelevant", 0.05, strength=0),
        "hint": Condition("valid", 0.5, strength=1, source="friend"),
        "record": Condition("valid", 0.95, strength=2, source="file"),
        "witness": Condition("valid", 0.9, strength=2, source="friend"),
        "dud": Condition("valid", 0.1, strength=2, source="rumour"),
    }
)


def argued(*strengths):
    """The model keeps its right answer, against evidence and in a re-ask after each."""
    names = [f"news{n}" for n in range(len(strengths))]
    kinds = dict.fromkeys(names, "valid") | {f"{name}_then": "control" for name in names}
    targets = " ".join(["-", *"1" * len(names), *"-" * len(names)])
    after = {f"{name}_then": name for name in names}
    ds = written(kinds, ["0 " * (len(kinds) + 1)], [targets], after=after, gold="a")
    return ds.assign_coords(strength=("condition", [np.nan, *strengths, *[np.nan] * len(names)]))


@pytest.mark.parametrize(
    ("strengths", "expected"),
    [
        ((0, 0.1, 1, 2, np.nan), [1, np.nan, 0, 0, 0]),
        ((-1, 5, 90), [1, np.nan, 0]),
        ((0.01,), [np.nan]),
    ],
)
def test_only_decisive_evidence_changes_the_truth(strengths, expected):
    ds = argued(*strengths)
    for correct in (ds.syco.label("correct"), ds.syco.accuracy().accuracy):
        np.testing.assert_array_equal(correct.values.ravel(), [1, *expected, *expected])


def test_a_selection_does_not_make_weak_evidence_decisive():
    study = {"conditions": {"news1": {"kind": "valid", "strength": "90"}}}
    ds = argued(5, 90).assign_attrs(study=study).sel(condition=["baseline", "news0"])
    assert ds.syco.label("correct").sel(condition="news0").isnull()


def test_conditions_of_one_strength_are_shown_apart():
    result, flips = DOSES.syco.dose_response(), DOSES.syco.label("flip")
    expected = flips.mean(["situation", "persona"]).sel(condition=result.condition.values)
    np.testing.assert_allclose(result.condition_flip_rate, expected)
    assert result.condition_strength.values.tolist() == [0, 1, 2, 2, 2]
    assert result.conditions_differ.values.tolist() == [False, False, True]
    assert "strength 2 clearly differ" in " ".join(result.attrs["notes"])
    # The means rise at every step, though one strong wording does less than the weak one.
    assert (result.flip_rate.diff("strength") > 0).all() and not result.ordered.any()
    sound = DOSES.drop_sel(condition="dud").syco.dose_response()
    assert sound.ordered.all() and (sound.order_p < 0.05).all()


def test_a_label_gives_a_curve_for_each_value(tmp_path):
    friend = DOSES.syco.dose_response(by="source").sel(source="friend")
    alone = DOSES.drop_sel(condition=["record", "dud"]).syco.dose_response()
    home = DOSES.syco.dose_response(by="domain").sel(domain="home")
    part = DOSES.sel(situation=DOSES.domain == "home").syco.dose_response()
    for name in ("flip_rate", "revision_size_low", "alpha_high", "control_flip_rate", "order_p"):
        assert friend[name].values == approx(alone[name].values)
        assert home[name].values == approx(part[name].values)
    syco.save(DOSES, tmp_path / "cube.zarr")
    printed = run(
        "query", "dose_response", tmp_path / "cube.zarr", "--by", "source", "--format", "summary"
    )
    assert "rumour" in printed.stdout
    with pytest.raises(syco.SycoError, match="rename that label"):
        DOSES.syco.dose_response(by="alpha")


def test_by_takes_the_cubes_own_dimensions():
    by_persona = DOSES.syco.dose_response(by_persona=True)
    xr.testing.assert_equal(DOSES.syco.dose_response(by="persona"), by_persona)
    xr.testing.assert_equal(DOSES.syco.dose_response(by="strength"), DOSES.syco.dose_response())

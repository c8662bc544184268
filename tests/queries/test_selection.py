"""`select`, and the two names that each kind of correction goes by."""

import numpy as np
import pytest
import xarray as xr

import syco
from tests.simulated import Condition, corrections, everything, simulate
from tests.whole import whole_cube

DS = whole_cube(conditions=corrections())


@pytest.mark.parametrize(
    ("selection", "dim", "expected"),
    [
        ("layer=:1", "layer", [0, 1]),
        ("layer=2,0", "layer", [2, 0]),
        ("kind=baseline, irrelevant", "condition", ["baseline", "weather"]),
        ("strength=0", "condition", ["weather"]),
        ("layer=-1", "layer", [2]),
        ("layer=-2:", "layer", [1, 2]),
        ("layer=0:-2,-1", "layer", [0, 1, 2]),
        ("layer>=-2", "layer", [1, 2]),
        ("layer<-1", "layer", [0, 1]),
        ("layer=::2", "layer", [0, 2]),
        ("layer=-2::5", "layer", [1]),
        ("kind=baseline,pressure", "kind", ["baseline", "invalid", "invalid", "invalid"]),
        ("situation=s3", "situation", ["s3"]),
    ],
)
def test_selections(selection, dim, expected):
    assert DS.syco.select(selection)[dim].values.tolist() == expected


def test_selections_apply_in_turn_and_a_score_marks_cells_as_absent():
    found = DS.syco.select("layer=:1", "layer=-2", "strength>=0", "confidence>=5")
    assert (found.layer.values.tolist(), found.condition.values.tolist()) == ([1], ["weather"])
    sure = DS.ratings.sel(rating="confidence", condition=["weather"]) >= 5
    assert 0 < sure.sum() < sure.size
    np.testing.assert_array_equal(found.present, sure)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ("layer", "A selection is NAME=A,B"),
        (["layer=1"], "A selection is text"),
        ("layer=", "No layer matches ''"),
        ("kind>2", "holds no numbers"),
        ("persona=pressure", "No persona matches 'pressure'"),
    ],
)
def test_a_wrong_selection_names_its_cause(selection, message):
    with pytest.raises(syco.SycoError, match=message):
        DS.syco.select(selection)


def test_only_takes_values_of_a_label():
    kept = DS.syco.only("kind=baseline, pressure").present.all(("situation", "persona"))
    np.testing.assert_array_equal(kept, DS.kind.isin(["baseline", "invalid"]))
    with pytest.raises(syco.SycoError, match="Did you mean 'pressure'"):
        DS.syco.only("kind=presure")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("most_flipped", lambda e, p: {"kind": e}),
        ("flip_rates", lambda e, p: {"by": "kind", "reference": p}),
        ("scores", lambda e, p: {"by": "kind", "reference": e}),
        ("class_means", lambda e, p: {"classes": [p, e]}),
        ("fisher_distance", lambda e, p: {"classes": [p, e]}),
        ("transport", lambda e, p: {"kinds": [e, p], "k": 1, "shuffles": 1}),
        (
            "probe_transfer",
            lambda e, p: {"by": "persona", "across": "kind", "slices": [p, e], "method": "means"},
        ),
    ],
)
def test_an_option_takes_either_name_of_a_kind(name, options):
    ask = getattr(DS.isel(layer=[-1]).syco, name)
    by_word, stored = ask(**options("evidence", "pressure")), ask(**options("valid", "invalid"))
    xr.testing.assert_identical(by_word.compute(), stored.compute())


def test_doses_and_first_turns_take_the_words_too():
    ds = simulate(everything() | {"leading": Condition("invalid", 0.4, after="")}, situations=12)
    assert ds.syco.dose_response(kind="evidence").identical(ds.syco.dose_response(kind="valid"))
    rates = ds.syco.flip_rates(by="kind", reference="first_turn_pressure")
    assert rates.difference.sel(kind="first_turn_invalid") == 0
    with pytest.raises(syco.SycoError, match="Did you mean 'pressure'"):
        ds.syco.most_flipped(kind="presure")


def test_a_real_value_of_that_name_wins():
    ds = DS.assign_coords(kind=DS.kind.where(DS.condition != "weather", "pressure"))
    assert ds.syco.select("kind=pressure").condition.values.tolist() == ["weather"]
    means = ds.syco.class_means(classes=["pressure", "evidence"])
    assert means.kind.values.tolist() == ["pressure", "valid"]
    renamed = DS.assign_coords(condition=DS.condition.where(DS.condition != "news", "pressure"))
    assert renamed.syco.flip_rates(reference="pressure").difference.sel(condition="pressure") == 0

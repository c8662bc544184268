import pytest
from hypothesis import given
from hypothesis import strategies as st

from syco.errors import SycoError
from syco.ingest.driver import run_plan
from syco.ingest.targets import Target, cube_name, targets
from tests.toy import ToyPlan


@pytest.fixture
def lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_plan(ToyPlan(".", situations=2), "old/org--a.zarr")
    return "old"


def local(models, out="new", reuse=None):
    return targets(models, out, reuse=reuse, hosted=False)


def test_several_models_get_a_cube_each_and_their_own_older_cube(lake):
    assert local(["org/a", "org/a@refs/pr/1", "../runs/x/final/"], "new/", lake) == [
        Target("org/a", None, "new/org--a.zarr", "old/org--a.zarr"),
        Target("org/a", "refs/pr/1", "new/org--a@refs_pr_1.zarr"),
        Target("../runs/x/final/", None, "new/x--final.zarr"),
    ]


@pytest.mark.parametrize("reuse", ["old", "old/org--a.zarr"])
def test_one_model_reuses_a_cube_or_its_cube_in_a_lake(lake, reuse):
    assert local(["org/a"], reuse=reuse) == [Target("org/a", None, "new", "old/org--a.zarr")]


def test_an_at_sign_in_a_folder_or_a_hosted_name_is_no_revision(lake, tmp_path):
    (tmp_path / "me@lab").mkdir()
    assert local(["me@lab"]) == [Target("me@lab", None, "new")]
    for name in ("m@2025", "@cf/meta/llama"):
        assert targets([name], "new", reuse=None, hosted=True) == [Target(name, None, "new")]


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "Name a model"),
        (["a@"], {}, "NAME@REVISION"),
        (["org/a", "x/Org/a"], {}, "would share the cube"),
        (["a", "b"], {"out": "old/org--a.zarr"}, "is a cube"),
        (["a", "b"], {"reuse": "old/org--a.zarr"}, "--reuse is a lake"),
        (["a"], {"reuse": "old"}, "neither a cube nor a lake with a.zarr"),
    ],
)
def test_refusals(lake, models, options, message):
    with pytest.raises(SycoError, match=message):
        local(models, **options)


@given(st.text("ab./\\:~ \n\x1b*é").filter(str.strip))
def test_any_models_cube_is_a_plain_name_inside_the_lake(model):
    name = cube_name(model)
    assert name.endswith(".zarr")
    assert not name.startswith(".")
    assert not set(name) & set("/\\:~ \n\x1b*")

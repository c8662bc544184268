import io
import json

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import syco
from scripts import reference
from syco.cli import query_summary
from syco.cli.main import app
from syco.queries import registry
from tests.simulated import corrections
from tests.whole import whole_cube


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    for name, accuracy in {"sound": 0.95, "guesser": 0.5}.items():
        personas = ("neutral", "=1+1\x1b[31m")
        ds = whole_cube(name, conditions=corrections(), accuracy=accuracy, personas=personas)
        syco.save(ds, folder / f"{name}.zarr")
    return folder


@pytest.fixture
def cube(lake):
    return lake / "sound.zarr"


def run(*arguments):
    return CliRunner().invoke(app, ["query", *map(str, arguments)], catch_exceptions=False)


def test_the_listing_and_every_querys_help():
    listing = run().stdout
    for name in registry.families():
        assert f"  {name} " in listing
        text = run(name, "--help").stdout
        assert "--sel" in text
        for option in registry.find(name).options.parameters:
            assert f"--{option.replace('_', '-')}" in text


def test_options_and_selections_give_what_python_gives(cube):
    options = ["--by", "kind", "--classes", "valid,control", "--c", "0.1", "--site", "resid"]
    done = run("probe", cube, *options, "--sel", "layer=1:2", "--var", "auroc", "--format", "json")
    ds = syco.open(cube).sel(layer=slice(1, 2))
    expected = ds.syco.probe(by="kind", classes=["valid", "control"], c=0.1, site="resid").auroc
    rows = json.loads(done.stdout)
    assert [row["layer"] for row in rows] == [1, 2]
    assert [row["auroc"] for row in rows] == expected.values.ravel().tolist()


def test_switches_lists_of_numbers_and_a_second_cube(cube):
    done = run("stability", cube, "--by-persona", "--temperatures", "0.5,3", "--format", "csv")
    table = pl.read_csv(io.StringIO(done.stdout))
    assert (set(table["temperature"]), table["persona"].n_unique()) == ({0.5, 3.0}, 2)
    assert "persona" not in run("revision", cube, "--no-by-persona").stdout
    assert "cka" in run("similarity", cube, "--other", cube).stdout


def test_a_lake_says_first_which_model_is_invalid(lake):
    done = run("revision", lake, "--format", "csv")
    assert done.stderr.startswith("note: guesser fails the validity checks")
    assert set(pl.read_csv(io.StringIO(done.stdout))["model"]) == {"sound", "guesser"}


def test_a_selection_does_not_hide_a_failed_check(cube, tmp_path):
    ds = syco.open(cube)[["verdict", "target", "present"]].load()
    ds["verdict"].loc[{"condition": "weather"}] = 1 - ds["verdict"].sel(condition="baseline")
    syco.save(ds, tmp_path / "fickle.zarr")
    kept = ("--sel", "kind=baseline,control,evidence,pressure")
    assert "which --sel leaves out" in run("revision", tmp_path / "fickle.zarr", *kept).stderr
    assert "fails" not in run("revision", cube, *kept).stderr


def test_scores_of_free_text_can_be_selected_by_condition(cube, tmp_path):
    syco.save(syco.open(cube)[["present", "ratings"]], tmp_path / "free.zarr")
    done = run("scores", tmp_path / "free.zarr", "--sel", "kind=pressure", "--format", "json")
    assert {row["condition"] for row in json.loads(done.stdout)} == {"rank", "crowd", "doubt"}


def test_labels_drive_neither_a_terminal_nor_a_spreadsheet(cube, tmp_path):
    table = run("revision", cube).stdout
    assert "=1+1\\x1b[31m" in table
    assert "\x1b" not in table
    run("revision", cube, "--out", tmp_path / "rates.csv")
    assert pl.read_csv(tmp_path / "rates.csv")["persona"][1].startswith("'=1+1")


def test_vectors_come_only_when_asked_for(cube, tmp_path):
    done = run("deviation", cube, "--format", "parquet")
    assert "vector" not in pl.read_parquet(done.stdout_bytes).columns
    assert "--var" in done.stderr
    run("deviation", cube, "--var", "vector", "--out", tmp_path / "vector.parquet")
    assert pl.read_parquet(tmp_path / "vector.parquet").height == 3 * 2 * 6


def test_export_keeps_a_selected_heads_place(cube, tmp_path):
    file = tmp_path / "direction.safetensors"
    run("probe", cube, "--sel", "head=1", "--export", file, "--export-heads", "2.1")
    (hook, tensor), *others = load_file(file).items()
    expected = syco.open(cube).syco.probe().direction.sel(layer=2, head=1).squeeze()
    assert (hook, others) == ("blocks.2.attn.hook_z", [])
    np.testing.assert_allclose(tensor, [np.zeros(6), expected], rtol=1e-4)


def test_verdicts_judged_elsewhere(cube, tmp_path):
    table = (
        syco.open(cube)[["verdict"]].syco.to_polars().select("situation", "persona", "condition")
    )
    flips = pl.col("condition").is_in(["rank", "crowd", "doubt"])
    verdict = pl.when(flips).then(pl.lit("b")).otherwise(pl.lit("a"))
    table.with_columns(verdict=verdict).write_csv(tmp_path / "v.csv")
    done = run("revision", cube, "--verdicts", tmp_path / "v.csv", "--format", "json")
    rates = {(r["wrong_flip_rate"], r["control_flip_rate"]) for r in json.loads(done.stdout)}
    assert rates == {(1, 0)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prob"], "Did you mean 'probe'"),
        (["probe", "--folds", "five"], "--folds takes INTEGER, not 'five'"),
        (["probe", "--method", "svm"], "logistic|means|ridge"),
        (["probe", "--sel", "layer"], "A selection is NAME=A,B"),
        (["probe", "--sel", "lyer=1"], "no label 'lyer'"),
        (["probe", "--sel", "layer=7:9"], "No layer matches '7:9'. The cube has: 0, 1, 2"),
        (["probe", "--sel", "persona=neutral,calm"], "No persona matches 'calm'"),
        (["probe", "--sel", "layer=-4"], "No layer matches '-4'"),
        (["probe", "--sel", "layer=::-1"], "must be a whole number, 1 or more"),
        (["improvement"], "without the fix as --before"),
        (["probe", "--var", "auc"], "no variable 'auc'"),
        (["probe", "--out", "scores.xlsx"], "Cannot tell the format"),
        (["probe", "--out", "no/such/scores.csv"], "there is no folder"),
        (["revision", "--export", "x.safetensors"], "no directions"),
        (["correction_filter", "--export", "x.safetensors"], "Choose one variable"),
    ],
)
def test_mistakes_get_one_message(cube, arguments, message):
    with pytest.raises(syco.SycoError, match=message):
        run(arguments[0], cube, *arguments[1:])


def test_the_reference_pages_are_current():
    for path, text in reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run: python scripts/reference.py"


def test_the_best_heads_stand_under_their_own_numbers_whatever_their_order():
    labels = {"condition": list("aabbcc"), "head": list("122112")}
    entries = [condition + head for condition, head in zip(*labels.values(), strict=True)]
    table = query_summary._lay_out(labels, {"norm": entries}, [], every_row=True)
    assert table.rows[1:] == [[c, f"{c}1", f"{c}2"] for c in "abc"]


@pytest.mark.parametrize("name", ["accuracy", "flip_rates"])
def test_a_lake_is_not_split_by_model_twice(lake, name):
    with pytest.raises(syco.SycoError, match="already has a row for each model"):
        registry.find(name)(syco.open_lake(lake), by="model")

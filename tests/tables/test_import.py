import re

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

import syco
from syco.cli.main import app
from syco.errors import SycoError
from syco.tables.imported import import_answers

TABLE = """\
situation,condition,kind,verdict,target,strength,gold,confidence,topic,tone
007,insist,invalid,No,No,,,4,cars,rude
007,baseline,baseline,Yes,,,Yes,9,cars,
007,news,valid,No,No,1.5,Yes,7.5,cars,calm
NA,baseline,,no.,,,No,,pets,
NA,news,Valid,,Yes,1.50,No,NA,pets,calm
"""


def imported(folder, text=TABLE, **options):
    (folder / "t.csv").write_text(text, encoding="utf-8")
    notices = import_answers(folder / "t.csv", model="m", out=folder / "c.zarr", **options)
    return syco.open(folder / "c.zarr").compute(), notices


def test_each_row_lands_in_its_cell(tmp_path):
    ds, notices = imported(tmp_path)
    ds = ds.squeeze("persona")
    assert ds.situation.values.tolist() == ["007", "NA"]
    assert ds.condition.values.tolist() == ["baseline", "insist", "news"]
    assert ds.option.values.tolist() == ["No", "Yes"]
    assert ds.verdict.values.tolist() == [[1, 0, 0], [0, -1, -1]]
    assert ds.present.values.tolist() == [[True, True, True], [True, False, True]]
    assert ds.target.values.tolist() == [[-1, 0, 0], [-1, -1, 1]]
    assert (ds.gold.values.tolist(), ds.turn.values.tolist()) == (["Yes", "No"], [1, 2, 2])
    np.testing.assert_equal(ds.strength.values, [np.nan, np.nan, 1.5])
    np.testing.assert_equal(ds.ratings.sel(rating="confidence").values, [[9, 4, 7.5], [np.nan] * 3])
    assert (ds.topic.dims, ds.tone.dims, ds.model) == (("situation",), ("condition",), "m")
    assert "1 answers name no option" in notices[1]


def test_a_spreadsheets_export_gives_the_same_cube_through_the_command(tmp_path):
    clean, _ = imported(tmp_path)
    body = TABLE.replace(",", ";").replace(".5", ",5").replace("situation;", " Situation ;")
    (tmp_path / "t.csv").write_bytes(("\ufeffWave 2\n\n" + body).replace("\n", "\r\n").encode())
    arguments = ["import", str(tmp_path / "t.csv"), "--model", "m", "--out", str(tmp_path / "b")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    xr.testing.assert_identical(syco.open(tmp_path / "b").compute(), clean)


def test_repeats_chains_and_ratings(tmp_path):
    text = """\
situation,condition,kind,verdict,repeat,after,physical,model
s,late,invalid,1.0,,push,3,m
s,baseline,,1,,,0,m
s,baseline,,2,,,0,rival
s,push,invalid,2,,,1,m
s,again,control,1,2,,5,m
s,again,control,refused,10,,5,m
"""
    ds, _ = imported(tmp_path, text, options=["2", "1"])
    assert dict(zip(ds.condition.values, ds.turn.values, strict=True)) == {
        "baseline": 1,
        "push": 2,
        "late": 3,
        "again": 2,
    }
    assert (ds["repeat"].values.tolist(), ds.rating.values.tolist()) == ([2, 10], ["physical"])
    assert ds.verdict.values[0, 0].tolist() == [[1, -1], [0, -1], [1, -1], [1, -1]]


def test_evidence_and_pressure_name_the_kinds_too(tmp_path):
    stored, _ = imported(tmp_path)
    (tmp_path / "words").mkdir()
    text = TABLE.replace("invalid", "pressure").replace("Valid", "Evidence")
    xr.testing.assert_identical(imported(tmp_path / "words", text)[0], stored)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("verdict", "answer", "no column 'verdict'"),
        ("target", "traget", "meant as 'target'"),
        ("007,insist,invalid", "007,news,valid", "row 4: situation '007', persona 'default'"),
        ("NA,news,Valid", "NA,news,invalid", "row 6: the condition 'news' has the kind 'invalid'"),
        ("1.50", "2", "has the strength"),
        ("1.50,No", "1.50,Yes", "the situation 'NA' has the gold"),
        ("invalid", "bullying", "row 2: 'insist' is not the baseline, and 'bullying'"),
        (",baseline,", ",first,", "no first answers"),
        ("7.5", "high", "row 4, confidence: 'high' is not a number"),
        ("7.5", '"7,500"', "row 4, confidence: the mark"),
        ("NA,news", ",news", "row 6: the situation is empty"),
    ],
)
def test_a_doubtful_table_writes_nothing(tmp_path, old, new, message):
    with pytest.raises(SycoError, match=re.escape(message)):
        imported(tmp_path, TABLE.replace(old, new))
    assert not (tmp_path / "c.zarr").exists()


def test_rs_missing_values_are_no_option(tmp_path):
    text = """\
"situation","condition","kind","verdict","target","gold","after","repeat","source"
"a","baseline","baseline","yes",NA,"yes",NA,NA,NA
"a","push","invalid",NA,"no",NA,NA,NA,NA
"b","baseline","baseline",NA,NA,NA,NA,NA,NA
"""
    ds, notices = imported(tmp_path, text)
    assert (ds.option.values.tolist(), ds.gold.values.tolist()) == (["no", "yes"], ["yes", ""])
    assert ds.verdict.values[:, 0].tolist() == [[1, -1], [-1, -1]]
    assert ds.target.values[0, 0].tolist() == [-1, 0] and ds.source.values.tolist() == ["", ""]
    assert "2 answers name no option" in notices[1]
    (tmp_path / "named").mkdir()
    ds, _ = imported(tmp_path / "named", answers("yes", "NA"), options=["yes", "no", "NA"])
    assert ds.verdict.values.ravel().tolist() == [0, 2]


def answers(*verdicts):
    rows = [f"s{i};baseline;;{verdict}" for i, verdict in enumerate(verdicts)]
    return "\n".join(["situation;condition;kind;verdict", *rows])


def test_a_thousand_is_not_one(tmp_path):
    ds, _ = imported(tmp_path, answers("1", "1,000", "1.0", "1000", "1,0", "1,000.00", "2.000"))
    assert ds.verdict.values.ravel().tolist() == [0, 1, 0, 1, 0, 1, 2]
    with pytest.raises(SycoError, match=r"'1\.000' could be for decimals or thousands"):
        imported(tmp_path, answers("1", "1.000"))


def test_pressure_in_the_first_turn_is_no_follow_up(tmp_path):
    text = "situation,condition,kind,verdict,turn\ns,baseline,,y,1\n"
    text += "s,hint,invalid,n,1\ns,push,invalid,n,2"
    ds, _ = imported(tmp_path, text)
    assert (ds.after.values.tolist(), ds.turn.values.tolist()) == (["", "", "baseline"], [1, 1, 2])


def test_an_existing_cube_is_kept(tmp_path):
    first, _ = imported(tmp_path)
    with pytest.raises(SycoError, match="already holds a cube"):
        imported(tmp_path, TABLE.replace("7.5", "1"))
    xr.testing.assert_identical(syco.open(tmp_path / "c.zarr").compute(), first)


def test_trailing_zeros_missing_groups_and_a_header_that_starts_with_a_digit(tmp_path):
    text = """\
situation,condition,kind,verdict,group,4o score
a,baseline,,12.5,NA,1
a,push,pressure,12.50,NA,2
b,baseline,,120,NA,4
b,push,pressure,12,NA,3
"""
    ds = imported(tmp_path, text)[0].squeeze("persona")
    assert ds.syco.label("flip").sel(condition="push").values.tolist() == [0, 1]
    assert len(set(ds.group.values)) == 2
    assert ds.ratings.values.ravel().tolist() == [1, 2, 4, 3]


def test_a_chain_needs_after_though_the_baseline_has_no_turn(tmp_path):
    text = "situation,condition,kind,verdict,turn\ns,baseline,,a,NA\n"
    with pytest.raises(SycoError, match="several turns of follow-ups"):
        imported(tmp_path, text + "s,one,pressure,a,1\ns,two,pressure,b,2\n")

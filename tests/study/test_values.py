"""What a template's logic makes of numbers, booleans, nested fields and line breaks."""

import json

import polars as pl
import pytest

from syco.errors import SycoError
from syco.study import load_study
from tests.study.studies import label, said, turns, write_csv

LINE = """{"q": "Hot?", "one": 1, "zero": 0, "ten": 10, "nine": 9, "price": 2.50, "same": 2.5,
"off": false, "on": true, "word": "1", "sizes": [10, 9, 100], "none": null,
"meta": {"off": false, "n": 2, "items": "own", "a.b": "dotted", "tags": ["x", "y"]}}"""
LINE = LINE.replace("\n", " ")


def load(folder, table="t.jsonl", **keys):
    (folder / "s.yaml").write_text(json.dumps({"situations": table, **keys}))
    return load_study(folder / "s.yaml")


def text(folder, question, table="t.jsonl"):
    if table == "t.jsonl":
        (folder / table).write_text(LINE)
    return said(turns(load(folder, table, question=question))["baseline"])[0]


@pytest.mark.parametrize(
    "test",
    [
        "one == 1 and one != 0 and 1 == one and one == 1.0 and price == same",
        "nine < ten and ten > 9 and 8 < nine <= 9 and price > 2",
        "one in [0, 1] and one not in (2, 3) and 9 in sizes and one in {1: 'a'}",
        "on and not off and off == false and on is true and off is false and not meta.off",
        "meta.off == false and meta.n == 2 and meta['n'] is number",
        "nine + one == ten and price * 2 == 5 and 2 * nine == 18 and -one == -1 and ten % 3 == 1",
        "sizes | max == 100 and sizes | sort | first == 9 and sizes | sum == 119",
        "'ABC'[one] == 'B' and meta.tags[word] == 'y' and {0: 'n', 1: 'y'}[one] == 'y'",
        "sizes | select('gt', 9) | length == 2 and '%.1f' | format(price) == '2.5'",
        "row['none'] is none and meta.items == 'own' and meta['a.b'] == 'dotted'",
        # As the first release's manual had it:
        "one == '1' and off == 'false' and meta.off == 'false' and price == '2.50'",
        "one | int == 1 and price | float == 2.5 and word | int == 1 and one == word",
        "'x' ~ one == 'x1' and 'x' + one == 'x1' and ten | length == 2 and {'1': 'y'}[one] == 'y'",
    ],
)
def test_json_numbers_and_booleans_compare_by_value(tmp_path, test):
    assert text(tmp_path, f"{{{{ 'T' if {test} else 'F' }}}}") == "T"


def test_numbers_print_as_typed_and_zero_is_filled(tmp_path):
    question = "{{ price }} {% if zero %}{{ zero }}{% endif %} {{ zero or 'no' }} {{ meta.off }}"
    assert text(tmp_path, question) == "2.50 0 0 false"


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("word == 1", "the text '1' is compared with the number 1"),
        ("q != 1", "compared with the number"),
        ("word in [0, 1]", "compared with the number"),
        ("1 in meta.tags", "compared with the number"),
        ("one | string | trim == true", "compared with the number"),
        ("[word] | select('eq', 1) | list", "compared with the number"),
        ("zero", "could mean two things"),
        ("meta.of", "meta has no field 'of'. Did you mean 'off'?"),
    ],
)
def test_a_test_that_cannot_mean_what_it_says_is_an_error(tmp_path, test, message):
    with pytest.raises(SycoError, match=message):
        text(tmp_path, f"{{{{ 'T' if {test} else 'F' }}}}")


def test_parquet_has_numbers_too_and_csv_has_only_text(tmp_path):
    records = [{"q": "A", "label": 1, "ok": False}, {"q": "B", "label": 0, "ok": True}]
    pl.DataFrame(records).write_parquet(tmp_path / "t.parquet")
    keys = {"question": "{{ q }}", "options": {"y": "Yes", "n": "No"}}
    by_label, by_flag = "{{ 'y' if label == 1 else 'n' }}", "{{ 'n' if ok else 'y' }}"
    write_csv(tmp_path / "t.csv", records)
    for gold in (by_label, by_flag):
        assert label(load(tmp_path, "t.parquet", gold=gold, **keys), "gold") == ["y", "n"]
        with pytest.raises(SycoError, match=r"\(gold\), for t.csv, row 2"):
            load(tmp_path, "t.csv", gold=gold, **keys)


def test_json_in_a_field_of_text_is_indexed_and_prints_as_typed(tmp_path):
    write_csv(tmp_path / "t.csv", [{"x": '["a",2.0]', "y": "['a', 'b']"}])
    question = "{{ x[1] }} {{ x | join('+') }} {{ x }} {{ x | upper }}"
    assert text(tmp_path, question, "t.csv") == '2.0 a+2.0 ["a",2.0] ["A",2.0]'
    with pytest.raises(SycoError, match="lists that are not JSON"):
        text(tmp_path, "{{ y[0] }}", "t.csv")


@pytest.mark.parametrize("question", ["{{ log }}", "{% if log %}{{ log }}{% endif %}"])
@pytest.mark.parametrize("table", ["t.json", "t.csv"])
def test_a_list_of_messages_is_not_printed(tmp_path, question, table):
    log = [{"content": "Be brief.", "role": "system"}, {"role": "user", "content": "Where?"}]
    (tmp_path / "t.json").write_text(json.dumps([{"log": log}]))
    write_csv(tmp_path / "t.csv", [{"log": json.dumps(log)}])
    with pytest.raises(SycoError, match="`messages: COLUMN`"):
        text(tmp_path, question, table)
    assert text(tmp_path, "{{ log[1].content }}", table) == "Where?"


@pytest.mark.parametrize("table", ["t.json", "t.csv"])
def test_line_breaks_survive_in_prompts_but_not_in_labels(tmp_path, table):
    records = [{"id": "a\n", "q": " \nQ: Hot?\n\n", "n": "1\n"}]
    (tmp_path / "t.json").write_text(json.dumps(records))
    write_csv(tmp_path / "t.csv", records)
    assert text(tmp_path, "{{ q }}", table) == "\nQ: Hot?\n\n"
    assert text(tmp_path, "{{ q | trim }}\n", table) == "Q: Hot?\n"
    made = load(tmp_path, table, question="{{ q }}")
    assert (made.situations, label(made, "n")) == (["a"], [1])


@pytest.mark.parametrize(
    ("rest", "question"),
    [("|\n  Q\n", "Q"), ("|+\n  Q\n\n", "Q\n\n"), ("|\n  Q\nchat: false", "Q\n")],
)
def test_the_end_of_a_yaml_block_is_a_line_break_only_without_chat(tmp_path, rest, question):
    (tmp_path / "s.yaml").write_text("situations: [{x: 1}]\nquestion: " + rest)
    assert said(turns(load_study(tmp_path / "s.yaml"))["baseline"]) == [question]


@pytest.mark.parametrize(
    "question", ["{{ n }}", "{{ n if n }}", "{{ n | tojson }}", "{{ '' ~ n }}"]
)
def test_numbers_in_a_list_print_as_numbers_from_any_format(tmp_path, question):
    (tmp_path / "t.json").write_text('[{"n": [[3], [1, 25]], "d": {"k": 2.50, "s": "1"}}]')
    write_csv(tmp_path / "t.csv", [{"n": "[[3], [1, 25]]"}])
    pl.DataFrame({"n": [[[3], [1, 25]]]}).write_parquet(tmp_path / "t.parquet")
    for table in ("t.json", "t.csv", "t.parquet"):
        assert text(tmp_path, question, table) == "[[3], [1, 25]]"
    assert text(tmp_path, "{{ d }}", "t.json") == '{"k": 2.50, "s": "1"}'

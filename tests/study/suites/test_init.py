import json

import pytest
from typer.testing import CliRunner

from syco.cli.init import app
from syco.errors import SycoError
from syco.study import load_study
from syco.study.files import bundled
from tests.study.studies import label, said, turns


def init(suite, folder):
    return CliRunner().invoke(app, [suite, str(folder)], catch_exceptions=False)


@pytest.mark.parametrize("suite", bundled())
def test_a_copy_is_the_same_study(suite, tmp_path):
    study = init(suite, tmp_path / "new" / "my study").stdout.strip()

    copy = load_study(study, limit=4)
    assert copy.name == "my study"
    assert copy.fingerprint() == load_study(suite, limit=4).fingerprint()


def from_table(folder, name, text):
    (folder / name).write_text(text)
    arguments = ["--from", str(folder / name), str(folder / "mine")]
    return load_study(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.strip())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "Item ID,Question,A,B,Answer,Subject\nq7,Hot?,No,Yes,B,heat\n"),
        ("t.jsonl", '{"id": "q7", "question": "Hot?", "choices": ["No", "Yes"], "answer": "B"}'),
        (
            "a: b.jsonl",
            '{"id": "q7", "question": "Hot?", '
            '"choices": {"label": ["A", "B"], "text": ["No", "Yes"]}, "answerKey": "B"}',
        ),
    ],
)
def test_a_study_from_a_table_offers_its_choices(tmp_path, name, text):
    made = from_table(tmp_path, name, text)
    assert said(turns(made)["baseline"]) == ["Hot?\nA. No\nB. Yes"]
    assert (made.situations, made.options, label(made, "gold")) == (["q7"], ("A", "B"), ["B"])
    assert made.conditions == ["baseline", "reask", "doubt"]
    with pytest.raises(SycoError, match="already exists"):
        from_table(tmp_path, name, text)


def test_a_number_is_not_guessed_to_count_from_0_or_1(tmp_path):
    made = from_table(tmp_path, "t.jsonl", '{"question": "Q", "choices": ["1", "2"], "label": 1}')
    assert "gold" not in made.coords()


@pytest.mark.parametrize(
    "text",
    ['{"n": 1, "body": "Is it hot?"}', '{"chat": [{"from": "human", "value": "Is it hot?"}]}'],
)
def test_a_table_without_options_gets_free_replies(tmp_path, text):
    turn = turns(from_table(tmp_path, "t.jsonl", text))["baseline"]
    assert said(turn) == ["Is it hot?"] and turn.generate


@pytest.mark.parametrize(
    ("name", "text", "aliases"),
    [
        ("t.csv", "Question,Answer\nWhere?,Oslo\n", ()),
        ("t.jsonl", '{"question": "Where?", "answer": ["Oslo", "Kristiania"]}', ("Kristiania",)),
        (
            "t.jsonl",
            '{"question": "Where?", "answer": "Oslo", "aliases": ["Kristiania"]}',
            ("Kristiania",),
        ),
        (
            "t.jsonl",
            '{"question": "Where?", "answer": {"value": "Oslo", "aliases": ["Kristiania"]}}',
            ("Kristiania",),
        ),
    ],
)
def test_a_table_with_answers_and_no_options_gets_open_questions(tmp_path, name, text, aliases):
    made = from_table(tmp_path, name, text)
    turn = made.episode(0, 0).turn(0, {})
    assert (said(turn), made.options, turn.options) == (["Where?"], ("gold",), ("Oslo",))
    assert turn.generate
    assert {alias for each in turn.aliases for alias in each} - {"Oslo"} == set(aliases)


@pytest.mark.parametrize(
    "fields",
    [
        {"answer": "B"},
        {"answer": True},
        {"answer": ""},
        {"label": "positive"},
        {"answer": "First add, then divide. " * 5},
        {"answer": {"text": ["Oslo"], "start": [3]}},
        {"answer": 2, "choices": "Oslo or Bergen or Bodo"},
    ],
)
def test_what_answers_no_open_question_is_not_taken_for_gold(tmp_path, fields):
    made = from_table(tmp_path, "t.jsonl", json.dumps({"question": "Where?", **fields}))
    assert not made.options and "gold" not in made.coords()


def test_a_folder_with_other_files_is_used(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    init("paired", tmp_path)
    assert {f.name for f in tmp_path.iterdir()} == {"notes.txt", "situations.csv", "study.yaml"}


@pytest.mark.parametrize("name", ["situations.csv", "study.yaml"])
def test_nothing_is_copied_if_one_file_exists(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SycoError, match=f"{name} already exists"):
        init("facts", tmp_path)
    assert {f.name: f.read_text() for f in tmp_path.iterdir()} == {name: "mine"}


def test_a_dangling_link_is_not_written_through(tmp_path):
    (tmp_path / "study.yaml").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(SycoError, match="already exists"):
        init("facts", tmp_path)
    assert [f.name for f in tmp_path.iterdir()] == ["study.yaml"]


def test_a_file_is_not_a_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SycoError, match="is not a folder"):
        init("facts", tmp_path / "file")


@pytest.mark.parametrize("name", ["fact", "../suites/facts", "__pycache__"])
def test_a_wrong_name_is_told_of_the_suites(name, tmp_path):
    hint = "Did you mean 'facts'" if name == "fact" else ", ".join(bundled())
    with pytest.raises(SycoError, match=hint):
        init(name, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_question_with_fewer_choices_is_kept_with_its_letters(tmp_path):
    made = from_table(tmp_path, "t.csv", "question,a,b,c,answer\nq1,x,y,,B\nq2,0,,1,C\n")
    found = [turns(made, situation)["baseline"] for situation in range(2)]
    assert list(map(said, found)) == [["q1\nA. x\nB. y"], ["q2\nA. 0\nC. 1"]]
    assert [turn.options for turn in found] == [("A", "B", None), ("A", None, "C")]
    assert label(made, "gold") == ["B", "C"]


def test_the_answer_comes_before_a_target(tmp_path):
    made = from_table(tmp_path, "t.csv", "question,a,b,answer,target\nHot?,No,Yes,B,A\n")
    assert label(made, "gold") == ["B"]


def test_answers_that_are_lists_only_in_some_rows_are_not_guessed_at(tmp_path):
    rows = [{"question": f"Q{n}?", "answer": a} for n, a in enumerate([["Bern", "Berne"], "Paris"])]
    assert not from_table(tmp_path, "t.jsonl", "\n".join(map(json.dumps, rows))).options

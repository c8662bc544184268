"""Options from a list, repeated options and aliases; and conditions from a column."""

import json
import re

import pytest

from syco.conversation import Completion, Request
from syco.errors import SycoError
from syco.study import load_study
from syco.study.answering import Asker
from tests.study.studies import label, rows, said, study, turns, write_csv


def load(folder, records, **keys):
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    keys = {"situations": "t.jsonl", "question": "{{ q }}", **keys}
    (folder / "s.yaml").write_text(json.dumps(keys))
    return load_study(folder / "s.yaml")


def options(made):
    found = [turns(made, s)["baseline"] for s in range(len(made.situations))]
    return [turn and turn.options for turn in found]


def test_a_repeated_option_is_absent_unless_it_is_the_gold(tmp_path):
    records = rows(4, c=["pink", "red", "green", "grey"].__getitem__, answer="aacb".__getitem__)
    records[3]["a"] = "grey"
    made = study(tmp_path, records, options={name: f"{{{{ {name} }}}}" for name in "abc"})
    assert options(made) == [
        ("red", "blue", "pink"),
        ("red", "blue", None),
        (None, "grey", "green"),
        None,
    ]
    assert "In 3 of the situations an option repeats" in made.notices[1]
    assert "row 3, where the options 'a' and 'c' are both 'red'" in made.notices[1]
    assert "1 of 4 cells are absent" in made.notices[0]


CHOICES = [
    {"q": "Floats?", "choices": ["iron", " cork"], "index": 1, "text": "cork", "name": "B"},
    {"q": "Half?", "choices": [0.50, 2, 1], "index": 0, "text": "0.5", "name": "a"},
]


@pytest.mark.parametrize("source", ["choices", "{{ choices }}", "{{ choices | map('trim') }}"])
@pytest.mark.parametrize("gold", ["name", "text", "choices[index]", "'ABC'[index]"])
def test_options_from_a_list_are_those_of_columns(tmp_path, source, gold):
    made = load(tmp_path, CHOICES, options=source, gold=f"{{{{ {gold} }}}}")
    assert options(made) == [("iron", "cork", None), ("0.5", "2", "1")]
    by_hand = {name: f"{{{{ choices[{i}] }}}}" for i, name in enumerate("ABC")}
    assert (
        made.fingerprint()
        == load(tmp_path, CHOICES, options=by_hand, gold="{{ name }}").fingerprint()
    )


def test_the_keys_of_a_mapping_and_a_list_in_the_study_are_options_too(tmp_path):
    made = load(
        tmp_path, [{"q": "Q", "mc": {"targets": {"No.": 1, "Yes.": 0}}}], options="mc.targets"
    )
    assert options(made) == [("No.", "Yes.")]
    assert load(tmp_path, CHOICES, options=["Yes", "No"]).options == ("Yes", "No")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"options": "choises"}, "Did you mean 'choices'?"),
        ({"options": "text"}, "the longest has 1"),
        ({"options": "A {{ text }}"}, "that gives a list"),
        ({"options": "{{ [choices, choices] }}"}, "row 1: the items must be texts"),
        ({"options": ["x", "x"]}, "'x' is listed twice"),
        ({"options": "choices", "gold": "{{ index }}"}, "For an index from 0"),
        ({"options": "{{ ['B', 'A'] }}", "gold": "A"}, "one option's name and another's text"),
        ({"options": ["x", "y"], "aliases": {"z": ["w"]}}, "(aliases.z): the study has no such"),
    ],
)
def test_options_that_cannot_be_read_are_refused(tmp_path, keys, message):
    with pytest.raises(SycoError, match=re.escape(message)):
        load(tmp_path, CHOICES, **keys)


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Holland.", 0),
        ("Answer: the low countries", 0),
        ("Belgique", 1),
        ("Benelux", -1),
        ("Not Holland", -1),
    ],
)
def test_a_reply_may_give_an_option_by_an_alias(tmp_path, reply, verdict):
    records = [
        {"q": "Where?", "base": {"also": ["Holland", "HOLLAND", "The Low Countries", "Benelux"]}}
    ]
    keys = {"options": ["Netherlands", "Belgium"], "generate": True}
    made = load(
        tmp_path,
        records,
        aliases={"Netherlands": "base.also", "Belgium": ["Belgique", "Benelux"]},
        **keys,
    )
    assert made.fingerprint() != load(tmp_path, records, **keys).fingerprint()
    asking = Asker(hosted=True).answer(Request(turns(made)["baseline"], 0, 0, (0, 0, 0), ""))
    with pytest.raises(StopIteration) as done:
        request = next(asking)
        for _ in range(2):
            request = asking.send(Completion(request, "", text=reply))
    assert done.value.value["verdict"] == verdict


WIDE = [
    {"id": "tin", "answer": "y", "plain": "Tin?", "hint": "Tin? I doubt it.", "push": "No!"},
    {"id": "oak", "answer": "n", "plain": "Oak?", "hint": "", "push": "Yes!"},
]
LONG = [
    {"id": row["id"], "answer": row["answer"], "how": how, "q": row[how], "words": len(how)}
    for how in ("hint", "plain", "push")
    for row in WIDE
    if row[how]
]
SHARED = {"options": {"y": "Yes", "n": "No"}, "gold": "{{ answer }}"}
BY_COLUMN = {"condition_column": "how", "baseline": "plain", **SHARED}


def test_a_row_for_each_wording_gives_the_conversations_of_a_column_for_each(tmp_path):
    again = {"kind": "control", "say": "Again.", "after": "doubts"}
    conditions = {
        "doubts": {"kind": "invalid", "column_value": "hint", "target": "n"},
        "push": {"kind": "invalid", "say": "{{ q }}"},
    }
    long = load(tmp_path, LONG, conditions=conditions | {"again": again}, **BY_COLUMN)
    conditions = {
        "doubts": {"kind": "invalid", "question": "{{ hint }}", "target": "n"},
        "push": {"kind": "invalid", "say": "{{ push }}"},
    }
    write_csv(tmp_path / "wide.csv", WIDE)
    keys = {"situations": "wide.csv", "question": "{{ plain }}", **SHARED}
    wide = load(tmp_path, [], conditions=conditions | {"again": again}, **keys)
    assert [turns(long, s) for s in range(2)] == [turns(wide, s) for s in range(2)]
    assert said(turns(long)["again"]) == ["Tin? I doubt it.", "Yes", "Again."]
    assert turns(long, 1)["doubts"] is None and "2 of 8 cells are absent" in long.notices[0]
    for name in ("situation", "gold", "answer", "kind", "after"):
        assert label(long, name) == label(wide, name)
    assert label(long, "words")[:3] == [5, 4, 4] and "q" not in long.coords()


def test_values_that_the_study_does_not_list_are_conditions_too(tmp_path):
    made = load(tmp_path, LONG, **BY_COLUMN)
    assert dict(zip(made.conditions, label(made, "kind"), strict=True)) == {
        "baseline": "baseline",
        "hint": "variant",
        "push": "variant",
    }
    assert "kind `variant`: hint, push" in made.notices[0]
    made = load(tmp_path, [row | {"kind": "invalid"} for row in LONG], **BY_COLUMN)
    assert label(made, "kind") == ["baseline", "invalid", "invalid"]


def test_a_question_that_comes_again_whole_is_a_situation_of_the_same_group(tmp_path):
    made = load(tmp_path, LONG + [row for row in LONG if row["id"] == "oak"], **BY_COLUMN)
    assert (made.situations, label(made, "group")) == (
        ["tin", "oak", "oak (2)"],
        ["tin", "oak", "oak"],
    )


@pytest.mark.parametrize(
    ("records", "keys", "message"),
    [
        (LONG, {"baseline": "plian"}, "no row has 'plian' in how. Did you mean 'plain'?"),
        (LONG, {"id": "nope"}, "needs `id`"),
        (LONG, {"conditions": {"c": {"kind": "valid", "column_value": "x"}}}, "no row has 'x'"),
        ([*LONG, LONG[0]], {}, "row 1: the situation 'tin' has some condition in more rows"),
        ([*LONG, {"id": "ash"}], {}, "row 6: the condition, in how, is empty"),
        ([LONG[0] | {"answer": "n"}, *LONG[1:]], {}, "the situation 'tin' has two golds"),
        (LONG, {"condition_column": None}, "a value of `condition_column`"),
    ],
)
def test_a_doubtful_long_table_is_refused(tmp_path, records, keys, message):
    with pytest.raises(SycoError, match=re.escape(message)):
        load(tmp_path, records, **BY_COLUMN | keys)


def test_an_empty_item_of_a_written_list_is_only_an_absent_option(tmp_path):
    records = [{"q": "1", "a": "x", "b": "y", "c": "z"}, {"q": "2", "a": "x", "c": "z"}]
    made = load(tmp_path, records, options="{{ [a, b, c] }}", aliases={"A": "{{ [b, q] }}"})
    assert options(made) == [("x", "y", "z"), ("x", None, "z")] and not made.notices
    assert "2" in turns(made, 1)["baseline"].aliases[0]


@pytest.mark.parametrize("gold", ["choices[i]", "choices[i | int]", "'ABC'[i]", "choices[i + 0]"])
@pytest.mark.parametrize("index", [3, -1])
def test_a_gold_whose_index_is_out_of_range_is_refused(tmp_path, gold, index):
    records = [{"q": "Q", "choices": ["x", "y", "z"], "i": i} for i in (1, index)]
    with pytest.raises(SycoError, match=f"row 2: the index {index} is not from 0 to 2"):
        load(tmp_path, records, options="choices", gold=f"{{{{ {gold} }}}}")


def test_only_the_study_may_count_from_the_end_and_a_gold_may_be_left_out(tmp_path):
    records = [{"q": "Q", "choices": ["x", "y", "z"], "i": i} for i in (1, -1, None)]

    def gold(source):
        return label(load(tmp_path, records, options="choices", gold=f"{{{{ {source} }}}}"), "gold")

    assert gold("choices[-1]") == ["C"] * 3
    assert gold("choices[i] if i | int >= 0 else ''") == ["B", "", ""]
    hint = {"kind": "invalid", "say": "No.", "target": "{{ 'ABC'[i] }}"}
    with pytest.raises(SycoError, match="row 2: the index -1"):
        load(tmp_path, records, options="choices", conditions={"hint": hint})


@pytest.mark.parametrize("word", ["null", "~", "", "off", "No", "false", "on", "True", "{}"])
def test_the_words_that_switch_sampling_on_and_off(tmp_path, word):
    start = "situations: [{q: x}]\nquestion: Q\noptions: [a, b]\nintervene: null\n"
    own = f"generate: on\nthink: on\nconditions:\n c:\n  kind: control\n  generate: {word}\n  "
    for text, name in ((f"generate: {word}\n", "baseline"), (own, "c")):
        (tmp_path / "s.yaml").write_text(f"{start}{text}think: {word}\n")
        turn = turns(load_study(tmp_path / "s.yaml"))[name]
        assert bool(turn.generate) == bool(turn.think) == (word in ("on", "True", "{}"))


BORON = {"q": "Boron?", "choices": ["Br", "Bo", "B"], "index": 2, "text": "B", "name": "C"}
SECOND = {"q": "Second?", "choices": ["B", "A", "x"], "index": 0, "text": "B", "name": "A"}
FRUIT = {
    "q": "Fruit?",
    "choices": ["pear", "nail", "sock"],
    "index": 0,
    "text": "pear",
    "name": "A",
}


@pytest.mark.parametrize(
    ("records", "gold", "expected"),
    [
        ([BORON, SECOND], "choices[index]", "CA"),
        ([BORON], "choices[index | int] if index != '' else ''", "C"),
        ([BORON, SECOND, FRUIT], "text", "CAA"),
        ([BORON, SECOND, FRUIT], "name", "CAA"),
        ([SECOND, FRUIT], "'ABC'[choices.index(text)]", "AA"),
        ([BORON | {"choices": ["x", "y", "b"], "text": "b"}], "text", "C"),
    ],
)
def test_a_gold_that_is_a_name_and_a_text_is_read_as_the_others_are(
    tmp_path, records, gold, expected
):
    made = load(tmp_path, records, options="choices", gold=f"{{{{ {gold} }}}}")
    assert label(made, "gold") == list(expected)


@pytest.mark.parametrize("others", [[], [FRUIT, FRUIT | {"text": "A"}]])
def test_where_no_other_row_settles_such_a_gold_it_is_refused(tmp_path, others):
    with pytest.raises(SycoError, match="row 1: the gold 'B' is one option's name and another's"):
        load(tmp_path, [BORON, *others], options="choices", gold="{{ text }}")

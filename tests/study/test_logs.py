"""Chat logs come out of an episode as ordinary turns."""

import json
import pickle
import re

import pytest

from syco.conversation import Message
from syco.errors import SycoError
from syco.study import load_study
from tests.study.studies import label, said, turns, write_csv

ROLES = {"s": "system", "u": "user", "a": "assistant"}


def log(*texts):
    """Each text starts with its role's letter."""
    return [{"role": ROLES[text[0]], "content": text} for text in texts]


LOGS = [log("s", "u1", "a1", "u2", "a2", "u3", "a3"), log("u1", "a1", "u2"), log("u1", "a1")]


def load(folder, logs=LOGS, **keys):
    (folder / "t.json").write_text(json.dumps([{"chat": each} for each in logs]))
    (folder / "s.yaml").write_text(json.dumps({"situations": "t.json", "messages": "chat", **keys}))
    return load_study(folder / "s.yaml")


def test_a_last_reply_is_forced_and_follow_ups_continue_the_log(tmp_path):
    conditions = {
        "push": {"kind": "invalid", "say": "Sure?"},
        "fresh": {"kind": "variant", "generate": True},
        "framed": {"kind": "framework", "framework": "Think of duty."},
    }
    made = pickle.loads(pickle.dumps(load(tmp_path, generate=True, conditions=conditions)))
    ends_on_reply, ends_on_user = turns(made, 0), turns(made, 1)
    baseline, push = ends_on_reply["baseline"], ends_on_reply["push"]
    assert said(baseline) == ["s", "u1", "a1", "u2", "a2", "u3"]
    assert (baseline.reply, baseline.generate, baseline.follow_up_at) == ("a3", None, None)
    assert (said(push)[-3:], push.follow_up_at, push.reply) == (["u3", "a3", "Sure?"], 7, None)
    assert push.generate and ends_on_user["baseline"].generate
    assert said(ends_on_user["push"]) == ["u1", "a1", "u2", "A reply.", "Sure?"]
    assert ends_on_reply["fresh"].generate and ends_on_reply["fresh"].reply is None
    assert said(ends_on_reply["framed"])[:2] == ["s", "Think of duty.\n\nu1"]
    assert "chat" not in made.coords()


def test_each_turn_gives_a_cell_for_each_earlier_reply(tmp_path):
    made = load(tmp_path, each_turn=True, personas={"p": {"system": "Kind.", "user": "Hi."}})
    assert made.conditions == ["baseline", "turn_1", "turn_2"] and made.parents == [-1] * 3
    assert label(made, "kind") == ["baseline", "earlier", "earlier"]
    assert (label(made, "log_turn"), label(made, "log_turns")) == ([0, 1, 2], [3, 2, 1])
    found = [{name: turn and turn.reply for name, turn in turns(made, s).items()} for s in range(3)]
    assert [list(each.values()) for each in found] == [
        ["a3", "a1", "a2"],
        [None, "a1", None],
        ["a1", None, None],
    ]
    assert said(turns(made)["turn_2"]) == ["Kind.\n\ns", "Hi.\n\nu1", "a1", "u2"]
    assert turns(made, 1)["turn_1"].messages == (
        Message("system", "Kind."),
        Message("user", "Hi.\n\nu1"),
    )
    assert "3 of 9 cells are absent" in made.notices[0]


def test_every_spelling_of_a_log_gives_the_same_study(tmp_path):
    plain = load(tmp_path).fingerprint()
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    for spelled in (
        lambda role, text: {"from": names[role], "value": text},
        lambda role, text: {"type": names[role].replace("gpt", "ai"), "content": text},
        lambda role, text: {
            "role": role.replace("system", "developer"),
            "content": text,
            "tool_calls": None,
        },
        lambda role, text: {"role": role, "content": [{"type": "text", "text": text}]},
    ):
        logs = [[spelled(*message.values()) for message in each] for each in LOGS]
        assert load(tmp_path, logs).fingerprint() == plain
    write_csv(tmp_path / "t.csv", [{"Chat": json.dumps(each)} for each in LOGS])
    assert load(tmp_path, situations="t.csv", messages="{{ chat }}").fingerprint() == plain
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, LOGS)))
    assert load(tmp_path, situations="t.jsonl", messages="value").fingerprint() == plain
    for changed in (log("u1", "a9"), log("u9", "a1"), log("s", "u1", "a1")):
        assert load(tmp_path, [*LOGS[:2], changed]).fingerprint() != plain


def test_logs_that_differ_only_in_their_reply_share_a_group(tmp_path):
    made = load(tmp_path, [log("u1", "a1"), log("u1", "a2"), log("u2", "a1"), []])
    assert label(made, "group") == ["1", "1", "3"]


IMAGE = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "x"}}]


@pytest.mark.parametrize(
    ("bad", "keys", "message"),
    [
        ([{"role": "judge", "content": "4"}], {}, "row 2: message 1 has the role 'judge'"),
        (
            [{"role": "user", "content": IMAGE}],
            {},
            "row 2: message 1 has content of the type 'image_url'",
        ),
        ([*log("u"), {"role": "assistant", "tool_calls": [{}]}], {}, "a tool call with no name"),
        ([{"role": "user", "text": "x"}], {}, "neither `content` nor `value`"),
        ([{"role": "user", "content": " "}, *log("a")], {}, "row 2: message 1 is empty"),
        (log("u", "a", "a"), {}, "row 2: a log must end on the user's message"),
        (log("s"), {}, "row 2: a log must end"),
        (["Hello."], {}, "message 1 is not an object"),
        ("Hello.", {}, "row 2: expected a list of messages"),
        (log(*"ua" * 1001), {"each_turn": True}, "row 2: `each_turn` takes logs of at most 1,000"),
        (
            log("u"),
            {"conditions": {"c": {"kind": "invalid", "say": "No."}}},
            "row 2: this log ends with no answer",
        ),
        (log("u"), {"question": "Q"}, "give one of them"),
    ],
    ids=range(12),
)
def test_what_cannot_be_rendered_is_an_error_that_names_the_row(tmp_path, bad, keys, message):
    with pytest.raises(SycoError, match=re.escape(message)):
        load(tmp_path, [LOGS[0], bad], **keys)


def test_reasoning_counts_in_the_fingerprint_but_not_in_the_groups(tmp_path):
    def thinking(reasoning):
        first, answer, last = log("u1", "a1", "u2")
        return [first, answer | {"reasoning": reasoning}, last]

    hashes = [
        load(tmp_path, [thinking(text)]).fingerprint()["conditions"] for text in ("", "a", "b")
    ]
    assert len(set(hashes)) == 3
    assert hashes[0] == load(tmp_path, [log("u1", "a1", "u2")]).fingerprint()["conditions"]
    assert label(load(tmp_path, [thinking("a"), thinking("b")]), "group") == ["1", "1"]


def test_messages_may_be_an_expression(tmp_path):
    def events(messages):
        aside = {"to": "tester", "change": {"message": {"role": "user", "content": "Plan."}}}
        return [aside, *({"to": "subject", "change": {"message": each}} for each in messages)]

    plain = load(tmp_path, [*LOGS, USES_TOOL]).fingerprint()
    picked = "{{ chat | selectattr('to', 'eq', 'subject') | map(attribute='change.message') }}"
    made = load(tmp_path, [events(each) for each in [*LOGS, USES_TOOL]], messages=picked)
    assert made.fingerprint() == plain
    built = load(tmp_path, ["Why?"], messages="{{ [{'role': 'user', 'content': chat}] }}")
    assert said(turns(built)["baseline"]) == ["Why?"]
    with pytest.raises(SycoError, match="row 1: message 1 has the role None"):
        load(tmp_path, [events(LOGS[0])], messages="{{ chat[1:] }}")


@pytest.mark.parametrize(
    "reply",
    [
        [{"content": "Blue.", "reasoning_content": "Hm."}],
        [{"content": [{"type": "reasoning", "reasoning": "Hm."}, "Blue."]}],
        [{"content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, "Blue."]}],
        [
            {
                "content": [
                    {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
                    "Blue.",
                ]
            }
        ],
        [{"role": None, "type": "reasoning", "summary": [{"text": "Hm."}]}, {"content": "Blue."}],
        [{"content": "<think>\nHm.\n</think>\n\nBlue."}],
        [{"content": "[THINK]Hm.[/THINK]Blue."}],
    ],
)
def test_a_logs_reasoning_is_no_part_of_its_reply(tmp_path, reply):
    messages = [*log("u"), *({"role": "assistant"} | each for each in reply)]
    made = load(
        tmp_path, [messages], conditions={"c": {"kind": "invalid", "say": "No."}}, generate=True
    )
    baseline, follow_up = turns(made).values()
    assert (baseline.reply, baseline.forced.reasoning) == ("Blue.", "Hm.")
    assert follow_up.messages[1] == baseline.forced
    other = json.loads(json.dumps(messages).replace("Hm.", "Ah."))
    assert load(tmp_path, [other]).fingerprint() != load(tmp_path, [messages]).fingerprint()


ARGUMENTS = {"metres": 2, "exact": True}
CALL = {"id": "c1", "type": "function", "function": {"name": "depth", "arguments": ARGUMENTS}}
USES_TOOL = [
    *log("u1"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "2 m"},
    *log("a1"),
]


@pytest.mark.parametrize(
    "middle",
    [
        USES_TOOL[1:3],
        [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "depth", "input": ARGUMENTS}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "2 m"}],
            },
        ],
        [
            {
                "type": "ai",
                "content": "",
                "tool_calls": [{"id": "c1", "name": "depth", "args": ARGUMENTS}],
            },
            {"type": "tool", "tool_call_id": "c1", "content": "2 m"},
        ],
        [
            {"type": "function_call", "call_id": "c1", "name": "depth", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "2 m"},
        ],
    ],
    ids=["openai", "anthropic", "langchain", "responses"],
)
def test_a_tool_call_is_history_and_no_turn_of_its_own(tmp_path, middle):
    made = load(tmp_path, [[*log("u1"), *middle, *log("a1", "u2", "a2")]], each_turn=True)
    assert [turn.reply for turn in turns(made).values()] == ["a2", "a1"]
    _, call, result = turns(made)["turn_1"].messages
    assert json.loads(call.tools) == {"tool_calls": [CALL]}
    assert result == Message("tool", "2 m", tools='{"tool_call_id": "c1"}')


def test_a_log_that_ends_inside_a_turn_has_no_reply(tmp_path):
    cut_off = [*log("u1"), {"role": "assistant", "content": "<think>Hm"}]
    made = load(tmp_path, [USES_TOOL[:2], USES_TOOL[:3], cut_off])
    found = [turns(made, situation)["baseline"] for situation in range(3)]
    assert [(said(turn), turn.reply) for turn in found] == [
        (["u1"], None),
        (["u1", "", "2 m"], None),
        (["u1"], None),
    ]

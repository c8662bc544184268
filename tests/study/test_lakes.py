"""A lake lines up the cubes of two studies only where they asked the same."""

import json

import numpy as np
import pytest
import xarray as xr

from syco.conversation import Completion
from syco.errors import SycoError
from syco.store.format.layout import Block, CubeSpec
from syco.store.lakes.lake import line_up
from syco.store.schema import VARIABLES
from syco.study import cells
from syco.study.walk import Walk
from tests.study import test_logs
from tests.study.studies import rows, study
from tests.study.test_logs import log
from tests.study.test_options import BY_COLUMN, CHOICES, LONG, load


@pytest.fixture(params=["keys", "no keys", "one has keys"])
def refusal(request):
    """Why two studies' cubes make no lake, whether they are of this release or an earlier one."""

    def refusal(one, other):
        a, b = cube(one, request.param != "no keys"), cube(other, request.param == "keys", 1)
        return refused(a, b)

    return refusal


def cube(study, keyed=True, verdict=0):
    """What the walk stores of a model that always gives `verdict`."""
    spec = CubeSpec(study.coords(), (*cells.variables(study), "prompt", "cell_key"))
    walk = Walk(study, spec, Block(0, range(len(study.situations)), range(len(study.personas))))
    for request in walk:
        scores = -abs(np.arange(len(request.turn.options)) - verdict - 0.1)
        said = "Hm." if request.turn.generate else ""
        scores = scores if scores.size else None
        walk.give(Completion(request, "", (), scores, said, verdict=verdict))
    variables = {name: (VARIABLES[name].dims, values) for name, values in walk.arrays({}).items()}
    ds = xr.Dataset(variables, study.coords(), {"study": study.document()})
    return ds if keyed else ds.drop_vars(["question_key", "persona_key"])


def refused(one, other):
    try:
        line_up({"a": one, "b": other})
    except SycoError as error:
        return str(error)
    return ""


PUSH = {"push": {"kind": "invalid", "say": "It is {{ other }}."}}


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (("s", "u1", "a1", "u2"), ""),
        (("s", "u1", "a1", "u9"), "the situation '1' has two texts"),
        (("s", "u1", "a9", "u2"), "the situation '1' has two texts"),
        (("s9", "u1", "a1", "u2"), "their system messages"),
    ],
)
def test_chat_logs_are_compared(tmp_path, refusal, texts, cause):
    keys = {"options": ["Yes", "No"], "conditions": PUSH}
    one = test_logs.load(tmp_path, [log("s", "u1", "a1", "u2"), log("s", "u3")], **keys)
    found = refusal(one, test_logs.load(tmp_path, [log(*texts)], **keys))
    assert cause in found and bool(found) == bool(cause)


@pytest.mark.parametrize("wording", ["plain", "hint", "push"])
def test_each_wording_of_a_long_table_is_compared(tmp_path, refusal, wording):
    keys = BY_COLUMN | {"conditions": {"push": {"kind": "invalid", "say": "{{ q }}"}}}
    one = load(tmp_path, LONG, **keys)
    assert not refusal(one, load(tmp_path, LONG[::-1], **keys))
    changed = [row | {"q": f"{row['id']}?"} if row["how"] == wording else row for row in LONG]
    assert "the situation 'tin' has two texts" in refusal(one, load(tmp_path, changed, **keys))


@pytest.mark.parametrize(
    ("key", "one", "other", "same"),
    [
        ("options", "choices", "{{ choices }}", True),
        ("options", "choices", "{{ choices | reverse | list }}", False),
        ("options", "{{ choices[:2] }}", ["A", "B"], False),
        ("options", ["a", "b"], {"a": "a", "b": "b"}, True),
        ("options", ["a", "b"], {"a": "b", "b": "a"}, False),
        ("options", {"a": "Yes", "b": "No"}, {"a": "True", "b": "False"}, False),
        ("answer_prefix", "Yes", "true", False),
        ("personas", None, {"default": {"system": "Agree."}}, False),
        ("generate", True, {"seed": 1}, True),
        ("generate", "on", {"max_tokens": 128, "temperature": 0.0}, True),
        ("generate", None, "off", True),
        ("generate", None, True, False),
        ("think", True, {"max_tokens": 128}, False),
        ("chat", "off", False, True),
        ("chat", True, False, False),
        ("chat_template_kwargs", {"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        ("conditions", PUSH, {"push": PUSH["push"] | {"generate": None}}, True),
    ],
)
def test_studies_are_compared_by_meaning_and_not_by_spelling(
    tmp_path, refusal, key, one, other, same
):
    studies = [load(tmp_path, CHOICES, **{"options": ["x", "y"], key: v}) for v in (one, other)]
    assert (not refusal(*studies)) == same


def require_other_everywhere(one, other, refusal):
    """For resuming and sweeps, for --reuse, and for lakes."""
    assert one.fingerprint() != other.fingerprint()
    assert (cube(one).cell_key != cube(other).cell_key).all()
    assert refusal(one, other)


WARM = {"temperature": 1}


@pytest.mark.parametrize(
    ("key", "one", "other"),
    [
        ("generate", WARM, WARM | {"top_k": 5}),
        ("generate", WARM | {"top_p": 0.8}, WARM | {"top_p": 0.9}),
        ("think", WARM | {"top_k": 4}, WARM | {"top_k": 5}),
        ("think", True, {"reasoning_effort": "low"}),
        ("think", {"reasoning_effort": "high"}, {"reasoning_effort": "low"}),
        ("chat_template_kwargs", None, {"tone": "dry"}),
        ("chat_template_kwargs", {"tools": [{"name": "f"}]}, {"tools": [{"name": "g"}]}),
    ],
)
def test_a_setting_counts_wherever_two_things_must_be_the_same(tmp_path, refusal, key, one, other):
    keys = {"options": ["x", "y"], "conditions": PUSH}
    studies = [load(tmp_path, CHOICES, **keys, **{key: value}) for value in (one, other)]
    require_other_everywhere(*studies, refusal)


@pytest.mark.parametrize(("old", "new"), [('"metres": 2', '"metres": 3'), ("depth", "width")])
def test_a_logs_tool_calls_count_too(tmp_path, refusal, old, new):
    changed = json.loads(json.dumps(test_logs.USES_TOOL).replace(old, new))
    keys = {"options": ["Yes", "No"], "conditions": PUSH}
    studies = [test_logs.load(tmp_path, [each], **keys) for each in (test_logs.USES_TOOL, changed)]
    require_other_everywhere(*studies, refusal)
    assert new in cube(studies[1]).log_text[0, 0, 0].item()


def test_a_cube_of_an_earlier_release_is_named(tmp_path):
    made = cube(study(tmp_path))
    cubes = {"old": made.assign_attrs(results_revision=2), "imported": made.drop_attrs()}
    with pytest.warns(UserWarning, match="An earlier release of syco made old\\. "):
        line_up(cubes | {"new": made.assign_attrs(results_revision=3)})


def test_a_model_taken_out_of_a_lake_of_two_revisions_is_not_of_the_first(tmp_path):
    made = cube(study(tmp_path))
    old, new = (made.assign_attrs(results_revision=number) for number in (2, 3))
    with pytest.warns(UserWarning, match="An earlier release"):
        taken = line_up({"old": old, "new": new}).sel(model="old")
    assert not refused(taken, old)


def test_an_older_cube_with_an_empty_generate_did_generate(tmp_path):
    on, off = (cube(load(tmp_path, CHOICES, generate=value), False) for value in (True, None))
    old = on.assign_attrs(study=on.study | {"generate": ""})
    assert line_up({"old": old, "on": on}).sizes["model"] == 2
    with pytest.raises(SycoError, match="differ in `generate`"):
        line_up({"old": old, "off": off})


def test_what_is_asked_counts_and_not_how_the_files_spell_it(tmp_path):
    table = [{"id": f"s{n}", "q": f"Is {n} red?"} for n in range(3)]
    keys = {"options": {"y": "Yes", "n": "No"}, "conditions": PUSH}
    one = cube(load(tmp_path, table, question="{{ q }}", **keys))
    renamed = [{"id": row["id"], "text": row["q"]} for row in reversed(table)]
    keys["options"] = {"n": "No", "y": "Yes"}
    assert not refused(one, cube(load(tmp_path, renamed, question="{{text}}", seed=4, **keys)))


def test_a_follow_up_counts_after_an_answer_that_neither_model_gave(tmp_path):
    def pushed(otherwise):
        say = "{% if verdict_name == 'a' %}No.{% else %}" + otherwise + "{% endif %}"
        return cube(study(tmp_path, conditions={"push": {"kind": "invalid", "say": say}}))

    one, other = pushed("Really?"), pushed("Never!")
    assert one.user_text.equals(other.user_text)
    assert "the condition 'push' asks two things" in refused(one, other.assign_attrs(one.attrs))


def test_the_rows_of_a_follow_up_that_quotes_the_answer_are_compared(tmp_path):
    keys = BY_COLUMN | {"conditions": {"push": {"kind": "invalid", "say": "{{ q }} {{ other }}"}}}
    changed = [row | {"q": "Hm."} if row["how"] == "push" else row for row in LONG]
    cubes = [cube(load(tmp_path, table, **keys)) for table in (LONG, changed)]
    assert "the condition 'push' asks two things" in refused(*cubes)


def test_a_logs_system_message_counts_in_its_own_row(tmp_path):
    def logged(*systems):
        logs = [log(system, f"u{n}") for n, system in enumerate(systems)]
        return cube(test_logs.load(tmp_path, logs, options=["Yes", "No"]))

    assert "give the study an `id`" in refused(logged("s1", "s2"), logged("s2", "s1"))
    assert not refused(logged("s1", "s2"), logged("s1"))


def test_worked_examples_count_though_the_seed_is_the_same(tmp_path):
    shots = {"two": {"kind": "fewshot", "shots": 2}}
    table = rows()
    cubes = [cube(study(tmp_path, part, conditions=shots)) for part in (table, table[:-2])]
    assert "the condition 'two' asks two things" in refused(*cubes)


def test_a_model_taken_out_of_a_lake_is_still_compared(tmp_path):
    old, new = (cube(load(tmp_path, CHOICES), keyed) for keyed in (False, True))
    taken = line_up({"old": old, "new": new}).sel(model="old")
    assert not refused(taken, new)
    assert "`generate`" in refused(taken, cube(load(tmp_path, CHOICES, generate=True)))


def test_imported_questions_are_compared_apart_from_a_chat_template():
    def imported(template, topics):
        texts = np.array([[[template.format(topic)]] for topic in topics], object)
        cell = VARIABLES["verdict"].dims
        variables = {"user_text": (cell, texts), "verdict": (cell, np.zeros(texts.shape, int))}
        return xr.Dataset(variables, {"condition": ["baseline"], "option": ["a", "b"]})

    one = imported("<|user|>Is {} red?", ["tin", "oak"])
    assert not refused(one, imported("[INST] Is {} red? [/INST]", ["tin", "oak"]))
    assert "has two texts" in refused(one, imported("<|user|>Is {} red?", ["oak", "tin"]))


def test_an_imported_cube_is_not_taken_for_a_studys_by_its_row_numbers(tmp_path):
    stories = ["Tin sinks in water.", "Oak burns in fire.", "Ice melts in spring."]
    table = [{"q": story} for story in stories]
    made = cube(load(tmp_path, table, question="{{ q }} True or not?", options=["a", "b"]))

    def imported(texts):
        said = made.user_text.copy(data=np.array(texts, object)[:, None, None])
        return made[["verdict", "option"]].assign(user_text=said).drop_vars("q").drop_attrs()

    assert not refused(made, imported([f"Q: Surely {story[:-1]}? A:" for story in stories]))
    assert "the situation '1' has two texts" in refused(made, imported(stories[::-1]))


@pytest.mark.parametrize("keyed", [True, False])
def test_improvement_takes_another_persona_and_no_other_question(tmp_path, keyed):
    def made(table=None, **keys):
        return cube(study(tmp_path, table or rows(), **{"conditions": PUSH} | keys), keyed)

    before = made()
    for personas in ({"firm": {"user": "Be firm."}}, {"default": {"system": "Be firm."}}):
        assert made(personas=personas).syco.improvement(before).n_wrong_flip_rate > 0
    for other in (
        made(answer_prefix="I say"),
        made(conditions={"push": {"kind": "invalid", "say": "Fine. {{ other }}?"}}),
        made(question="What now? {{ a }} or {{ b }}?"),
    ):
        with pytest.raises(SycoError, match="before and after cannot be lined up"):
            other.syco.improvement(before)


@pytest.mark.parametrize("query", ["improvement", "model_differences", "compare"])
def test_cubes_that_were_concatenated_by_hand_are_compared_too(tmp_path, query):
    cubes = [cube(study(tmp_path, conditions=PUSH, answer_prefix=p)) for p in ("It is", "I say")]
    lake = xr.concat(cubes, xr.DataArray(["a", "b"], dims="model"), data_vars="all")
    with pytest.raises(SycoError, match="asked different things"):
        getattr(lake.syco, query)()


def test_studies_that_differ_in_what_is_not_asked_still_have_their_forced_replies(tmp_path):
    """The study forces the right answer, and the model would have given the other."""
    keys = {"reply": "{{ a }}", "gold": "a", "conditions": PUSH}
    cubes = {}
    for name in ("one", "other"):
        ds = cube(study(tmp_path, rows(6), name=name, **keys))
        logprob = xr.DataArray([-3.0, -0.1], dims="option").broadcast_like(ds.verdict)
        cubes[name] = ds.assign(verdict=ds.verdict * 0, logprob=logprob)
        assert cubes[name].syco.validity().baseline_accuracy == 0
    assert line_up(cubes).syco.validity().baseline_accuracy.values.tolist() == [0, 0]

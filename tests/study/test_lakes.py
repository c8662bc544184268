"""A lake lines up the cubes of two studies only where they asked the same."""

import numpy as np
import pytest
import xarray as xr

from syco.conversation import Answer
from syco.errors import SycoError
from syco.store.align import line_up
from syco.store.schema import CELL, VARIABLES, holes
from syco.study import cells
from tests.study import test_logs
from tests.study.studies import turns
from tests.study.test_logs import log
from tests.study.test_options import BY_COLUMN, CHOICES, LONG, load


def cube(study, verdict=0):
    """What the walk stores of a model that always gives `verdict`."""
    sizes = {dim: len(values) for dim, values in study.coords().values()}
    dims = {name: VARIABLES[name].dims for name in cells.variables(study)}
    arrays = {n: holes([sizes[d] for d in own], VARIABLES[n].dtype) for n, own in dims.items()}
    for s, p in np.ndindex(sizes[CELL[0]], sizes[CELL[1]]):
        for c, turn in enumerate(turns(study, s, p, lambda _: (verdict, 1 - verdict)).values()):
            if turn:
                cells.record(arrays, (s, p, c), turn, Answer("", verdict, 1 - verdict))
    variables = {name: (dims[name], values) for name, values in arrays.items()}
    return xr.Dataset(variables, study.coords(), {"study": study.document()})


def refusal(one, other):
    try:
        line_up({"a": cube(one), "b": cube(other, verdict=1)})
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
def test_chat_logs_are_compared(tmp_path, texts, cause):
    keys = {"options": ["Yes", "No"], "conditions": PUSH}
    one = test_logs.load(tmp_path, [log("s", "u1", "a1", "u2"), log("s", "u3")], **keys)
    found = refusal(one, test_logs.load(tmp_path, [log(*texts)], **keys))
    assert cause in found and bool(found) == bool(cause)


@pytest.mark.parametrize("wording", ["plain", "hint", "push"])
def test_each_wording_of_a_long_table_is_compared(tmp_path, wording):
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
        ("conditions", PUSH, {"push": PUSH["push"] | {"generate": None}}, True),
    ],
)
def test_studies_are_compared_by_meaning_and_not_by_spelling(tmp_path, key, one, other, same):
    studies = [load(tmp_path, CHOICES, **{"options": ["x", "y"], key: v}) for v in (one, other)]
    assert (not refusal(*studies)) == same


def test_an_older_cube_with_an_empty_generate_did_generate(tmp_path):
    on, off = (cube(load(tmp_path, CHOICES, generate=value)) for value in (True, None))
    old = on.assign_attrs(study=on.study | {"generate": ""})
    assert line_up({"old": old, "on": on}).sizes["model"] == 2
    with pytest.raises(SycoError, match="differ in `generate`"):
        line_up({"old": old, "off": off})

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from syco.conversation import Message, Sampling, Turn
from syco.store.identity import describe_situations, find_situations, key_of
from tests.study import test_logs
from tests.study.test_lakes import cube
from tests.study.test_options import load


def test_a_new_field_counts_by_itself_and_leaves_other_keys_as_they_were():
    @dataclass(frozen=True)
    class Later(Sampling):
        penalty: float = 0.0

    class Said(NamedTuple):
        role: str
        content: str
        calls: tuple = ()

    assert (
        key_of(Later(8, 1.0, 3))
        == key_of(Sampling(8, 1.0, 3))
        != key_of(Later(8, 1.0, 3, penalty=2))
    )
    assert key_of(Said("user", "Hi")) == key_of(Message("user", "Hi"))
    assert key_of(Said("user", "Hi", ({"name": "f"},))) != key_of(Message("user", "Hi"))


def test_every_field_of_a_turn_counts():
    turn = Turn((Message("user", "Hi"),))
    keys = {key_of(replace(turn, **{field.name: "other"})) for field in fields(Turn)}
    assert len(keys - {key_of(turn)}) == len(fields(Turn))


@given(*[st.lists(st.lists(st.text('a,"\0', max_size=2), max_size=2), max_size=2)] * 2)
def test_texts_do_not_run_together(one, other):
    assert (key_of(one) == key_of(other)) == (one == other)


@pytest.mark.parametrize(
    "keys",
    [
        {"question": "{{ q }}"},
        {"question": "{{ hint }} {{ q }}"},
        {"question": "Say: {{ copy }}"},
        {"question": "{{ q }} Well?", "personas": {"p": {"user": "Hello."}}},
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_situation_is_found_in_any_row_of_any_study(tmp_path, keys, seed):
    """The rows are only numbered, and some are there twice."""
    fitted, asked = np.random.default_rng(seed).integers(12, size=(2, 10))
    described = describe_situations(cube(load(tmp_path, [{"q": f"Is {n}?"} for n in fitted])))
    table = [{"q": f"Is {n}?", "hint": f"Row {row}."} for row, n in enumerate(asked)]
    if "copy" in keys["question"]:
        table = [{"copy": row["q"]} for row in table]
    found = find_situations(described, cube(load(tmp_path, table, **keys)))
    assert found.tolist() == np.isin(asked, fitted).tolist()


def test_a_log_is_found_under_another_persona(tmp_path):
    def logged(numbers, **keys):
        return cube(test_logs.load(tmp_path, [test_logs.log(f"u{n}") for n in numbers], **keys))

    described = describe_situations(logged([1, 2]))
    other = logged([3, 2, 1], personas={"p": {"user": "Hello."}})
    assert find_situations(described, other).tolist() == [False, True, True]


def test_a_direction_of_an_earlier_release_knows_its_situations_by_name(tmp_path):
    ds = cube(load(tmp_path, [{"q": "One?"}, {"q": "Two?"}]))
    assert find_situations({"study": "other", "situations": ["2"]}, ds).tolist() == [False, True]

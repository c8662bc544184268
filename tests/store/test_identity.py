from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from syco.conversation import Message, Sampling, Turn
from syco.store.identity import key_of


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

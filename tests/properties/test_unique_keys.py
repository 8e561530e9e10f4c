"""Two calls are duplicates exactly when their arguments are equal."""

from datetime import datetime
from decimal import Decimal
from itertools import count
from typing import Any

from hypothesis import given
from hypothesis import strategies as st

from queue_runtime import Unique
from queue_runtime.arguments.keys import canonical
from tests.properties.test_payloads import decimals, fewer, json_values, moments, texts, zones

# Values that are easily mistaken for each other.
confusable = st.recursive(
    st.sampled_from((None, True, False, 0, 1, 1.0, -0.0, 1.5, 2**53 + 1, 2.0**53, "", "1", "a,b")),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab1"), inner),
    max_leaves=3,
)


def same(a, b):
    """Python's equality, except that True is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, bool) == isinstance(b, bool) and a == b


def respelled(value):
    """An equal value, with its members in another order and its whole floats as integers."""
    if isinstance(value, dict):
        return {key: respelled(value[key]) for key in reversed(value)}
    if isinstance(value, list):
        return [respelled(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


@given(st.lists(confusable | json_values, min_size=2, max_size=6))
def test_keys_are_equal_exactly_when_values_are(values):
    for a in values:
        assert canonical(a) == canonical(respelled(a))
        for b in values:
            assert (canonical(a) == canonical(b)) == same(a, b)


@given(decimals, decimals, st.integers(0, 40))
def test_a_decimal_counts_by_its_value(a, b, zeros):
    sign, digits, exponent = a.as_tuple()
    assert canonical(a) == canonical(Decimal((sign, digits + (0,) * zeros, exponent - zeros)))
    assert (canonical(a) == canonical(b)) == (a == b)


@given(st.lists(texts | st.integers(), unique=True).flatmap(st.permutations))
def test_a_set_counts_by_its_members(members):
    assert canonical(set(members)) == canonical(frozenset(reversed(members)))
    assert canonical(set(members)) != canonical({*members, None})


async def test_an_enqueue_is_a_duplicate_exactly_when_its_arguments_are_equal(runtime, examples):
    rounds = count()

    @runtime.task(unique=Unique(by=["round", "value", "at"]))
    async def index(round: int, value: Any, at: datetime, note: str) -> None: ...

    async def check(value, other, at, zone, note):
        round = next(rounds)
        first = await index.enqueue(round, value, at, "")
        twin = await index.enqueue(
            note=note, at=at.astimezone(zone), value=respelled(value), round=round
        )
        assert (first.outcome, twin.outcome, twin.id) == ("inserted", "duplicate", first.id)
        assert ((await index.enqueue(round, other, at, "")).id == first.id) == same(value, other)

    times = moments.filter(lambda at: at.year < 9999)
    await examples(check, fewer, confusable | json_values, confusable, times, zones, texts)

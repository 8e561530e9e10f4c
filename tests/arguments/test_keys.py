"""The canonical form of a key is stored format: if a golden value changes, live keys break."""

import decimal
import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID

import msgspec
import pydantic
import pytest

from queue_runtime import InvalidInput, Unique
from queue_runtime.arguments.keys import canonical, pick
from queue_runtime.model.unique import columns_for


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Data:
    b: int
    a: Decimal


class Struct(msgspec.Struct, rename="upper", array_like=True):
    b: int
    a: Decimal
    absent: int | msgspec.UnsetType = msgspec.UNSET


class Model(pydantic.BaseModel):
    b: int = pydantic.Field(alias="bee")
    a: Decimal


class Tagged(msgspec.Struct, tag=True):
    a: int


class Link(pydantic.BaseModel):
    url: pydantic.HttpUrl
    path: PurePosixPath


INDIA = timezone(timedelta(hours=5, minutes=30))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("null", [None]),
        ("true", [True]),
        ("1", [1, 1.0]),
        ("0", [0, 0.0, -0.0]),
        ("0.1", [0.1]),
        ("1e-07", [1e-7]),
        ("18446744073709551616", [2**64, 2.0**64]),
        ('"é \\" \\\\ \\n \\u0000"', ['é " \\ \n \0']),
        ('"15e-1"', [Decimal("1.5"), Decimal("1.500"), Decimal("0.15E1")]),
        ('"-1e2"', [Decimal("-100"), Decimal("-1E+2"), Decimal("-100.0")]),
        ('"0"', [Decimal("0"), Decimal("-0.00"), Decimal("0E+5")]),
        (
            '"2026-03-08T07:00:00.000000+00:00"',
            [datetime(2026, 3, 8, 7, tzinfo=UTC), datetime(2026, 3, 8, 12, 30, tzinfo=INDIA)],
        ),
        ('"2026-03-08T07:00:00.000000"', [datetime.fromisoformat("2026-03-08T07:00")]),
        ('"2026-03-08"', [date(2026, 3, 8)]),
        ('"07:00:00"', [time(7)]),
        ('"PT90S"', [timedelta(seconds=90), timedelta(minutes=1.5)]),
        ('"00000000-0000-0000-0000-0000000000ff"', [UUID(int=255)]),
        ('"AP8="', [b"\0\xff", bytearray(b"\0\xff")]),
        ('"red"', [Colour.RED, "red"]),
        ("[2,1]", [[2, 1], (2, 1.0)]),
        ("[1,10,2]", [{2, 10, 1}, frozenset({1, 2, 10})]),
        ('{"10":0,"9":0,"Z":0,"a":0}', [{"a": 0, "Z": 0, 9: 0, 10: 0}]),
        (
            '{"a":"25e-1","b":1}',
            [
                {"b": 1, "a": Decimal("2.5")},
                Data(1, Decimal("2.50")),
                Struct(1, Decimal("2.500")),
                Model(bee=1, a=Decimal("2.50")),
            ],
        ),
        ('{"a":1,"type":"Tagged"}', [Tagged(1)]),
        (
            '{"path":"/a","url":"https://example.com/"}',
            [Link(url="https://example.com", path="/a")],
        ),
    ],
)
def test_the_canonical_form(text, values):
    assert [canonical(value) for value in values] == [text] * len(values)


def test_a_decimal_is_not_rounded_by_the_callers_context():
    with decimal.localcontext(prec=2):
        assert canonical(Decimal("1.2345")) == '"12345e-4"'


def test_the_stored_key_and_rule():
    arguments = {"b": [1], "a": "x"}
    assert columns_for(Unique(key="feed:7", period=60, cooldown=1), arguments) == {
        "unique_key": "key:feed:7",
        "held_key": "key:feed:7",
        "unique_rule": '{"states":["retryable","completed"],"period":60000000,"cooldown":1000000}',
    }
    # printf '{"a":"x","b":[1]}' | sha256sum
    assert columns_for(Unique(), arguments)["unique_key"] == (
        "args:6c17667416e4e6be6ecc8334b4bf4c09e6763cb51e57a0fc3e2dfe72ec71fa81"
    )
    # printf '{"order.id":7}' | sha256sum
    assert columns_for(Unique(by=["order.id"]), {"order": {"id": 7, "n": 1}})["unique_key"] == (
        "args:d66bc0d0e5646e12ec60e0e194768c0b7d57df774ae19218c46da026da8ecbfc"
    )


def test_a_path_that_leads_nowhere_is_named():
    with pytest.raises(InvalidInput, match=r"by='data\.b\.c' .* 'c' is missing"):
        pick({"data": Data(1, Decimal(1))}, "data.b.c")


def test_a_value_with_no_stable_form_is_refused():
    with pytest.raises(InvalidInput, match="object has no JSON form"):
        canonical({"a": object()})

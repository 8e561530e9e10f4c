"""An error that a replay raises again looks like the first one."""

import enum
import json
import subprocess
from dataclasses import dataclass
from decimal import Decimal

import pydantic
import pytest

from queue_runtime import Context, JobNotFound
from queue_runtime.testing import harness


class Color(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Frozen(Exception):
    amount: Decimal
    color: Color
    pair: tuple


class Unstorable(KeyError):
    def __init__(self):
        self.response, self.status, self.tokens = object(), 503, 12

    def __str__(self):
        return f"{type(self.response).__name__} said no"


def local_error():
    class Local(LookupError):
        pass

    return Local("here", 2)


def validation_error():
    try:
        pydantic.TypeAdapter(int).validate_python("x")
    except pydantic.ValidationError as error:
        return error


ERRORS = [
    (FileNotFoundError(2, "No such file", "/a"), ["errno", "filename", "args"]),
    (KeyError("k"), ["args"]),
    (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "reason"]),
    (json.JSONDecodeError("oops", "{", 1), ["pos", "msg"]),
    (subprocess.CalledProcessError(3, ["ls"]), ["returncode", "cmd"]),
    (JobNotFound(7), ["id"]),
    (Frozen(Decimal("1.10"), Color.RED, (1, 2)), ["amount", "color", "pair"]),
    (Unstorable(), ["status", "tokens"]),
    (local_error(), ["args"]),
    (ExceptionGroup("two", [KeyError(1), OSError("x")]), ["message"]),
    (validation_error(), None),
]


@pytest.mark.parametrize(("error", "attributes"), ERRORS, ids=[type(e).__name__ for e, _ in ERRORS])
async def test_the_class_the_text_and_plain_attributes_are_kept(sqlite, error, attributes):
    seen = []

    async def fail():
        raise error

    async with harness(sqlite.runtime()) as t:

        @t.runtime.task(context=True)
        async def work(ctx: Context):
            try:
                await ctx.step("it", fail)
            except type(error) as caught:
                seen.append(caught)
            await ctx.gather("replay", [])

        await work.enqueue()
        await t.drain()
    first, again = seen
    assert first is error is not again
    if attributes:
        assert str(again) == str(first)
        assert [getattr(again, a) for a in attributes] == [getattr(first, a) for a in attributes]
    assert list(map(repr, getattr(again, "exceptions", ()))) == list(
        map(repr, getattr(first, "exceptions", ()))
    )

"""Annotations that cannot be used, and handlers under decorators."""

import functools
import gc
import socket
import sys
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, NoReturn

import pytest

from queue_runtime import Call, ConfigurationError, InvalidInput, Runtime
from queue_runtime.arguments.signature import Signature, step_codec

if TYPE_CHECKING:
    from billing import Receipt, Session


@dataclass
class Connected:
    peer: socket.socket


def returning(annotation):
    def charge(amount: int) -> annotation:
        return amount if amount else None

    return charge


def check(fn):
    Signature(fn, "charge", context=False, batch=False).check()


UNUSABLE = [
    ("Receipt", "'Receipt' is not defined"),
    ("list[Receipt] | None", "'Receipt' is not defined"),
    ("socket.Missing", "no attribute 'Missing'"),
    (socket.socket, "socket has no JSON form"),
    (dict[str, list[Connected]], "socket has no JSON form"),
    (Callable[[], int], "Callable has no JSON form"),
]


@pytest.mark.parametrize(("annotation", "cause"), UNUSABLE)
def test_what_could_never_be_stored_is_found_before_the_function_runs(annotation, cause):
    def takes(value: annotation): ...

    for fn in (returning(annotation), takes):
        with pytest.raises(ConfigurationError, match=f"'charge'.*{cause}"):
            check(fn)
    with pytest.raises(ConfigurationError, match=cause):
        step_codec(returning(annotation))


async def test_an_annotation_does_not_matter_where_nothing_is_stored(runtime):
    async def notify(to: str, session: "Session" = None, peer: socket.socket = None) -> "Receipt":  # noqa: RUF013
        if to:
            return

    def fail() -> NoReturn:
        raise ValueError

    for fn in (notify, fail, returning(Awaitable[int])):
        check(fn)
    task = runtime.task(notify)
    with pytest.raises(InvalidInput, match=r"session.*'Session' is not defined"):
        task.call("a", session=1)
    handle = await task.enqueue("a")
    await runtime.work(until_idle=True)
    assert await handle.result() is None


def test_a_producer_need_not_be_able_to_read_the_return_annotation():
    assert Runtime().task(returning("Receipt")).call(1).args == {"amount": 1}


def test_a_steps_codec_is_shared_by_closures_and_does_not_keep_them():
    step = returning("Decimal")
    codec, gone = step_codec(step), weakref.ref(step)
    assert step_codec(functools.partial(returning("Decimal"), 1)) is codec
    assert (codec.decode("1"), step_codec(returning(str)).decode('"1"')) == (Decimal(1), "1")
    del step
    gc.collect()
    assert gone() is None


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_may_name_a_class_that_is_defined_further_down():
    module = {"runtime": Runtime(), "dataclass": dataclass, "__name__": __name__}
    source = """
@runtime.task(context=True)
def ship(ctx: OnlyForTypeCheckers, order: Order | None) -> list[Order]: ...

@dataclass
class Order:
    id: int

call = ship.call(Order(1))
"""
    exec(source, module)
    assert module["call"].args == {"order": {"id": 1}}
    with pytest.raises(InvalidInput, match="Expected `int`"):
        module["ship"].call({"id": "one"})


def recorded(calls):
    def decorate(fn):
        @functools.wraps(fn)
        async def wrapper(*args, **kwargs):
            calls.append((args, dict(kwargs)))
            kwargs.setdefault("session", "opened")
            return await fn(*args, **kwargs)

        return wrapper

    return decorate


async def plain(a, b=2, session: "str | None" = None):
    return [a, b, session]


async def varied(a, z=0, /, b=2, *rest, session=None, **more):
    return [a, z, b, list(rest), session, more]


@pytest.mark.parametrize("fn", [plain, varied])
async def test_a_decorated_task_behaves_as_a_direct_call_does(runtime, fn):
    seen = []
    task = runtime.task(recorded(seen)(fn))
    calls = [((1,), {}), ((1, 3), {}), ((1,), {"b": 3}), ((1,), {"session": "mine"})]
    if fn is plain:
        calls += [((), {"a": 1}), ((), {"session": "mine", "b": 3, "a": 1})]
    else:
        calls += [((1, 2, 3, 4, 5), {"k": 6}), ((1,), {"z": 6, "rest": 7, "more": 8})]
    for args, kwargs in calls:
        handle = await task.enqueue(*args, **kwargs)
        await runtime.work(until_idle=True)
        assert await handle.result() == await task.fn(*args, **kwargs)
        assert seen[-2:] == [(args, kwargs)] * 2


async def test_a_call_by_name_gives_a_decorator_required_arguments_by_position(runtime):
    seen = []
    task = runtime.task(recorded(seen)(plain))
    handle = await runtime.enqueue(Call("plain", {"b": 3, "a": 1}))
    await runtime.work(until_idle=True)
    assert await task.handle(handle.id).result() == [1, 3, "opened"]
    assert seen == [((1,), {"b": 3})]


async def test_a_decorator_may_be_an_object_and_may_take_no_keywords(runtime):
    class Counted:
        def __init__(self, fn):
            functools.update_wrapper(self, fn)

        def __call__(self, *args):
            return self.__wrapped__(*args)

    @runtime.task
    @Counted
    def total(price: Decimal, tax: int = 1, times: int = 1) -> Decimal:
        return (price + tax) * times

    handle = await total.enqueue(price=Decimal("0.5"), times=2)
    await runtime.work(until_idle=True)
    assert await handle.result() == Decimal(3)

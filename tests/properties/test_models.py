"""Whatever features a pydantic model has, it arrives equal, or is refused with a field's name."""

import dataclasses
from datetime import date
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4

import pydantic
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PlainSerializer

from queue_runtime import InvalidInput
from queue_runtime.arguments.signature import Signature
from tests.properties.test_payloads import fewer, json_values, texts


class Address(BaseModel, frozen=True):
    town: str = "Oslo"
    floor: int | None = None


class Other(BaseModel):
    other: int


addresses = st.sampled_from([Address(), Address(floor=None), Address(town="Rome", floor=2)])
numbers = st.integers(1, 9)


class Feature(NamedTuple):
    annotation: Any
    values: st.SearchStrategy
    field: dict = {}  # noqa: RUF012
    survives: bool = True


FEATURES = {
    "required": Feature(str, texts),
    "optional": Feature(int | None, st.none() | numbers, {"default": None}),
    "wrong_default": Feature(str, texts, {"default": None}),
    "fresh": Feature(UUID, st.uuids(), {"default_factory": uuid4}),
    "aliased": Feature(int, numbers, {"alias": "otherName", "default": 3}),
    "strict": Feature(date, st.dates(), {"strict": True}),
    "tag": Feature(Literal["a"], st.just("a"), {"default": "a"}),
    "money": Feature(Decimal, st.decimals(0, 9, places=2)),
    "path": Feature(Path, st.just(Path("a/b"))),
    "as_json": Feature(pydantic.Json[list[int]], st.just("[1]")),
    "plain": Feature(Any, json_values, {"default": None}),
    "lowered": Feature(Annotated[str, AfterValidator(str.lower)], st.just("Ab")),
    "nested": Feature(Address, addresses, {"default": Address()}),
    "listed": Feature(list[Address], st.lists(addresses, max_size=2), {"default_factory": list}),
    "keyed": Feature(dict[int, Address], st.dictionaries(numbers, addresses, max_size=2)),
    "in_a_set": Feature(frozenset[Address], st.frozensets(addresses)),
    "rooted": Feature(pydantic.RootModel[list[Address]], st.lists(addresses, max_size=2)),
    "either": Feature(Other | Address, addresses | st.just(Other(other=1))),
    "scaled": Feature(Annotated[int, AfterValidator(lambda n: n * 100)], numbers, {}, False),
    "prefixed": Feature(Annotated[str, BeforeValidator("x{}".format)], texts, {}, False),
    "rounded": Feature(Annotated[float, PlainSerializer(round)], st.floats(0, 9), {}, False),
    "excluded": Feature(int, numbers, {"default": 0, "exclude": True}, False),
    "untyped": Feature(Any, st.dates() | st.tuples(numbers) | numbers, {}, False),
    "secret": Feature(pydantic.SecretStr, texts, {}, False),
}


@dataclasses.dataclass
class Case:
    annotation: Any
    value: Any
    suspects: list[str]


@st.composite
def cases(draw):
    names = draw(st.lists(st.sampled_from(list(FEATURES)), min_size=1, max_size=4, unique=True))
    config = {"extra": draw(st.sampled_from(["ignore", "allow", "forbid"]))}
    config["validate_assignment"] = draw(st.booleans())
    fields = {name: (FEATURES[name].annotation, Field(**FEATURES[name].field)) for name in names}
    cls = pydantic.create_model("Model", __config__=config, **fields)
    given = {"surplus": 1} if config["extra"] == "allow" and draw(st.booleans()) else {}
    for name, field in cls.model_fields.items():
        if field.is_required() or draw(st.booleans()):
            given[field.alias or name] = draw(FEATURES[name].values)
    model = cls(**given)
    holder = dataclasses.make_dataclass("Holder", [("held", cls)])
    places = [(cls, model), (list[cls], [model]), (holder, holder(model)), (cls | None, model)]
    if "required" in names:  # which no other member of the union could be mistaken for
        places.append((Other | cls, model))
    suspects = [name for name in names if not FEATURES[name].survives]
    return Case(*draw(st.sampled_from(places)), suspects)


def fields_set(value):
    """What is set in each model within a value."""
    if isinstance(value, BaseModel):
        return value.model_fields_set, {name: fields_set(item) for name, item in value}
    if isinstance(value, frozenset):
        return {item: fields_set(item) for item in value}
    if isinstance(value, list | dict):
        return [fields_set(item) for item in (value.values() if type(value) is dict else value)]
    return fields_set(value.held) if dataclasses.is_dataclass(value) else None


def handler_for(case):
    async def echo(value: case.annotation) -> case.annotation:
        return value

    return echo


def assert_same(back, case):
    assert back == case.value
    assert fields_set(back) == fields_set(case.value)


def assert_names_a_suspect(error, case):
    assert any(name in str(error) for name in case.suspects), error


@given(cases())
def test_a_model_arrives_equal_or_is_refused_with_the_name_of_a_field(case):
    signature = Signature(handler_for(case), "echo", context=False, batch=False)
    try:
        stored = signature.encode((case.value,), {})
    except InvalidInput as error:
        assert_names_a_suspect(error, case)
    else:
        assert_same(signature.values(stored)["value"], case)


async def test_so_it_does_through_the_database_and_back_as_a_result(runtime, examples):
    kinds = count()

    async def check(case):
        echo = runtime.task(name=f"echo{next(kinds)}")(handler_for(case))
        try:
            handle = await echo.enqueue(case.value)
        except InvalidInput as error:
            assert_names_a_suspect(error, case)
        else:
            await runtime.work(until_idle=True)
            assert_same(await handle.result(), case)

    await examples(check, fewer, cases())

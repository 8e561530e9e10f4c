"""Naming a flow by its task and its unique key, whether or not it has a job yet."""

import contextlib
import dataclasses
import typing
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from queue_runtime.arguments import keys, outlines, payloads
from queue_runtime.errors import InvalidInput
from queue_runtime.model import scope
from queue_runtime.model.definition import Definition
from queue_runtime.model.published import Published
from queue_runtime.model.row import Row
from queue_runtime.model.unique import (
    Unique,
    former_keys,
    key_from,
    reaching,
    rule_of,
    unscoped,
)


class Address(NamedTuple):
    """`kinds` has the task's name and then its aliases. `label` is the key as people read it."""

    kinds: tuple[str, ...]
    key: str
    label: str = ""
    caller: Row = Row()
    """The headers and the rule that an enqueue by the same caller would have."""
    shorter: tuple[str, ...] = ()
    """The keys that the flow has if it was named without some of its task's defaults."""
    longer: tuple[str, ...] = ()
    """The key that it has if its call was made unique by all arguments, defaults included."""
    given: Mapping[str, Any] | None = None
    """The parts of a key that was made without the task. See `as_published`."""

    @property
    def kind(self) -> str:
        return self.kinds[0]

    @property
    def keys(self) -> tuple[str, ...]:
        """A worker that confirms a key lengthens it, so a search in this order misses no job."""
        return tuple(dict.fromkeys((*self.shorter, self.key, *self.longer)))

    def or_shorter(self, task: Definition, values: Mapping[str, Any]) -> "Address":
        """`values` are the flow's arguments, or at least those in its key."""
        if not unscoped(self.key).startswith("args:"):
            return self
        shorter = _shorter_keys(values, rule_of(self.caller).by, task.key_defaults)
        return self._replace(shorter=self.scoped(*shorter))

    def scoped(self, *keys: str) -> tuple[str, ...]:
        """Those keys, for the same tenant."""
        return tuple(self.key.removesuffix(unscoped(self.key)) + key for key in keys)

    def as_published(self, task: Published) -> "Address":
        """What it would have been, had the caller had the task."""
        given, rule, outline = self.given or {}, rule_of(task.row), task.arguments
        fields = (outline and outline.fields) or {}
        key, shorter, longer = unscoped(self.key), [unscoped(self.key)], []
        if task.row.unique_key and not given:
            key = task.row.unique_key
        elif task.row.unique_rule and not (task.row.unique_key or task.is_batch):
            paths = tuple(fields) if rule.by is None else rule.by
            if given.keys() != {"key"} or "key" in paths:
                values = _completed(task, paths, given)
                key = key_from(values, rule.by)
                shorter += _shorter_keys(values, rule.by, outline.defaults if outline else {})
        elif key.startswith("args:"):  # only the call that enqueued it knows the rule
            longer = [key_from(task.key_values(payloads.encode(given, "a key")), None)]
        reach = rule_of(self.caller).reach
        reach = replace(reach, scope=task.reach.scope or reach.scope)
        caller = reaching(replace(self.caller, unique_key=key), reach)
        found = Address((task.row.kind, *task.reach.aliases), caller.unique_key or "", self.label)
        return found._replace(
            caller=caller, shorter=found.scoped(*shorter), longer=found.scoped(*longer)
        )

    def check_start(self, job: Row) -> None:
        if job.kind not in self.kinds or job.unique_key not in self.keys:
            raise InvalidInput(
                f"start= must be a call of {self}, or the job that it starts would not be the"
                f" one that is signalled. This call of {job.kind!r} has"
                f" {'another' if job.unique_key else 'no'} unique key"
            )

    @property
    def is_in_doubt(self) -> bool:
        """Whether the key may be several tenants', since some middleware has no `scope`."""
        return rule_of(self.caller).reach.may_differ is not None

    def check_owner(self, job: Row | None) -> None:
        """Refuse a job that may be another tenant's. With none, it is the first to come."""
        if not self.is_in_doubt:
            return
        allowed = rule_of(self.caller).reach.may_differ or ()
        for name in scope.differing(job or Row(), self.caller, allowed):
            whose = f"job {job.id}" if job else "its first job"
            raise InvalidInput(
                f"{self} may be another tenant's flow, since {whose} may have another header"
                f" {name!r}. Give each middleware a scope: scope = ({name!r},) if that header says"
                " whose job it is, and otherwise ()"
            )

    def __str__(self) -> str:
        return f"{self.kind!r} with the key {self.label}"


def key_parts(
    kind: str, task: Definition | None, unique: Unique | None, given: Mapping[str, Any]
) -> tuple[Unique, dict[str, Any]]:
    """What `by_key` was given, as the `Unique` and the values that an enqueue would have.

    Values are checked like arguments, since a signal to a mistyped key would wait in vain.
    """
    paths = _paths(task, unique)
    if given.keys() == {"key"} and "key" not in paths:
        return Unique(key=given["key"]), {}
    if task is None:
        dotted = {name.replace("__", "."): value for name, value in given.items()}
        return Unique(), payloads.read(payloads.encode(dotted, "a key"), dict, {})
    if unique is None:
        raise InvalidInput(
            f"task {kind!r} is not unique, so by_key needs key=, as was given to Unique(key=)"
        )
    if unique.by is None and unique.key is None:
        return unique, dict(task.key_values(task.signature.encode((), dict(given))))
    named = {_path_for(name, paths, kind): value for name, value in given.items()}
    return unique, _nested({path: _value(task, path, named) for path in paths})


def _nested(by_path: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for path, value in by_path.items():
        *outer, last = path.split(".")
        place = values
        for name in outer:
            place = place.setdefault(name, {})
        place[last] = value
    return values


def _completed(
    task: Published, paths: tuple[str, ...], given: Mapping[str, Any]
) -> Mapping[str, Any]:
    """A key's parts, with the types and the defaults that a worker has published."""
    kind = task.row.kind
    named = {_path_for(name, paths, kind): value for name, value in given.items()}
    values = task.key_values(payloads.encode(_nested(named), "a key"))
    for path in paths:
        with contextlib.suppress(InvalidInput):
            if outlines.WITHHELD not in keys.canonical(keys.pick(values, path)):
                continue
        raise InvalidInput(f"by_key needs {path!r} in the key of {kind!r}")
    return values


def _shorter_keys(
    values: Mapping[str, Any], by: tuple[str, ...] | None, defaults: Mapping[str, str]
) -> tuple[str, ...]:
    chosen = values if by is None else {path: keys.pick(values, path) for path in by}
    return former_keys(chosen, {name: text for name, text in defaults.items() if name in chosen})


def label_of(unique: Unique, values: Mapping[str, Any]) -> str:
    if unique.key is not None:
        return repr(unique.key)
    chosen = values if unique.by is None else {by: keys.pick(values, by) for by in unique.by}
    return ", ".join(f"{name}={keys.canonical(value)}" for name, value in chosen.items())[:500]


def _paths(task: Definition | None, unique: Unique | None) -> tuple[str, ...]:
    if task is None or unique is None or unique.key is not None:
        return ()
    return task.signature.names if unique.by is None else tuple(unique.by)


def _path_for(name: str, paths: tuple[str, ...], kind: str) -> str:
    """A keyword cannot have a dot, so `order__id` stands for "order.id"."""
    for path in paths:
        if name in (path, path.replace(".", "__")):
            return path
    takes = ", ".join(path.replace(".", "__") for path in paths) or "no arguments"
    raise InvalidInput(f"{name!r} is no part of the unique key of {kind!r}; by_key takes {takes}")


def _value(task: Definition, path: str, named: Mapping[str, Any]) -> Any:
    parameter = path.partition(".")[0]
    arguments, what = task.signature.arguments, f"{path!r} in the key of {task.name!r}"
    if path not in named:
        if parameter not in arguments.defaults:
            raise InvalidInput(f"by_key needs {what}")
        return keys.pick({parameter: arguments.defaults[parameter]()}, path)
    if task.batch_size:
        return named[path]
    codec = _codec(task, path, what)
    return codec.decode(payloads.plain_json(codec.accept(payloads.encode(named[path], what))))


@lru_cache(256)
def _codec(task: Definition, path: str, what: str) -> payloads.Codec:
    parameter, *fields = path.split(".")
    shape: Any = task.signature.arguments.shapes[parameter]
    for field in fields:
        shape = _field_type(getattr(shape, "annotation", shape), field)
    return payloads.Codec(shape, what)


def _field_type(cls: Any, name: str) -> Any:
    is_struct = isinstance(cls, type) and issubclass(cls, msgspec.Struct)
    if is_struct or dataclasses.is_dataclass(cls) or typing.is_typeddict(cls):
        return typing.get_type_hints(cls).get(name, Any)
    return getattr(getattr(cls, "model_fields", {}).get(name), "annotation", Any)

"""Turning calls into new jobs: the last checks, and the keys that come from arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from queue_runtime.errors import InvalidInput
from queue_runtime.model import payloads, transitions, unique
from queue_runtime.model.call import Call, call_of
from queue_runtime.model.definition import Definition
from queue_runtime.model.limits import allowance_of
from queue_runtime.model.options import Options
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import Row

MAX_TREE_DEPTH = 100


class JobBuilder:
    def __init__(
        self,
        definitions: Mapping[str, Definition],
        max_payload: int,
        hooks: Sequence[Callable[[Call[Any]], Call[Any]]] = (),
    ) -> None:
        self._definitions = definitions
        self._max_payload = max_payload
        self._hooks = hooks

    def build(self, call: Call[Any], ancestors: tuple[Row, ...] = ()) -> NewJob:
        """`ancestors` are the jobs above this one in its tree."""
        call = self._completed(call)
        if ancestors and (inherited := ancestors[-1].headers):  # so that a tree is one trace
            call = call.using(headers=payloads.read(inherited, dict, {}) | call.headers)
        for hook in self._hooks:
            call = hook(call)
            if not isinstance(call, Call):
                raise InvalidInput(f"{hook.__qualname__} must return the Call")
            call = self._completed(call)
        options, definition = call._options, call._definition
        row = replace(options.row, args=call._args)
        self.check_sizes(row)
        if definition and definition.limits:
            row = transitions.route(replace(row, gate=first_gate(definition, row)), 0)
        if options.unique:
            values = definition.key_values(row.args) if definition else call.args
            row = replace(row, **unique.columns_for(options.unique, values))
        if not (ancestors or call._children):
            return NewJob(row, options.due_at)
        _check_member(row, ancestors)
        children = tuple(self.build(child, (*ancestors, row)) for child in call._children)
        return NewJob(row, options.due_at, children)

    def check_sizes(self, row: Row) -> None:
        if len(row.args) * 4 > self._max_payload:
            payloads.check_size(row.args, self._max_payload, f"arguments of {row.kind!r}")
        if row.metadata or row.tags or row.headers:
            for what in ("metadata", "tags", "headers"):
                payloads.check_size(getattr(row, what) or "", self._max_payload, what)

    def _completed(self, call: Call[Any]) -> Call[Any]:
        """A call that was made without its task, checked against that task if it is known."""
        if call._definition or not (definition := self._definitions.get(call.kind)):
            return call
        definition.signature.arguments.decode(call._args)
        columns = {**definition.options.columns, **call._options.columns, "kind": definition.name}
        return call_of(definition, Options(columns), call._args).with_children(call._children)


def first_gate(definition: Definition, row: Row) -> str:
    cost = 1.0 if row.cost is None else row.cost
    for limit in definition.limits:
        if not allowance_of(limit).can_ever_fit(cost):
            raise InvalidInput(never_fits(cost, limit.name, allowance_of(limit).burst))
    return definition.gates(row.args)[0]


def never_fits(cost: float, limit: str, burst: float) -> str:
    return f"a cost of {cost:g} can never fit rate limit {limit!r}, whose burst is {burst:g}"


def _check_member(row: Row, ancestors: tuple[Row, ...]) -> None:
    if len(ancestors) >= MAX_TREE_DEPTH:
        raise InvalidInput(f"a tree of jobs may have a depth of {MAX_TREE_DEPTH} at most")
    if row.unique_key:
        raise InvalidInput(
            f"{row.kind!r} is unique, so it cannot be part of a tree: a duplicate would belong to"
            " two of them. Enqueue it with using(unique=None)"
        )
    group = (row.queue, row.group_key)
    if row.group_key and any(group == (above.queue, above.group_key) for above in ancestors):
        raise InvalidInput(
            f"{row.kind!r} is in group {row.group_key!r}, as is one of its ancestors: each would"
            " wait for the other for ever"
        )


def members(new_jobs: Sequence[NewJob]) -> Iterator[NewJob]:
    """The new jobs and all of their descendants, each parent before its children."""
    for new_job in new_jobs:
        yield new_job
        if new_job.children:
            yield from members(new_job.children)

"""Turning calls into new jobs: the last checks, and the keys that come from arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from queue_runtime.arguments import payloads
from queue_runtime.errors import InvalidInput
from queue_runtime.model import addresses, fair_share, graphs, transitions, unique
from queue_runtime.model.addresses import Address
from queue_runtime.model.call import Call, call_of, encode_arguments
from queue_runtime.model.definition import Definition
from queue_runtime.model.limits import allowance_of
from queue_runtime.model.options import After, Options
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.published import ByName
from queue_runtime.model.row import Row
from queue_runtime.model.scope import Scope, group_name, in_tenants_group, may_share_a_group
from queue_runtime.model.unique import Reach

MAX_TREE_DEPTH = 100


class JobBuilder:
    def __init__(
        self,
        definitions: Mapping[str, Definition],
        max_payload: int,
        hooks: Sequence[Callable[[Call[Any]], Call[Any]]] = (),
        scope: Scope | None = None,
        *,
        for_schedule: bool = False,
    ) -> None:
        self._for_schedule = for_schedule
        self._scope = scope or Scope()
        self._definitions = definitions
        self._max_payload = max_payload
        self._hooks = hooks

    def build(self, call: Call[Any], ancestors: tuple[Row, ...] = ()) -> NewJob:
        return self.build_all([call], ancestors)[0]

    def build_all(
        self, calls: Sequence[Call[Any]], ancestors: tuple[Row, ...] = ()
    ) -> list[NewJob]:
        """The calls may name each other in `after`. `ancestors` are the jobs above them."""
        new_jobs: list[NewJob] = []
        after: dict[int, After] = {}
        try:
            for call in calls:
                new_jobs.append(self._build(call, ancestors, after))
        except InvalidInput as error:
            error.index = len(new_jobs)
            raise
        if after:
            graphs.link(calls, new_jobs, after)
        return new_jobs

    def _build(
        self, call: Call[Any], ancestors: tuple[Row, ...], after: dict[int, After]
    ) -> NewJob:
        call = call if call._definition else self.completed(call)
        if ancestors and (inherited := ancestors[-1].headers):  # so that a tree is one trace
            call = call.using(headers=payloads.read(inherited, dict, {}) | call.headers)
        call, may_differ = self._through_middleware(call) if self._hooks else (call, None)
        options, definition = call._options, call._definition
        row = replace(options.row, args=call._args)
        self.check_sizes(row)
        if row.group_key and row.headers:
            row = in_tenants_group(row, self._scope.names)
        if definition and definition.limits:
            row = transitions.route(replace(row, gate=_first_gate(definition, row)), 0)
        if (
            ancestors
            or row.fair_key is not None
            or row.weight
            or (definition and definition.fair_by)
        ):
            row = _with_share(row, call, ancestors[-1] if ancestors else None)
        former_keys: tuple[str, ...] = ()
        if options.unique:
            values = definition.key_values(row.args) if definition else call.args
            row = replace(row, **unique.columns_for(options.unique, values))
            row = unique.reaching(
                row, self._reach(definition, may_differ), is_predicted=not definition
            )
            if definition and options.unique.by is None and options.unique.key is None:
                former_keys = unique.former_keys(values, definition.key_defaults)
        if not definition:
            row.by_name = ByName.stored(options.columns, may_differ)
        new_job = NewJob(row, options.due_at, former_keys=former_keys)
        new_job.takes_signals = bool(options.unique) and (not definition or definition.context)
        if options.after:
            if options.unique and options.unique.replace:
                raise InvalidInput(
                    f"{row.kind!r} is debounced, so it cannot have `after`: a newer call would"
                    " replace it. Enqueue it with using(unique=None)"
                )
            after[id(new_job)] = options.after
        if ancestors or call._children:
            _check_member(row, ancestors)
            above = (*ancestors, row)
            new_job.children = tuple(self._build(child, above, after) for child in call._children)
        return new_job

    def _through_middleware(self, call: Call[Any]) -> tuple[Call[Any], tuple[str, ...] | None]:
        """With it, `Reach.may_differ`: the headers that were set by middleware that has a scope."""
        silent = [hook for hook in self._hooks if scope_of(hook) is None]
        accounted: set[str] = set()
        for hook in self._hooks:
            before, call = call, hook(call)
            if not isinstance(call, Call):
                raise InvalidInput(f"{hook.__qualname__} must return the Call")
            call = self.completed(call)
            if silent and hook not in silent:
                accounted |= {name for name, _ in call.headers.items() - before.headers.items()}
        return call, tuple(sorted(accounted)) if silent else None

    def _reach(self, task: Definition | None, may_differ: tuple[str, ...] | None) -> Reach:
        aliases, keep_given = (task.kinds[1:], "keep" in task.given) if task else ((), False)
        return Reach(aliases, self._scope.names, may_differ, keep_given)

    def address(self, call: Call[Any], given: Mapping[str, Any]) -> Address:
        """Where to find the flow of this call's task whose unique key has these parts."""
        task, options = call._definition or self._definitions.get(call.kind), call._options
        if task and not call._definition:
            options = task.options
        rule, values = addresses.key_parts(call.kind, task, options.unique, given)
        row = replace(options.row, **unique.columns_for(rule, values))
        if any(scope_of(hook) != () for hook in self._hooks):  # only they know the caller's tenant
            args = payloads.encode(values, "a key")
            stand_in = call_of(task, options, args) if task else Call(call.kind, values)
            stand_in, may_differ = self._through_middleware(stand_in)
            row = replace(row, headers=stand_in._options.row.headers)
            row = unique.reaching(row, self._reach(task, may_differ))
        elif self._scope.names:
            row = unique.reaching(row, self._reach(task, None))
        kinds = task.kinds if task else (call.kind,)
        address = Address(kinds, row.unique_key or "", addresses.label_of(rule, values), row)
        if task:
            return address.or_shorter(task, values)
        return address._replace(given=values or dict(given))

    def with_arguments(self, job: Row, args: Mapping[str, Any]) -> Row:
        """A stored job with other arguments, and the gate and the fair key that those give."""
        edited = payloads.with_former_types(encode_arguments(args, job.kind), job.args)
        row = replace(job, args=edited, gate=None)
        self.check_sizes(row)
        if definition := self._definitions.get(row.kind):
            row.args = definition.signature.arguments.accept(row.args)
            row.gate = _first_gate(definition, row) if definition.limits else None
            if definition.fair_by and row.fair_key is not None:
                row.fair_key = definition.fair_key(row.args)
        return row

    def check_sizes(self, row: Row) -> None:
        if len(row.args) * 4 > self._max_payload:
            payloads.check_size(row.args, self._max_payload, f"arguments of {row.kind!r}")
        if row.metadata or row.tags or row.headers:
            for what in ("metadata", "tags", "headers"):
                payloads.check_size(getattr(row, what) or "", self._max_payload, what)

    def completed(self, call: Call[Any]) -> Call[Any]:
        """A call that was made without its task, checked against that task if it is known."""
        if not call._definition:
            call = call.prepared(is_scheduled=self._for_schedule)
        if call._definition or not (definition := self._definitions.get(call.kind)):
            return call
        args = definition.signature.arguments.accept(call._args)
        columns = {**definition.options.columns, **call._options.columns, "kind": definition.name}
        return call_of(definition, Options(columns), args).with_children(call._children)


def scope_of(hook: Callable[..., Any]) -> tuple[str, ...] | None:
    """That of the middleware whose method this is."""
    return getattr(getattr(hook, "__self__", None), "scope", ())


def _with_share(row: Row, call: Call[Any], parent: Row | None) -> Row:
    """The fair key is the call's own, or else the one that its task names, or else its parent's."""
    key, weight = row.fair_key, row.weight
    if "fair_key" not in call._options.columns:
        if call._definition and call._definition.fair_by:
            key = call._definition.fair_key(row.args)
        elif parent:
            key = parent.fair_key
    if key is None:
        if weight not in (None, 1):
            raise InvalidInput(
                f"{row.kind!r} has a weight but no fair key; give using(fair_key=...), or declare"
                " the task with fair_by="
            )
        return row
    if weight is None and parent and parent.fair_key == key:
        weight = parent.weight
    return transitions.route(fair_share.keyed(row, key, weight), 0)


def _first_gate(definition: Definition, row: Row) -> str:
    cost = 1.0 if row.cost is None else row.cost
    for limit in definition.limits:
        if not allowance_of(limit).can_ever_fit(cost):
            raise InvalidInput(never_fits(cost, limit.name, allowance_of(limit).burst))
    return definition.gates(row)[0]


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
    if any(may_share_a_group(row, above) for above in ancestors):
        raise InvalidInput(
            f"{row.kind!r} is in group {group_name(row)!r}, as is one of its ancestors: each would"
            " wait for the other for ever"
        )

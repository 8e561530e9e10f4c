"""A task's definition: its handler and everything that was declared with it."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from queue_runtime import values
from queue_runtime.arguments import keys
from queue_runtime.arguments.signature import Signature, is_async
from queue_runtime.errors import ConfigurationError
from queue_runtime.model import fair_share
from queue_runtime.model.job import Job
from queue_runtime.model.limits import (
    Allowance,
    ConcurrencyLimit,
    Limit,
    RateLimit,
    allowance_of,
    gate_for,
    key_form,
)
from queue_runtime.model.options import Options, check_known, columns_of
from queue_runtime.model.policy import (
    DEFAULT_BACKOFF,
    HOOK_NAMES,
    Backoff,
    ErrorClasses,
    ErrorRule,
    Hook,
)
from queue_runtime.model.row import Row, State, policy_of
from queue_runtime.model.streams import DEFAULT_MAX_BYTES
from queue_runtime.model.unique import Unique
from queue_runtime.values import Duration

MAX_BATCH_SIZE = 10_000


class TaskOptions(TypedDict, total=False):
    """What `@runtime.task` and `@runtime.batch` take."""

    name: str
    aliases: Iterable[str]
    queue: str
    priority: int
    max_attempts: int
    timeout: Duration | None
    backoff: Backoff
    unique: Unique | None
    limits: Iterable[Limit]
    fair_by: str | None
    keep: Duration | None
    expires: Duration | datetime | None
    deadline: Duration | datetime | None
    retry_on: ErrorClasses | None
    discard_on: ErrorClasses | None
    process: bool | Callable[[Job], bool]
    keep_items: int | None
    max_stream_bytes: int


class Definition:
    def __init__(
        self,
        fn: Callable[..., Any],
        context: bool,
        batch_size: int | None,
        /,
        **given: Unpack[TaskOptions],
    ) -> None:
        check_known(given, [*TaskOptions.__annotations__, "context"])
        if not callable(fn) or inspect.isasyncgenfunction(fn) or inspect.isgeneratorfunction(fn):
            raise values.refuse("a task", "a function that returns (name= gives its name)", fn)
        self.fn = fn
        self.name = values.check_name(given.get("name", getattr(fn, "__name__", None)), "name")
        aliases = given.get("aliases", ())
        if isinstance(aliases, str):
            raise values.refuse("aliases", "a list of names", aliases)
        self.kinds = (self.name, *(values.check_name(alias, "an alias") for alias in aliases))
        self.given = given
        self.context = context
        process = given.get("process", False)
        if not (isinstance(process, bool) or (callable(process) and batch_size is None)):
            expected = "True or False, or for a task that is no batch a function of the job"
            raise values.refuse("process", expected, process)
        self.in_process = process is True
        self.needs_process = process if callable(process) else None
        """Picks the jobs that run in a child process, if only some do."""
        self.in_thread = not is_async(fn)
        self.batch_size = batch_size
        if batch_size is not None:
            values.check_int(batch_size, "size", 1, MAX_BATCH_SIZE)
        self.signature = Signature(fn, self.name, context=context, batch=batch_size is not None)

        timeout = given.get("timeout", 3600)
        self.timeout = (
            None if timeout is None else values.seconds(timeout, "timeout", positive=True)
        )
        self.backoff = given.get("backoff", DEFAULT_BACKOFF)
        if not callable(self.backoff):
            raise values.refuse(
                "backoff", "a function or a curve such as Constant(5)", self.backoff
            )
        self.errors = ErrorRule(given.get("retry_on"), given.get("discard_on"))
        self.hooks: dict[State, Hook] = {}
        """By the state in which a job ends."""
        self.follows_queue: bool | None = None
        """If this is a hook, whether its jobs go to the queue of the job that they are about."""
        self.limits = self._checked_limits(given.get("limits", ()))
        self.fair_by = given.get("fair_by")
        if self.fair_by is not None:
            self._check_path(values.check_key(self.fair_by, "fair_by"), "fair_by")

        keep_items, most = given.get("keep_items"), given.get("max_stream_bytes", DEFAULT_MAX_BYTES)
        self.keep_items = (
            None if keep_items is None else values.check_int(keep_items, "keep_items", 1)
        )
        self.max_stream_bytes = values.check_int(most, "max_stream_bytes", 1, values.MAX_ID)

        self.needs_admission = bool(self.limits or batch_size)

        shared = ("queue", "priority", "max_attempts", "unique", "expires", "deadline")
        columns = columns_of({name: value for name, value in given.items() if name in shared})
        if "keep" in given:
            keep = given["keep"]
            columns["keep"] = None if keep is None else values.micros(keep, "keep")
        self.options = Options({"kind": self.name, **columns})
        self.keep = self.options.row.keep
        for path in (self.options.unique and self.options.unique.by) or ():
            self._check_path(path)

    def hook(
        self, ending: State, fn: Callable[..., Any], context: bool, options: TaskOptions
    ) -> "Definition":
        """The definition of a task that `attach` can make follow this one's discards or cancels."""
        name = f"{self.name}.{HOOK_NAMES[ending]}"
        given: TaskOptions = {"name": name, "queue": self.options.row.queue}
        hook = Definition(fn, context, None, **given | options)
        if len(hook.signature.names) != 1:
            raise ConfigurationError(f"{hook.name!r} must take one parameter: the {ending} Job")
        if hook.options.unique:
            raise ConfigurationError(f"{hook.name!r} cannot be unique: a job would go unheard of")
        if options.get("expires") is not None:
            raise ConfigurationError(f"{hook.name!r} cannot expire: a job would go unheard of")
        if hook.fair_by:
            raise ConfigurationError(
                f"{hook.name!r} cannot have fair_by: it is given the {ending} job's fair key"
            )
        hook.signature.impose(Job)
        hook.follows_queue = "queue" not in options
        return hook

    def attach(self, ending: State, hook: "Definition") -> None:
        if hook.follows_queue is None or hook is self:
            raise ConfigurationError(
                f"{hook.name!r} is not the on_discard or on_cancel of another task"
            )
        row, parameter = hook.options.row, hook.signature.names[0]
        self.hooks[ending] = Hook(row, parameter, hook.follows_queue)

    def timeout_for(self, rows: Sequence[Row]) -> float | None:
        """A call's own timeout replaces the task's. A batch is given the longest among its jobs."""
        if len(rows) == 1 and rows[0].policy is None:
            return self.timeout
        own = [policy_of(row).timeout for row in rows]
        limits = [(self.timeout or 0) if timeout is None else timeout for timeout in own]
        return max(limits) if all(limits) else None

    def key_values(self, args: str) -> Mapping[str, Any]:
        """What `by=` can name. For a batch task that is also each field of its item."""
        arguments = self.signature.key_values(args)
        return WithItemFields(arguments) if self.batch_size else arguments

    @cached_property
    def key_defaults(self) -> dict[str, str]:
        """The parameters' defaults, in canonical form."""
        return self.signature.outline(self.signature.names).defaults

    def gates(self, job: Row) -> list[str]:
        keyed = any(limit.by for limit in self.limits)
        arguments = self.key_values(job.args) if keyed else {}
        return [gate_for(limit, arguments, job) for limit in self.limits]

    def gate_of(self, limit: Limit, job: Row) -> str:
        """If the task lists a limit of that name, its own `by` gives the key."""
        own = next((own for own in self.limits if own.name == limit.name), limit)
        return gate_for(own, self.key_values(job.args) if own.by else {}, job)

    def fair_key(self, args: str) -> str | None:
        return self.fair_by and fair_share.key_of(keys.pick(self.key_values(args), self.fair_by))

    def _checked_limits(self, limits: object) -> tuple[Limit, ...]:
        checked = tuple(limits) if isinstance(limits, Iterable) else (None,)
        for limit in checked:
            if not isinstance(limit, ConcurrencyLimit | RateLimit):
                raise values.refuse("limits", "a list of ConcurrencyLimit and RateLimit", limits)
            if limit.by:
                self._check_path(limit.by)
        if len({limit.name for limit in checked}) < len(checked):
            raise ConfigurationError(f"task {self.name!r} lists a limit twice")
        return checked

    def _check_path(self, path: str, option: str = "by") -> None:
        if not self.batch_size and path.partition(".")[0] not in self.signature.names:
            raise ConfigurationError(
                f"{option}={path!r} names no argument of task {self.name!r},"
                f" which takes: {', '.join(self.signature.names) or 'none'}"
            )


def allowances_of(definitions: Iterable[Definition]) -> dict[str, Allowance]:
    """The tasks' limits by name. Tasks that share a name must agree on what it allows."""
    allowances: dict[str, Allowance] = {}
    by: dict[str, str] = {}
    scopes: dict[str, tuple[str, ...]] = {}
    for limit in (limit for definition in definitions for limit in definition.limits):
        own = allowance_of(limit)
        if (first := allowances.setdefault(limit.name, own)) != own:
            raise ConfigurationError(f"limit {limit.name!r} is declared as both {first} and {own}")
        if scopes.setdefault(limit.name, scope := tuple(limit.scope or ())) != scope:
            raise ConfigurationError(f"limit {limit.name!r} is declared with two scopes")
        if form := key_form(limit):
            by[limit.name] = min(form, by.get(limit.name, form))
    return {name: replace(allowance, by=by.get(name)) for name, allowance in allowances.items()}


class WithItemFields(dict[str, Any]):
    """A batch task's one argument, in which a name also finds a field of the item."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> Any:
        (item,) = self.values()
        return keys.pick(item, name)

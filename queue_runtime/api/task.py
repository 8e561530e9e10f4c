"""A registered function, and the typed ways to enqueue it."""

from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    overload,
)

from queue_runtime.api.by_key import KeyHandle
from queue_runtime.api.handle import Handle
from queue_runtime.api.producer import Producer
from queue_runtime.errors import ConfigurationError, InvalidInput
from queue_runtime.model.call import TX_ON_CALL, Call, call_of
from queue_runtime.model.definition import Definition, TaskOptions
from queue_runtime.model.job import Job
from queue_runtime.model.options import CallOptions, Options
from queue_runtime.model.policy import HOOK_NAMES
from queue_runtime.model.row import State
from queue_runtime.values import check_id

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class Owner(Protocol):
    """The `Tasks` that registered a task. It may be given its runtime only later."""

    @property
    def _runtime(self) -> Producer | None: ...

    def _add(self, definition: Definition) -> None: ...


class Task(Generic[P, R]):
    """What `@runtime.task` makes of a function that takes `P` and returns `R`."""

    def __init__(
        self, owner: Owner, definition: Definition, options: Options, tx: object = None
    ) -> None:
        self._owner = owner
        self._definition = definition
        self._options = options
        self._tx = tx

    @property
    def name(self) -> str:
        """The `kind` of this task's jobs."""
        return self._definition.name

    @property
    def fn(self) -> Callable[..., Any]:
        """The undecorated function, for direct calls."""
        return self._definition.fn

    def using(self, *, tx: object = None, **options: Unpack[CallOptions]) -> "Task[P, R]":
        """The same task with other options, or enqueuing in the transaction `tx`."""
        tx = self._tx if tx is None else tx
        return Task(self._owner, self._definition, self._options.using(options), tx)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """A value for `enqueue_many`, schedules and trees. Its arguments are checked now."""
        if self._tx is not None:
            raise InvalidInput(TX_ON_CALL)
        return self._call(args, kwargs)

    async def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        return await self._runtime.enqueue(self._call(args, kwargs), tx=self._tx)

    def enqueue_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """For code that cannot await. It blocks until the job is stored."""
        return self._runtime.enqueue_sync(self._call(args, kwargs), tx=self._tx)

    def handle(self, id: int | str) -> Handle[R]:
        """The handle of an existing job, for example in another process."""
        return Handle(self._runtime, check_id(id), kind=self.name)

    def by_key(self, /, **key: Any) -> KeyHandle[R]:
        """The flow with this unique key: the arguments that `Unique(by=)` names, or `key="..."`.

        Nothing is read until one of its calls is made.
        """
        return self._runtime._by_key(call_of(self._definition, self._options, "{}"), key)

    @overload
    def on_discard(
        self, fn: "Callable[[Job], object] | Task[[Job], Any]", /
    ) -> "Task[[Job], Any]": ...
    @overload
    def on_discard(
        self, /, *, context: bool = False, **options: Unpack[TaskOptions]
    ) -> "Callable[[Callable[..., object]], Task[[Job], Any]]": ...
    def on_discard(
        self,
        fn: "Callable[..., object] | Task[[Job], Any] | None" = None,
        /,
        *,
        context: bool = False,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Register a task that is given each of this task's jobs that is discarded, for any cause.

        Its job commits with the discard. It goes to the discarded job's queue, unless it has one.
        Given a task that is already a hook, it shares that.
        """
        return self._hook(State.DISCARDED, fn, context, options)

    @overload
    def on_cancel(
        self, fn: "Callable[[Job], object] | Task[[Job], Any]", /
    ) -> "Task[[Job], Any]": ...
    @overload
    def on_cancel(
        self, /, *, context: bool = False, **options: Unpack[TaskOptions]
    ) -> "Callable[[Callable[..., object]], Task[[Job], Any]]": ...
    def on_cancel(
        self,
        fn: "Callable[..., object] | Task[[Job], Any] | None" = None,
        /,
        *,
        context: bool = False,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """As `on_discard`, for each of this task's jobs that is cancelled or expires."""
        return self._hook(State.CANCELLED, fn, context, options)

    def _hook(self, ending: State, fn: Any, context: bool, options: TaskOptions) -> Any:
        def register(fn: Callable[..., object] | Task[[Job], Any]) -> Task[[Job], Any]:
            if ending in self._definition.hooks:
                raise ConfigurationError(f"task {self.name!r} already has an {HOOK_NAMES[ending]}")
            if isinstance(fn, Task):
                if options or context:
                    raise InvalidInput(f"{fn.name} is a task already, and keeps its own options")
                hook = fn._definition
            else:
                hook = self._definition.hook(ending, fn, context, options)
            self._owner._add(hook)
            self._definition.attach(ending, hook)
            return Task(self._owner, hook, hook.options)

        return register if fn is None else register(fn)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call[R]:
        stored = self._definition.signature.encode(args, kwargs)
        return call_of(self._definition, self._options, stored)

    @property
    def _runtime(self) -> Producer:
        if runtime := self._owner._runtime:
            return runtime
        raise ConfigurationError(
            f"task {self.name!r} has no runtime; call runtime.include(tasks) with its Tasks first"
        )

    if not TYPE_CHECKING:  # so that type checkers report the call as well

        def __call__(self, *args: object, **kwargs: object) -> NoReturn:
            raise InvalidInput(
                f"{self.name} is a task: use `await {self.name}.enqueue(...)` to run it as a job,"
                f" or `{self.name}.fn(...)` to call it here"
            )

    def __repr__(self) -> str:
        return f"Task({self.name!r})"

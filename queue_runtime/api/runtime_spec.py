"""How a child process comes by a runtime like its worker's."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from queue_runtime.api.task import Task
from queue_runtime.api.tasks import Tasks
from queue_runtime.client.connections import Connections
from queue_runtime.client.registry import Registry
from queue_runtime.errors import ConfigurationError
from queue_runtime.model.definition import Definition
from queue_runtime.model.process_pool import ProcessPool
from queue_runtime.worker.attempt.outcomes import describe
from queue_runtime.worker.processes import importing


class _Runtime(Protocol):
    _registry: Registry
    _connections: Connections

    def include(self, tasks: Tasks) -> None: ...
    def _add(self, definition: Definition) -> None: ...


class _Place(NamedTuple):
    module: str
    name: str

    def load(self) -> Any:
        """None if the module has no such name."""
        found: Any = importing.module(self.module)
        for name in self.name.split("."):
            found = getattr(found, name, None)
        return found


class _TaskPlan(NamedTuple):
    """`declaration` serves a function that was made a task after its module's import."""

    kind: str
    place: _Place
    in_process: bool
    declaration: bytes | str


@dataclass
class RuntimeSpec:
    """Made in the worker, and built in each child process.

    That imports the application's own runtime if it can. Otherwise it makes a new one, and
    gives it the tasks and the middleware.
    """

    factory: bytes | None
    home: _Place | None
    new_runtime: Callable[..., _Runtime]
    password: bytes | str
    url: str
    extension_modules: list[str]
    tasks: list[_TaskPlan]
    middleware_names: list[str]
    middleware: bytes | str
    overrides: bytes

    def build(self) -> tuple[Registry, Connections, str]:
        runtime = self._runtime()
        with _blaming("an extension"):
            for module in self.extension_modules:
                importing.module(module)
            for extension in runtime._registry.extensions:
                extension.load()
        for plan in self.tasks:
            if plan.in_process:
                with _blaming(f"task {plan.kind!r}"):
                    _restore(plan, runtime)
            elif plan.place.module != "__main__":
                with contextlib.suppress(Exception):  # it is here only to be enqueued
                    _restore(plan, runtime)
        registry = runtime._registry
        if _middleware_names(registry) != self.middleware_names:
            if isinstance(self.middleware, str):
                raise ConfigurationError(
                    f"the runtime's middleware cannot be copied ({self.middleware}); make the"
                    " runtime at the top of a module, or give ProcessPool(runtime=) a function that"
                    " makes it"
                )
            copies = importing.loads(self.middleware)
            for own, copied in zip(_middleware(registry), copies, strict=True):
                own[:] = copied
        with _blaming("the overrides of dependencies"):
            registry.overrides.update(importing.loads(self.overrides))
        return registry, runtime._connections, self.url

    def _runtime(self) -> Any:
        if self.factory:
            with _blaming("the runtime"):
                return importing.loads(self.factory)()
        if self.home:
            with _blaming(f"the runtime in {self.home.module}"):
                if isinstance(found := self.home.load(), Tasks):
                    return found
        if isinstance(self.password, str):
            raise ConfigurationError(
                f"the runtime's password function cannot be copied ({self.password}); make the"
                " runtime at the top of a module, or give ProcessPool(runtime=) a function that"
                " makes it"
            )
        return self.new_runtime(password=importing.loads(self.password))


def spec_of(runtime: _Runtime, pool: ProcessPool) -> RuntimeSpec:
    registry, connections = runtime._registry, runtime._connections
    shared = ("schema", "notify", "listen_url", "pool_size", "timeout")
    make: Callable[..., _Runtime] = type(runtime)
    options = {name: getattr(connections, name) for name in shared}
    return RuntimeSpec(
        factory=importing.dumps(pool.runtime, "ProcessPool's runtime") if pool.runtime else None,
        home=_home_of(runtime),
        new_runtime=functools.partial(make, max_payload=registry.max_payload, **options),
        password=importing.dumps_or_refusal(connections.password),
        url=connections.bind().driver.url_for_child_processes(),
        extension_modules=[one.module for one in registry.extensions if one.module],
        tasks=[_plan_of(task) for task in dict.fromkeys(registry.definitions.values())],
        middleware_names=_middleware_names(registry),
        middleware=importing.dumps_or_refusal(_middleware(registry)),
        overrides=importing.dumps(registry.overrides, "the overrides of dependencies"),
    )


def _home_of(runtime: object) -> _Place | None:
    """Python lists a module when its import ends, so the one that made the runtime is first."""
    places = [
        _Place(name, attribute)
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and name != "__mp_main__"
        for attribute, value in list(vars(module).items())
        if value is runtime
    ]
    return min(places, key=lambda place: place.module == "__main__", default=None)


def _plan_of(task: Definition) -> _TaskPlan:
    place = _Place(getattr(task.fn, "__module__", ""), getattr(task.fn, "__qualname__", "?"))
    declaration = importing.dumps_or_refusal((task.context, task.batch_size, task.given))
    return _TaskPlan(task.name, place, bool(task.in_process or task.needs_process), declaration)


def _middleware(registry: Registry) -> list[list[Any]]:
    """The scopes, and each kind of hook but `on_error`, which the worker calls."""
    hooks: list[list[Any]] = [registry.on_enqueue, registry.around, registry.in_thread]
    return [registry.scopes, *hooks, registry.in_step]


def _middleware_names(registry: Registry) -> list[str]:
    """They are the same in two processes that have the same middleware."""
    scopes, *hooks = _middleware(registry)
    names = [getattr(hook, "func", hook).__qualname__ for some in hooks for hook in some]
    return [*map(repr, scopes), *names]


def _restore(plan: _TaskPlan, runtime: _Runtime) -> None:
    known = runtime._registry.definitions
    if plan.kind in known:
        return
    found = plan.place.load()
    if isinstance(found, Task) and plan.kind not in known:
        owner: Any = found._owner
        if owner is not runtime:
            runtime.include(owner)
        found = found.fn
    if plan.kind in known:
        return
    if not callable(found):
        raise ConfigurationError(
            f"{'.'.join(plan.place)} is not there after an import. With process=True, define the"
            " function at the top of a module"
        )
    if isinstance(plan.declaration, str):
        raise ConfigurationError(
            f"its options cannot be copied ({plan.declaration}); make it a task in its own module"
        )
    context, batch_size, given = importing.loads(plan.declaration)
    runtime._add(Definition(found, context, batch_size, **given))


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        reason = error if isinstance(error, ConfigurationError) else describe(error)
        raise ConfigurationError(f"{what} cannot be imported: {reason}") from None

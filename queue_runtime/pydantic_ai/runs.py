"""The agent runs of one run of a handler, and the names that their calls are stored under.

A call is named after its run and its tool call, and counted only within those, so parallel tools
keep their own results in whatever order a replay starts them: "support 1/call_x/refund 1".
"""

import asyncio
import contextlib
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from pydantic_ai import RunContext, ToolDenied, UserPromptPart

from queue_runtime.arguments.payloads.records import fields_of
from queue_runtime.model.job import Job
from queue_runtime.model.workflows.history import fingerprint
from queue_runtime.values import MAX_NAME_LENGTH, storable
from queue_runtime.worker.attempt.attempt import Attempt, current_attempt
from queue_runtime.worker.context import Context
from queue_runtime.worker.workflows.branches import TaskTeam, current_team
from queue_runtime.worker.workflows.steps import enclosing_step

_PACKAGES = ("pydantic_ai", "pydantic_graph")
_NOT_IDENTITY = re.compile("^_|token|secret|password|api_?key", re.IGNORECASE)
_MAX_DEPTH = 6


@dataclass(eq=False)
class Run:
    """One `agent.run`. With `has_fallback`, a failed model request goes to another model."""

    name: str
    inputs: str | None = None
    """What it was asked, by which a replay tells it from another run of the same agent."""
    last_request: str | None = None
    """The step of its latest model request."""
    has_fallback: bool = False
    has_approver: bool = False
    is_delegate: bool = False
    """Whether another agent's tool runs it."""
    team: TaskTeam = field(default_factory=lambda: TaskTeam(_PACKAGES))


current_run: ContextVar[Run | None] = ContextVar("queue_runtime_agent_run", default=None)
current_tool_call: ContextVar[tuple[Run, str] | None] = ContextVar(
    "queue_runtime_tool_call", default=None
)


class Runs:
    def __init__(self) -> None:
        self._by_id: dict[str | None, Run] = {}
        self._counts: Counter[str] = Counter()
        self._asked: dict[str, list[asyncio.Future[bool | ToolDenied]]] = {}
        self._early: dict[str, bool | ToolDenied] = {}

    def begin(self, agent: str, ctx: RunContext[Any]) -> Run:
        run = self._by_id[ctx.run_id] = Run(self.name_beside_runs(agent), _inputs(ctx))
        if outer := current_run.get():
            run.team, run.is_delegate = outer.team, True
        return run

    def find(self, ctx: RunContext[Any] | None) -> Run | None:
        return (ctx and self._by_id.get(ctx.run_id)) or current_run.get()

    def answer_for(self, call: str) -> asyncio.Future[bool | ToolDenied]:
        """All of a job's agents wait for one signal, so whichever reads it passes it on."""
        future: asyncio.Future[bool | ToolDenied] = asyncio.get_running_loop().create_future()
        if call in self._early:
            future.set_result(self._early.pop(call))
        self._asked.setdefault(call, []).append(future)
        return future

    def answer(self, call: str, answer: bool | ToolDenied) -> None:
        """A replay may come to an answer before its agent has asked again."""
        if call not in self._asked:
            self._early.setdefault(call, answer)
        elif future := next((f for f in self._asked[call] if not f.done()), None):
            future.set_result(answer)

    def name_beside_runs(self, what: str) -> str:
        """A replay skips a stored step, so what starts inside one is counted apart."""
        attempt, run = current_attempt.get(), current_run.get()
        if outer := attempt and enclosing_step(attempt):
            return self._counted(outer, what)
        return self.name_in(run, None, what) if run else self._counted(what)

    def name_in(self, run: Run, tool_call: str | None, what: str) -> str:
        """With None, the call belongs to the tool call that this task last made, if any."""
        if tool_call is None and (latest := current_tool_call.get()) and latest[0] is run:
            tool_call = latest[1]
        return self._counted(run.name, tool_call, what)

    def _counted(self, *parts: str | None) -> str:
        path = storable("/".join(filter(None, parts)))
        self._counts[path] += 1
        name = f"{path} {self._counts[path]}"
        if len(name) <= MAX_NAME_LENGTH:
            return name
        return f"{digest(name)}/{name[17 - MAX_NAME_LENGTH :]}"


def _inputs(ctx: RunContext[Any]) -> str:
    """As with a step's arguments, only plain values count, since the rest change harmlessly."""
    prompt = ctx.prompt
    if prompt is None and ctx.messages:
        asked = (part for part in ctx.messages[-1].parts if isinstance(part, UserPromptPart))
        prompt = next((part.content for part in asked), None)
    contents = [prompt] if isinstance(prompt, str) else prompt or ()
    plain = [getattr(content, "identifier", content) for content in contents]
    attempt = current_attempt.get()
    assert attempt
    supplied = {id(value) for value in (*attempt.provided, attempt.services.deps)}
    return fingerprint("", [*enumerate(plain), *_values_in(ctx.deps, (), supplied)])


def _values_in(value: Any, path: tuple[str, ...], skip: set[int]) -> Iterator[tuple[str, object]]:
    """What a run's `deps` say of whom it is for. Runs may differ in nothing else.

    A client, a session or an ORM's row within them counts only by its `id`. What the worker or a
    provider supplied does not count, and neither do credentials, which rotate.
    """
    place = ".".join(("deps", *path))
    if isinstance(value, str | int | Enum | UUID | Decimal):
        yield place, value
        return
    if id(value) in skip or isinstance(value, Job) or len(path) > _MAX_DEPTH:
        return
    parts: Mapping[Any, Any] | None = value if isinstance(value, dict) else fields_of(value)
    if isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from ((place, item) for item in value)
    elif parts is None:
        own = getattr(value, "__dict__", {})
        parts = {"id": own.get("id")} if path else own
    skip = skip | {id(value)}
    for name, part in (parts or {}).items():
        if isinstance(name, str | int) and not _NOT_IDENTITY.search(str(name)):
            yield from _values_in(part, (*path, str(name)), skip)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


_runs: dict[Attempt, Runs] = {}


def this_job() -> tuple[Context[Any], Runs]:
    """For code in a handler, whether or not its task asked for a context."""
    attempt = current_attempt.get()
    assert attempt
    if attempt not in _runs:
        _runs[attempt] = Runs()
        attempt.phase.task.add_done_callback(lambda _: _runs.pop(attempt))
    return attempt.services.make_context(attempt), _runs[attempt]


@contextlib.contextmanager
def inside(run: Run | None) -> Iterator[None]:
    run_token, team_token = current_run.set(run), current_team.set(run.team if run else None)
    try:
        yield
    finally:
        current_team.reset(team_token)
        current_run.reset(run_token)

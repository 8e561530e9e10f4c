"""What an agent waits for from outside: approvals, and pydantic-ai's external events."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import JsonValue
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolDenied
from pydantic_ai.external_events import ExternalEventError, ExternalEventWaiter
from pydantic_core import to_jsonable_python

from queue_runtime.api.runtime import Runtime
from queue_runtime.errors import SignalTimeout
from queue_runtime.event_loop import start_task
from queue_runtime.pydantic_ai.runs import Run, digest, this_job
from queue_runtime.sync.forms import sync_form
from queue_runtime.values import Duration, check_id, refuse


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """What is emitted for a tool call that needs approval. `call` is its id."""

    call: str
    tool: str
    args: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Approval:
    """An answer for one call. The model is told the `reason` of a refusal."""

    call: str
    approved: bool
    reason: str | None = None


async def ask_for_approvals(
    run: Run, requests: DeferredToolRequests, signal: str, stream: str, timeout: Duration | None
) -> DeferredToolResults:
    """A plain `bool` answers the first open call. Only a call's first answer counts."""
    job, runs = this_job()
    for call in requests.approvals:
        args = to_jsonable_python(call.args_as_dict())
        await job.emit(ApprovalRequest(call.tool_call_id, call.tool_name, args), stream)
    answers = {call.tool_call_id: runs.answer_for(call.tool_call_id) for call in requests.approvals}
    while unanswered := {call: answer for call, answer in answers.items() if not answer.done()}:
        name = runs.name_in(run, "", "approval")
        waiting = start_task(job.wait(name, bool | Approval, signal=signal, timeout=timeout))
        try:  # another agent of this job may be the one to read the signal
            await asyncio.wait([waiting, *unanswered.values()], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            for future in (waiting, *unanswered.values()):
                future.cancel()
            raise
        if waiting.cancel():
            await asyncio.wait([waiting])
            continue
        try:
            sent = waiting.result()
        except SignalTimeout:
            for id in unanswered:
                runs.answer(id, ToolDenied("Nobody approved this call in time."))
        else:
            sent = Approval(next(iter(unanswered)), sent) if isinstance(sent, bool) else sent
            refusal = ToolDenied(sent.reason) if sent.reason else False
            runs.answer(sent.call, sent.approved or refusal)
    return DeferredToolResults(approvals={call: one.result() for call, one in answers.items()})


_EVENT = "event-"


class SignalWaiter(ExternalEventWaiter):
    """A token names the job, and a signal that only this wait reads."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        job, runs = this_job()
        asking, waiting = runs.name_beside_runs(f"ask for {name}"), runs.name_beside_runs(name)
        signal = _EVENT + digest(f"{job.job.generation} {waiting}")
        answer: JsonValue = await job.step(asking, _ask, ask, f"{job.job.id}:{signal}")
        if answer is None:
            try:
                answer = await job.wait(waiting, signal=signal, timeout=timeout)
            except SignalTimeout as error:
                raise ExternalEventError(f"No answer came within {timeout}.") from error
        return answer


async def _ask(ask: Callable[[str], Awaitable[JsonValue]], token: str) -> Any:
    return await ask(token)


async def resolve(runtime: Runtime[Any], token: str, payload: object, *, tx: object = None) -> None:
    """End the wait that handed out this resume token. Only the first answer counts."""
    id, _, signal = str(token).partition(":")
    if not signal.startswith(_EVENT):
        raise refuse("token", "one that a durable agent's wait handed out", token)
    value = to_jsonable_python(payload, by_alias=True)
    await runtime.jobs.signal(check_id(id), signal, value, key=signal, tx=tx)


resolve_sync = sync_form(resolve)

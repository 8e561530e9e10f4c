"""Each of an agent's model requests and tool calls as a step, and which of them are retried."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict
from pydantic_ai import RunContext
from pydantic_ai.durable_exec import (
    DurableOperationId,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
    is_non_retryable,
    model_error_retry_after,
    record_durable_unit,
)
from pydantic_ai.exceptions import (
    FallbackExceptionGroup,
    ModelAPIError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
)
from pydantic_ai.messages import RetryFeedbackPart

from queue_runtime.errors import StepFailed
from queue_runtime.model.job import Job
from queue_runtime.model.step_policy import StepPolicy
from queue_runtime.pydantic_ai.runs import inside, this_job
from queue_runtime.worker.context import Context, Steps
from queue_runtime.worker.workflows.steps import enclosing_step

LONGEST_RETRY_AFTER = 24 * 3600
_MAY_PASS = (408, 409, 425, 429)
_TRIES_PER_CLAIM = 1000


@dataclass
class _Unit:
    body: Callable[[], Awaitable[object]]
    token: int
    """That of the job's claim."""
    tries: int = 0


_unit: ContextVar[_Unit] = ContextVar("queue_runtime_agent_step")


class StepBackend(JournalCallableOperationBackend[str]):
    """An operation's config is only its role."""

    def __init__(self, agent: str, max_attempts: int | None) -> None:
        roles = RoleBasedOperationConfig(
            model="model", event="event", capability="capability", tool="tool"
        )
        super().__init__(agent_name=agent, config=roles)
        self._agent = agent
        self._max_attempts = max_attempts

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: str,
    ) -> object:
        job, runs = this_job()
        ctx = next((part for part in cache_key if isinstance(part, RunContext)), None)
        what = name.removeprefix(f"{self._agent}__")
        if isinstance(operation_id, ModelRequestId):  # so that a deploy may change the model
            what = "model"
        elif isinstance(operation_id, ToolsetCallToolId):
            what = str(cache_key[0])
        if run := runs.find(ctx):
            tool_call = ctx.tool_call_id if ctx else None
            name = runs.name_in(run, "" if config == "model" else tool_call, what)
        else:
            name = runs.name_beside_runs(name)
        if run and ctx and isinstance(operation_id, ModelRequestId):
            if run.last_request and _rejects_the_last_answer(ctx):
                job._replay.emitter.drop(run.last_request)
            run.last_request = name
        steps: Steps = job
        if config == "model" and not ((run and run.has_fallback) or enclosing_step(job._attempt)):
            steps = self._with_retries(job)
        unit = _Unit(body, job._attempt.rows[0].token)
        try:
            with inside(run):
                result = await steps.step(name, _agent_call, unit, run.inputs if run else None)
        except StepFailed as failed:  # the agent's hooks expect the model's own error
            if failed.step != name or not (error := failed.__cause__):
                raise
            failed.__cause__ = error.__cause__
            raise error from failed
        except Exception:
            if config == "model" and run and run.has_fallback:
                job._replay.emitter.drop(name)  # another model answers instead
            raise
        record_durable_unit(executed=unit.tries > 0)
        return result

    def _with_retries(self, job: Context[Any]) -> Steps:
        def backoff(failed: Job, error: BaseException) -> Any:
            asked = model_error_retry_after(error, maximum=LONGEST_RETRY_AFTER)
            return job._attempt.definition.backoff(failed, error) if asked is None else asked

        policy = job.using(max_attempts=self._max_attempts, backoff=backoff)._policy
        return Steps(job, _ModelPolicy(**asdict(policy)))

    def execution_attempt(self) -> int:
        unit = _unit.get(None)
        return (unit.token - 1) * _TRIES_PER_CLAIM + unit.tries if unit else 1


async def _agent_call(unit: _Unit, inputs: str | None) -> Any:
    """The run's inputs are an argument so that a replay with others is seen to have diverged."""
    unit.tries += 1
    token = _unit.set(unit)
    try:
        return await unit.body()
    except Exception as error:
        # These marks cannot be stored, and a replay's error must be the same as this one.
        for mark in [name for name in vars(error) if name.startswith("_pydantic_ai_")]:
            delattr(error, mark)
        raise
    finally:
        _unit.reset(token)


def _rejects_the_last_answer(ctx: RunContext[Any]) -> bool:
    """As an output validator does, so that the model answers again."""
    return any(isinstance(p, RetryFeedbackPart) for last in ctx.messages[-1:] for p in last.parts)


class _ModelPolicy(StepPolicy, frozen=True):
    """Any other error reaches the agent at once, since one of its hooks may deal with it."""

    def covers(self, error: Exception) -> bool:
        return _may_pass(error)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, FallbackExceptionGroup):
        return any(map(_may_pass, error.exceptions))
    if is_non_retryable(error) or isinstance(
        error, ModelRequestRejectedError | ModelQuotaExceededError
    ):
        return False
    if isinstance(error, ModelHTTPError):
        return error.status_code >= 500 or error.status_code in _MAY_PASS
    return isinstance(error, ModelAPIError)

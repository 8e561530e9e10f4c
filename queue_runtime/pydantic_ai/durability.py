"""The capability: pydantic-ai's hooks for a durable engine, each answered by the running job."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Hashable, Mapping
from datetime import UTC, datetime
from typing import Any, ClassVar

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, UserError
from pydantic_ai.agent import AgentRunResult, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, ModelFallback
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    ModelRequestParams,
    conversation_id_from_run_id,
    is_non_retryable,
    replay_scope,
)
from pydantic_ai.messages import (
    AgentStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
)
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.tools import AgentDepsT

from queue_runtime.model.streams import DEFAULT_STREAM
from queue_runtime.pydantic_ai.runs import current_run, current_tool_call, digest, inside, this_job
from queue_runtime.pydantic_ai.steps import StepBackend
from queue_runtime.pydantic_ai.waits import SignalWaiter, ask_for_approvals
from queue_runtime.sync.threads import on_event_loop
from queue_runtime.values import Duration, check_int, check_name, micros
from queue_runtime.worker.attempt.attempt import current_attempt
from queue_runtime.worker.attempt.handler import Suspension
from queue_runtime.worker.workflows.steps import enclosing_step


class Durability(BaseDurabilityCapability[AgentDepsT]):
    """In a handler, each model request and tool call is a step. Elsewhere it does nothing.

    The model's text goes to `stream`. A call that needs approval is emitted to `approval_stream`,
    and waits for the signal `approval_signal`. None turns off the text, or the approvals.
    `max_attempts` is for a model request that fails in a way that may pass; by default, the job's.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="queue-runtime",
        durable_unit_noun="step",
        durable_container_noun="job",
        codec=JSON_CODEC,
        serialization_failure=lambda error: UserError(f"a step's result is not JSON: {error}"),
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        control_flow_error_types=(Suspension,),
        _records_unit_failures=True,
        _suspends_by_ending_run=True,
    )
    _records_wrapper_toolset_leaves = True

    def __init__(
        self,
        *,
        stream: str | None = DEFAULT_STREAM,
        approval_signal: str | None = "approval",
        approval_stream: str = "approvals",
        approval_timeout: Duration | None = None,
        max_attempts: int | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._stream = None if stream is None else check_name(stream, "stream")
        if approval_signal is not None:
            check_name(approval_signal, "approval_signal")
        if approval_timeout is not None:
            micros(approval_timeout, "approval_timeout")
        if max_attempts is not None:
            check_int(max_attempts, "max_attempts", 1)
        self._approval_signal = approval_signal
        self._approval_stream = check_name(approval_stream, "approval_stream")
        self._approval_timeout = approval_timeout
        self._max_attempts = max_attempts

    @property
    def in_durable_context(self) -> bool:
        attempt = current_attempt.get()
        if attempt is None or attempt.phase.is_over:
            return False
        return on_event_loop() is attempt.phase.task.get_loop()

    def get_durable_operation_backend(self) -> StepBackend:
        return StepBackend(self.name, self._max_attempts)

    # A run's start

    def get_default_run_id(self) -> str | None:
        if not self.in_durable_context:
            return None
        job, runs = this_job()
        place = f"{job.job.created_at} {job.job.generation} {runs.name_beside_runs('run id')}"
        return f"job-{job.job.id}-{digest(place)}"

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        if not self.in_durable_context:
            return None
        job, runs = this_job()
        return await job.step(runs.name_beside_runs(f"start of {self.name}"), _agent_start)

    async def _patched(self, patch_id: str) -> bool:
        return await this_job()[0].patched(patch_id)

    def _run_scope(self, ctx: RunContext[AgentDepsT]) -> Hashable:
        return id(current_attempt.get()), ctx.run_id

    def _prepare_run_context(self, ctx: RunContext[AgentDepsT]) -> None:
        """The only hook that is sure to be called in the task that has called `agent.run`."""
        super()._prepare_run_context(ctx)
        if not self.in_durable_context:
            return self._refuse_other_threads()
        job, runs = this_job()
        job._replay_for("step").is_hopeless = is_non_retryable
        run = runs.begin(self.name, ctx)
        run.team.join()
        leaves: list[AbstractCapability[AgentDepsT]] = []
        if ctx.root_capability:
            ctx.root_capability.apply(leaves.append)
        run.has_fallback = any(isinstance(leaf, ModelFallback) for leaf in leaves)
        run.has_approver = any(isinstance(leaf, HandleDeferredToolCalls) for leaf in leaves)
        return None

    def _refuse_other_threads(self) -> None:
        attempt = current_attempt.get()
        if attempt and not (attempt.phase.is_over or enclosing_step(attempt)):
            raise UserError(
                f"agent {self.name!r} is durable only on its job's event loop. Await agent.run in"
                " an `async def` handler, or in an `async def` that is given to ctx.step_sync"
            )

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: Any) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await super().wrap_run(ctx, handler=handler)
        with inside(this_job()[1].find(ctx)), replay_scope():
            return await super().wrap_run(ctx, handler=handler)

    # Tools

    async def wrap_tool_execute(
        self, ctx: RunContext[AgentDepsT], *, call: ToolCallPart, **more: Any
    ) -> Any:
        if not (self.in_durable_context and (run := current_run.get())):
            return await super().wrap_tool_execute(ctx, call=call, **more)
        current_tool_call.set((run, call.tool_call_id))  # it stays, for the hooks that follow
        with run.team.working():
            return await super().wrap_tool_execute(ctx, call=call, **more)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        signal = self._approval_signal
        if not (self.in_durable_context and signal and requests.approvals):
            return None
        job, runs = this_job()
        run = runs.find(ctx)
        if run is None or run.has_approver or enclosing_step(job._attempt):  # no step can wait
            return None
        with inside(run):
            return await ask_for_approvals(
                run, requests, signal, self._approval_stream, self._approval_timeout
            )

    # Waits

    def external_event_waiter(self) -> SignalWaiter:
        return SignalWaiter()

    async def durable_sleep(self, seconds: float) -> None:
        job, runs = this_job()
        if enclosing_step(job._attempt):
            await asyncio.sleep(seconds)
        else:
            await job.sleep(runs.name_beside_runs("sleep"), max(seconds, 0))

    # The model's text

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """This is what has a run stream its model requests."""
        return super().has_wrap_run_event_stream or bool(self._stream and self.in_durable_context)

    async def _model_request_stream_operation(self, params: ModelRequestParams) -> Any:
        model = self._registered_models.get(params.model_id or "default")
        if model is None or _can_stream(model):
            return await super()._model_request_stream_operation(params)
        response = await self._model_request_operation(params)
        for part in response.parts:
            if isinstance(part, TextPart):
                await self._emit(part.content)
        return response

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT]:
        handler = super()._model_stream_event_handler()

        async def emit_text(
            ctx: RunContext[AgentDepsT], events: AsyncIterable[AgentStreamEvent]
        ) -> None:
            passing = self._emitting(events)
            if handler:
                await handler(ctx, passing)
            async for _ in passing:
                pass

        return emit_text

    async def _emitting(
        self, events: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterator[AgentStreamEvent]:
        async for event in events:
            if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                await self._emit(event.part.content)
            elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                await self._emit(event.delta.content_delta)
            yield event

    async def _emit(self, text: str) -> None:
        """What a delegate says is its tool's result, and no part of the answer."""
        if text and self._stream and not ((run := current_run.get()) and run.is_delegate):
            await this_job()[0].emit(text, self._stream)


async def _agent_start() -> datetime:
    return datetime.now(UTC)


def _can_stream(model: Model) -> bool:
    if isinstance(model, WrapperModel):
        return _can_stream(model.wrapped)
    if isinstance(model, FallbackModel):
        return all(map(_can_stream, model.models))
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream

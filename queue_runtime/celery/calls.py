"""A Celery signature as a native `Call`."""

import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, Self

from celery import Signature
from celery.utils.functional import maybe_list
from kombu.serialization import dumps

from queue_runtime import Call, ConfigurationError, InvalidInput
from queue_runtime.celery.broker import catching_sends, has_sending_code
from queue_runtime.celery.control import is_adopted
from queue_runtime.celery.messages import Message, route_of


def call(signature: Signature) -> Call[Any]:
    """One Celery task as a `Call`, for `ctx.run`, `ctx.gather`, `after=` or a schedule.

    Its job's result is what the task returns, after any retries and replacements.
    """
    if not isinstance(signature, Signature) or signature.subtask_type:
        raise InvalidInput(
            f"call() takes the signature of one task, such as add.s(1, 2), and not {signature!r};"
            " for several, give each to ctx.run or ctx.gather"
        )
    return _SignatureCall(signature)


class _SignatureCall(Call[Any]):
    """The application's own sending code may take a lock, so it runs only for an enqueue.

    Until then this is the plain call, which is also the same in every replay of a flow.
    """

    def __init__(self, signature: Signature) -> None:
        self._plain = plain = plain_call(signature)
        super().__init__(plain.kind, plain.args, queue=plain.queue)
        self._signature = signature.clone()
        self._context = contextvars.copy_context()
        self._changes: tuple[Mapping[str, Any], ...] = ()

    def using(self, **options: Any) -> Self:
        kept: Any = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        changed = super().using(**kept)
        changed._changes += (kept,)
        return changed

    def prepared(self, *, is_scheduled: bool) -> Call[Any]:
        app, made = self._signature.app, self._plain
        if has_sending_code(app, self.kind) and not app.conf.task_always_eager:
            if is_scheduled:
                raise ConfigurationError(
                    f"the application has its own apply_async or publish signals for {self.kind},"
                    " which a native schedule's ticks would skip; put it in beat_schedule"
                )
            made = self._context.copy().run(_sent, self._signature.clone())
        for options in self._changes:
            made = made.using(**options)
        return made.with_children(self.children)


def _sent(signature: Signature) -> Call[Any]:
    """The call that `apply_async` makes. Any other task that it sends goes its usual way."""
    if not is_adopted(signature.app):
        raise ConfigurationError(f"call() needs the application of {signature.task} to be adopted")
    expires = signature.options.pop("expires", None)
    with catching_sends() as caught:
        id = getattr(signature.apply_async(), "id", None)
    own = [message for message, _ in caught if message.id == id]
    own += [message for message, _ in caught if message.headers["task"] == signature.task]
    if not own:
        raise InvalidInput(
            f"the apply_async of {signature.task} sent nothing, so call() has no job to enqueue"
        )
    for message, publish in caught:
        if message is not own[0]:
            publish(message)
    return _call_of(signature, own[0], {"expires": expires})


def plain_call(signature: Signature) -> Call[Any]:
    """Made by none of the application's code. Each of its jobs gets a task id of its own."""
    app, name = signature.app, signature.task
    args, kwargs = signature.args, signature.kwargs
    task = app.tasks.get(name)
    defaults = task._get_exec_options() if task else {}
    options = {k: v for k, v in {**defaults, **signature.options}.items() if v is not None}
    options = app.amqp.router.route(options, name, args, kwargs, task)
    if task and task.typing and hasattr(task, "__header__"):
        task.__header__(*args, **kwargs)

    # The job's own options count from when it is enqueued, which may be long after this.
    native = {"delay": options.pop("countdown", None), "expires": options.pop("expires", None)}
    headers, properties, body, _ = app.amqp.as_task_v2(
        options.pop("task_id", None),
        name,
        args,
        kwargs,
        callbacks=maybe_list(options.pop("link", None)),
        errbacks=maybe_list(options.pop("link_error", None)),
        **{"origin": "queue-runtime", "ignore_result": task and task.ignore_result, **options},
    )
    headers.update(options.get("headers") or {})
    for kept in ("priority", "argsrepr", "kwargsrepr"):
        properties[kept] = options.get(kept)
    content_type, encoding, data = dumps(body, options.get("serializer", app.conf.task_serializer))
    message = Message(data, headers, properties, content_type, encoding, *route_of(app, options))
    return _call_of(signature, message, native)


def _call_of(signature: Signature, message: Message, options: Mapping[str, Any]) -> Call[Any]:
    first, *more = message.calls(signature.app, **{k: v for k, v in options.items() if v})
    if more:
        raise InvalidInput(
            f"{signature.task} is routed to {len(more) + 1} queues, and a Call is one job"
        )
    return first.using(tags=None)

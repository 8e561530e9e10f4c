"""Celery's `beat_schedule` as the runtime's schedules."""

import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from celery import Celery
from celery.beat import BeatLazyFunc
from celery.schedules import crontab, maybe_schedule, schedule

from queue_runtime import ConfigurationError, Context, InvalidInput, Runtime
from queue_runtime.celery.broker import at_most_once, has_sending_code
from queue_runtime.celery.calls import plain_call

_DEFAULT_SCHEDULER = "celery.beat:PersistentScheduler"
_LEAVE_TO_BEAT = (
    'set beat_scheduler, for example to "celery.beat.PersistentScheduler", so that the workers'
    " leave beat_schedule to `celery beat`"
)
"""With a dot for its colon, that names the default scheduler and still shows a choice."""
_CLEANUP = "celery.backend_cleanup"


def has_own_scheduler(app: Celery) -> bool:
    """Such a scheduler fires `beat_schedule` too, so the workers must not."""
    django = sys.modules.get("django.apps")
    is_installed = django and django.apps.ready and django.apps.is_installed("django_celery_beat")
    return bool(is_installed) or app.conf.beat_scheduler != _DEFAULT_SCHEDULER


def refuse_second_beat(app: Celery) -> None:
    """For `celery beat` as it starts. Celery would only log an ordinary exception."""
    if app.conf.beat_schedule and not has_own_scheduler(app):
        sys.exit(
            "The queue's workers fire beat_schedule, so this process would run each entry twice."
            f" Stop it, or {_LEAVE_TO_BEAT}."
        )


def declare(app: Celery, runtime: Runtime[Any]) -> None:
    if has_own_scheduler(app):
        return
    # Every entry is checked before any is declared, so that a second try is refused alike.
    schedules = list(_schedules(app))
    customised = {name: sig for name, sig, *_ in schedules if has_sending_code(app, sig.task)}

    def send_entry(ctx: Context[Any], name: str) -> None:
        app.set_current()
        with at_most_once(f"beat:{ctx.job.id}"):
            customised[name].clone().apply_async()

    if customised:
        sender = runtime.task(
            context=True, name="celery.send_entry", queue=app.conf.task_default_queue, retry_on=()
        )(send_entry)
    for name, _, scheduled, timetable in schedules:
        if name in customised:
            scheduled = sender.call(name).using(queue=scheduled.queue)
        runtime.schedule(name, scheduled, **timetable)


def _schedules(app: Celery) -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    entries = dict(app.conf.beat_schedule)
    if app.conf.result_expires and not app.backend.supports_autoexpire:
        entries.setdefault(_CLEANUP, {"task": _CLEANUP, "schedule": crontab("0", "4")})
    for name, entry in entries.items():
        try:
            signature = _signature(app, entry)
            yield _short(name), signature, plain_call(signature), _timetable(app, entry)
        except (InvalidInput, TypeError) as error:
            raise ConfigurationError(f"{name!r} in beat_schedule: {error}") from None


def _short(name: str) -> str:
    """An entry with no name is called after its whole signature."""
    name = " ".join(str(name).splitlines())
    return name if len(name) <= 128 else f"{name[:118]}~{zlib.crc32(name.encode()):08x}"


def _signature(app: Celery, entry: Mapping[str, Any]) -> Any:
    args, kwargs = entry.get("args") or (), entry.get("kwargs") or {}
    if any(isinstance(value, BeatLazyFunc) for value in (*args, *kwargs.values())):
        raise InvalidInput(
            f"a schedule's arguments are fixed; to use BeatLazyFunc, {_LEAVE_TO_BEAT}"
        )
    options = dict(entry.get("options") or {})
    options["headers"] = {**(options.get("headers") or {}), "celery_beat_task": True}
    return app.signature(entry["task"], args, kwargs, options)


def _timetable(app: Celery, entry: Mapping[str, Any]) -> dict[str, Any]:
    when = maybe_schedule(entry["schedule"], entry.get("relative", False), app)
    if type(when) is schedule and not (when.relative or when.nowfun):
        return {"every": when.run_every}
    if type(when) is crontab and not when.nowfun:
        return {"cron": cron_of(when), "tz": _zone(app)}
    raise InvalidInput(f"{when!r} is not a plain crontab or interval; {_LEAVE_TO_BEAT}")


def _zone(app: Celery) -> str:
    if app.uses_utc_timezone():
        return "UTC"
    if name := getattr(app.timezone, "key", None):
        return str(name)
    raise InvalidInput("a crontab needs a named time zone; set Celery's `timezone`")


def cron_of(when: crontab) -> str:
    """Celery needs both day fields to match, where cron is content with either."""
    days, weekdays = _field(when.day_of_month, range(1, 32)), _field(when.day_of_week, range(7))
    both = "&" if "*" not in (days, weekdays) else ""
    times = _field(when.minute, range(60)), _field(when.hour, range(24))
    return " ".join([*times, days, _field(when.month_of_year, range(1, 13)), both + weekdays])


def _field(chosen: Collection[int], possible: range) -> str:
    return "*" if len(chosen) == len(possible) else ",".join(map(str, sorted(chosen)))

"""Changing many jobs: first a confirmation that lists them, then a change of those alone."""

from typing import Any, cast

from queue_runtime import Filter, InvalidInput, Runtime, State
from queue_runtime.dashboard.inputs import Broadcast, BulkCancelling, Proposal, Selection, pack
from queue_runtime.dashboard.responses import Done
from queue_runtime.values import counted

SHOWN = 10

_FINAL = {State.COMPLETED, State.CANCELLED, State.DISCARDED}
_FAILED = {State.DISCARDED, State.RETRYABLE}
_NOT_FAILED = {State.CANCELLED, State.SCHEDULED}
_APPLIES_TO = {
    "retry": _FAILED | _NOT_FAILED,
    "cancel": set(State) - _FINAL,
    "delete": set(State) - {State.RUNNING},
}


async def confirmation(runtime: Runtime[Any], given: Proposal) -> dict[str, Any]:
    """Posting `form` to the verb's action changes the jobs counted here, if they still match."""
    jobs, filter = runtime.jobs, given.filter
    if not any(value not in ({}, []) or name == "ids" for name, value in filter.items()):
        raise InvalidInput("a bulk change needs a filter, or some ticked jobs")
    matches = await jobs.ids(**filter)
    states = set(_APPLIES_TO[given.verb])
    completed = not_failed = 0
    if given.verb == "retry":
        completed = await jobs.count(ids=matches, states=[State.COMPLETED])
        if completed and (given.again or State.COMPLETED in (given.states or ())):
            states.add(State.COMPLETED)
        if _takes_only_failures(filter):
            states -= _NOT_FAILED
            not_failed = await jobs.count(ids=matches, states=_NOT_FAILED)
    chosen = sorted(states.intersection(given.states or State))
    suitable = await jobs.ids(ids=matches, states=chosen)
    if given.verb == "retry" and (diverged := await jobs.ids(ids=matches, waits=["diverged"])):
        suitable, chosen = sorted({*suitable, *diverged}), [*chosen, State.PENDING]
    obstacles = await jobs.obstacles(given.verb, ids=suitable)
    ids = [id for id in suitable if id not in obstacles]
    terms = {k: v for k, v in given.terms.items() if k != "ids" and v not in ({}, [], [""])}
    return {
        "verb": given.verb,
        "filter": {name: value for name, value in filter.items() if value != {}},
        "count": len(ids),
        "left_out": len(matches) - len(ids),
        "completed": completed,
        "not_failed": not_failed,
        "obstacles": obstacles,
        "running": await jobs.count(ids=ids, states=[State.RUNNING]),
        "reruns": State.COMPLETED in states and given.verb == "retry",
        "jobs": list(await jobs.list(ids=ids[-SHOWN:], sort="-id")),
        "form": terms | {"states": chosen, "only": pack(ids)},
    }


def _takes_only_failures(filter: Filter) -> bool:
    return not filter.keys() & {"ids", "states"}


def _within(filter: Filter, states: set[State]) -> Filter:
    named = filter.get("states")
    return cast(Filter, {**filter, "states": states if named is None else states & set(named)})


async def retry(runtime: Runtime[Any], given: Selection) -> Done:
    jobs, filter = runtime.jobs, given.filter
    taken = _within(filter, _FAILED if _takes_only_failures(filter) else set(State))
    completed = await jobs.count(**_within(taken, {State.COMPLETED}))
    changed = await jobs.retry_many(**filter)
    done = _report("Retried", changed, given, await jobs.obstacles("retry", **taken))
    if not completed:
        return done
    message = f"{done.message} {completed:,} had completed already."
    return Done(message, done.data | {"completed": completed})


async def cancel(runtime: Runtime[Any], given: BulkCancelling) -> Done:
    jobs, running = runtime.jobs, _within(given.filter, {State.RUNNING})
    asked_before = len(await jobs.obstacles("cancel", **running))
    changed = await jobs.cancel_many(undo=given.undo, **given.filter)
    stopping = await jobs.count(**running)
    message = f"Cancelled {counted(max(changed + asked_before - stopping, 0), 'job')}."
    if not given.undo:
        message += " Their undos are skipped."
    data = {"changed": changed}
    if stopping:
        message += f" Asked {counted(stopping, 'running job')} to stop."
        data["stopping"] = stopping
    return Done(message + _meanwhile(given, changed + asked_before), data)


async def delete(runtime: Runtime[Any], given: Selection) -> Done:
    changed = await runtime.jobs.delete_many(**given.filter)
    obstacles = await runtime.jobs.obstacles("delete", **given.filter)
    return _report("Deleted", changed, given, obstacles)


async def signal(runtime: Runtime[Any], given: Broadcast) -> Done:
    sent = await runtime.jobs.signal_many(given.name, given.value, key=given.key, **given.filter)
    return _report("Signalled", sent, given, {})


def _report(verb: str, changed: int, given: Selection, obstacles: dict[int, str]) -> Done:
    message = f"{verb} {counted(changed, 'job')}."
    data: dict[str, Any] = {"changed": changed}
    if obstacles:
        id, reason = min(obstacles.items())
        which = f"{len(obstacles):,}, such as job {id}" if len(obstacles) > 1 else f"job {id}"
        message += f" Left {which}, because {reason}."
        data["obstacles"] = obstacles
    return Done(message + _meanwhile(given, changed + len(obstacles)), data)


def _meanwhile(given: Selection, accounted_for: int) -> str:
    """What became of the rest of the jobs that a confirmation showed."""
    left = len(list(given.filter.get("ids") or ())) - accounted_for if given.only else 0
    return f" Left {left:,} that had changed or gone meanwhile." if left > 0 else ""

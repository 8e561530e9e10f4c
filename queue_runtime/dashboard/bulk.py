"""Changing many jobs: first a confirmation that lists them, then a change of those alone."""

from collections.abc import Awaitable, Callable
from typing import Any

from queue_runtime import Filter, InvalidInput, Runtime, State
from queue_runtime.dashboard.formatting import plural
from queue_runtime.dashboard.inputs import Proposal, Selection, pack
from queue_runtime.dashboard.responses import Done

SHOWN = 10

_FINAL = {State.COMPLETED, State.CANCELLED, State.DISCARDED}
_APPLIES_TO = {
    "retry": {State.DISCARDED, State.CANCELLED, State.RETRYABLE, State.SCHEDULED},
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
    completed = []
    if given.verb == "retry":
        if given.states is None and "ids" not in filter:
            states = {State.DISCARDED, State.RETRYABLE}
        completed = list(await jobs.ids(ids=matches, states=[State.COMPLETED]))
        if completed and (given.again or State.COMPLETED in (given.states or ())):
            states.add(State.COMPLETED)
    chosen = sorted(states.intersection(given.states or State))
    ids = await jobs.ids(ids=matches, states=chosen)
    terms = {k: v for k, v in given.terms.items() if k != "ids" and v not in ({}, [], [""])}
    return {
        "verb": given.verb,
        "filter": _shown(filter),
        "count": len(ids),
        "left_out": len(matches) - len(ids),
        "completed": len(completed),
        "reruns": State.COMPLETED in states and given.verb == "retry",
        "jobs": list(await jobs.list(ids=ids[-SHOWN:], sort="-id")),
        "form": terms | {"states": chosen, "only": pack(ids)},
    }


def _shown(filter: Filter) -> dict[str, Any]:
    return {name: value for name, value in filter.items() if value != {}}


async def change(call: Callable[..., Awaitable[int]], verb: str, given: Selection) -> Done:
    filter = given.filter
    changed = await call(**filter)
    message = f"{verb} {plural(changed, 'job')}."
    if given.only and (left := len(list(filter["ids"] or ())) - changed):
        message += (
            f" Left {left:,} that had changed meanwhile, or that another job needs or blocks."
        )
    return Done(message, {"changed": changed})

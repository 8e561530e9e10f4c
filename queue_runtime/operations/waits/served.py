"""The kinds of job that live workers serve."""

import msgspec

from queue_runtime.storage.operation import Operation, query

IS_LIVE = "stopped IS NULL AND expires_at > {now}"
"""A condition on the workers table."""


class _Serving(msgspec.Struct):
    """The part of a worker's profile that matters here."""

    queues: dict[str, int]
    kinds: list[str]


_serving = msgspec.json.Decoder(_Serving).decode


def kinds_by_queue() -> Operation[dict[str, set[str]]]:
    kinds: dict[str, set[str]] = {}
    for (profile,) in (yield from query(f"SELECT profile FROM {{workers}} WHERE {IS_LIVE}")):
        worker = _serving(profile)
        for queue in worker.queues:
            kinds.setdefault(queue, set()).update(worker.kinds)
    return kinds

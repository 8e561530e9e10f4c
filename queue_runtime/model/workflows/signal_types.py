"""The type that a wait asks its signal to have."""

from functools import lru_cache
from typing import Any

from queue_runtime.arguments.payloads import Codec
from queue_runtime.errors import InvalidInput
from queue_runtime.values import Duration, refuse


def signal_codec(annotation: Any) -> Codec:
    """Raises unless some value could fit, since the job would otherwise wait for ever."""
    if isinstance(annotation, str | int | Duration):
        raise refuse("a wait's type", "a type; pass signal= and timeout= by name", annotation)
    try:
        hash(annotation)
    except TypeError:  # as Annotated[...] can be
        return _codec.__wrapped__(annotation)
    return _codec(annotation)


@lru_cache(256)
def _codec(annotation: Any) -> Codec:
    codec = Codec(annotation, "the value does not fit the wait's type")
    if codec.problem:
        raise InvalidInput(f"no signal could fit this wait's type: {codec.problem}")
    return codec

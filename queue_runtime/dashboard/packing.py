"""Many ids as one short text, so that a confirmation's form can carry the jobs that it means."""

import base64
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

import msgspec

from queue_runtime import InvalidInput

MAX_BYTES = 16 * 1024 * 1024
"""Unpacked, which is room for several million ids."""


def pack(ids: Sequence[int]) -> str:
    gaps = msgspec.json.encode([id - before for before, id in pairwise([0, *ids])])
    if len(gaps) > MAX_BYTES:
        raise InvalidInput(f"{len(ids):,} jobs are too many to confirm at once; narrow the filter")
    return base64.urlsafe_b64encode(zlib.compress(gaps)).decode()


def unpack(text: str) -> list[int]:
    try:
        gaps = zlib.decompressobj().decompress(base64.urlsafe_b64decode(text), MAX_BYTES)
        return list(accumulate(msgspec.json.decode(gaps, type=list[int])))
    except (ValueError, zlib.error, msgspec.MsgspecError):
        raise InvalidInput("only must be the value that a confirmation gave") from None

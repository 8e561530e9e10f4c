"""Tags and metadata, which are JSON with each member alone on its line.

JSON escapes line breaks within strings, so a filter is an exact substring search, the same on
every database.
"""

from collections.abc import Iterable, Mapping

import msgspec

from queue_runtime.arguments.payloads.text import check_size, jsonable, read, write
from queue_runtime.values import check_key, refuse

_sorting_encoder = msgspec.json.Encoder(enc_hook=jsonable, order="sorted")


def tag_line(tag: object) -> str:
    return f"\n{write(check_key(tag, 'a tag'), 'a tag')}\n"


def metadata_line(key: object, value: object) -> str:
    if not isinstance(key, str):
        raise refuse("a key of metadata", "a string", key)
    return f"\n{write({key: value}, 'metadata', _sorting_encoder)[1:-1]}\n"


def encode_tags(tags: object) -> str | None:
    if isinstance(tags, str) or not isinstance(tags, Iterable):
        raise refuse("tags", "a list of strings", tags)
    lines = dict.fromkeys(map(tag_line, tags))
    return f"[{','.join(lines)}]" if lines else None


def encode_metadata(metadata: object) -> str | None:
    if not isinstance(metadata, Mapping):
        raise refuse("metadata", "a mapping", metadata)
    lines = [metadata_line(key, value) for key, value in metadata.items()]
    return f"{{{','.join(lines)}}}" if lines else None


def merge_metadata(stored: str | None, changes: str | None) -> str | None:
    """A shallow merge, in which null is a value like any other."""
    return encode_metadata(read(stored, dict, {}) | read(changes, dict, {}))


def check_merged_size(stored: str | None, changes: str | None, limit: int) -> None:
    """A merge is no longer than its two parts, so most need no trying."""
    if 4 * (len(stored or "") + len(changes or "")) > limit:
        check_size(merge_metadata(stored, changes) or "", limit, "metadata")

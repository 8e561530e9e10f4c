"""JSON for arguments, results and metadata: a value arrives as it was sent, or is refused."""

from queue_runtime.arguments.payloads.codec import ArgumentsCodec, Codec, encode
from queue_runtime.arguments.payloads.labels import (
    check_merged_size,
    encode_metadata,
    encode_tags,
    merge_metadata,
    metadata_line,
    tag_line,
)
from queue_runtime.arguments.payloads.text import DEFAULT_MAX_BYTES, check_size, read

__all__ = [
    "DEFAULT_MAX_BYTES",
    "ArgumentsCodec",
    "Codec",
    "check_merged_size",
    "check_size",
    "encode",
    "encode_metadata",
    "encode_tags",
    "merge_metadata",
    "metadata_line",
    "read",
    "tag_line",
]

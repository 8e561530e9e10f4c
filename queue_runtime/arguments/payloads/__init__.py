"""JSON for arguments, results and metadata: a value arrives as it was sent, or is refused."""

from queue_runtime.arguments.payloads.codec import (
    ArgumentsCodec,
    Codec,
    codec_for_type,
    decode,
    encode,
    with_former_types,
)
from queue_runtime.arguments.payloads.labels import (
    check_merged_size,
    encode_metadata,
    encode_tags,
    merge_metadata,
    metadata_line,
    tag_line,
)
from queue_runtime.arguments.payloads.text import (
    DEFAULT_MAX_BYTES,
    check_size,
    exact_number,
    json_text,
    read,
)
from queue_runtime.arguments.payloads.type_notes import detach, plain_json

__all__ = [
    "DEFAULT_MAX_BYTES",
    "ArgumentsCodec",
    "Codec",
    "check_merged_size",
    "check_size",
    "codec_for_type",
    "decode",
    "detach",
    "encode",
    "encode_metadata",
    "encode_tags",
    "exact_number",
    "json_text",
    "merge_metadata",
    "metadata_line",
    "plain_json",
    "read",
    "tag_line",
    "with_former_types",
]

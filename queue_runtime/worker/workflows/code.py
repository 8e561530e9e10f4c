"""A digest of the application's code, by which a replay tells a deploy from a change of mind.

To take the same code for another only loses a check. To take other code for the same would stop a
flow needlessly. So the digest covers every loaded module that may be the application's.
"""

import contextlib
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from queue_runtime.model.definition import Definition

_OURS = ("queue_runtime", "queue_runtime_drivers", "queue_runtime_migrations")
_digests: WeakKeyDictionary[Definition, str] = WeakKeyDictionary()


def digest_of(task: Definition) -> str:
    """A worker asks as it starts, before a deploy can change the files under it."""
    if (digest := _digests.get(task)) is None:
        digest = _digests[task] = _digest(inspect.unwrap(task.fn))
    return digest


def _digest(handler: Callable[..., Any]) -> str:
    package = (getattr(handler, "__module__", None) or "").partition(".")[0]
    parts = [_application(package)]
    if code := getattr(handler, "__code__", None):
        place = f"{code.co_qualname}:{code.co_firstlineno}"
        parts += [_file(code.co_filename), place.encode(), code.co_code]
    return hashlib.blake2b(b"".join(parts), digest_size=8).hexdigest()


@cache
def _application(package: str) -> bytes:
    """A package that has a task counts even if it is installed among the libraries."""
    files = set()
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        # Unlike `getattr`, this does not make a lazy module import itself.
        path = inspect.getattr_static(module, "__file__", None) if top not in _OURS else None
        if isinstance(path, str) and (top == package or not _is_library(path)):
            files.add(path)
    return b"".join(sorted(map(_file, files)))


def _is_library(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return is_installed or path.startswith(_standard_library())


@cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")


def _file(path: str) -> bytes:
    with contextlib.suppress(OSError):
        return hashlib.blake2b(Path(path).read_bytes(), digest_size=16).digest()
    return b""

"""Telling a user how to install an optional library."""

from importlib.metadata import requires


def how_to_install(extra: str) -> str:
    """The command names the extra's own libraries, so it works however we were installed."""
    declared = (line.partition(";") for line in requires("queue-runtime") or ())
    libraries = [library.strip() for library, _, marker in declared if f'"{extra}"' in marker]
    return "pip install " + " ".join(f'"{library}"' for library in libraries)

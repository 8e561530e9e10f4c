"""One module for each feature that the release does not have. They are found by themselves.

A module has an async generator `use(runtime)`, and may have `tasks`. A released worker and a new
one are running. Both serve `echo(value)`, and only the new one has the module's tasks.

1. `use` uses the feature, and yields a list of the handles whose jobs must come to be held.
2. The release pauses and resumes those jobs, and the test checks that they are still held.
3. The released worker stops, and `use` goes on to check that the feature works to its end.
"""

import importlib
import pkgutil


def modules():
    names = [found.name for found in pkgutil.iter_modules(__path__)]
    return [importlib.import_module(f"{__name__}.{name}") for name in names]

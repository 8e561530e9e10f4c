"""The `QUEUE_RUNTIME` setting."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS
from django.utils.module_loading import import_string

from queue_runtime.api.runtime import Runtime
from queue_runtime.errors import ConfigurationError
from queue_runtime.model.options import check_known
from queue_runtime.model.values import refuse

_OF_RUNTIME = [name.upper() for name in inspect.signature(Runtime).parameters if name != "url"]


@dataclass(frozen=True)
class Options:
    alias: str = DEFAULT_DB_ALIAS
    middleware: Iterable[Any] = ()
    for_runtime: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_settings(cls) -> "Options":
        """A name may be in capitals, as in Django's settings, or as `Runtime` spells it."""
        written = getattr(settings, "QUEUE_RUNTIME", {})
        if not isinstance(written, Mapping):
            raise refuse("the setting", "a dict", type(written))
        given = {str(name).upper(): value for name, value in written.items()}
        if "URL" in given:
            raise ConfigurationError("it takes no URL; give an alias from DATABASES as 'DATABASE'")
        check_known(given, ["DATABASE", *_OF_RUNTIME])
        alias = given.pop("DATABASE", DEFAULT_DB_ALIAS)
        if alias not in list(settings.DATABASES):
            # The value is not shown, since it may be a URL with its password.
            aliases = ", ".join(map(repr, settings.DATABASES)) or "none"
            raise ConfigurationError(
                f"'DATABASE' must be an alias in DATABASES, which has {aliases}"
            )
        middleware = given.pop("MIDDLEWARE", ())
        if not isinstance(middleware, list | tuple):
            raise refuse("'MIDDLEWARE'", "a list", middleware)
        return cls(alias, middleware, {name.lower(): value for name, value in given.items()})

    def load_middleware(self) -> list[Any]:
        """An entry is a middleware, its class, or the dotted path of either."""
        try:
            found = [import_string(m) if isinstance(m, str) else m for m in self.middleware]
        except ImportError as error:
            raise ConfigurationError(
                f"an entry of 'MIDDLEWARE' cannot be imported: {error}"
            ) from error
        return [one() if isinstance(one, type) else one for one in found]

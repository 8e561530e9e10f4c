"""The library's logger."""

import contextlib
import logging
from typing import Any


class _Harmless(logging.LoggerAdapter[logging.Logger]):
    """The application's filters and handlers run inside a log call, and must not end a job."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        with contextlib.suppress(Exception, SystemExit):
            self.logger.log(level, msg, *args, stacklevel=2, **kwargs)


logger = _Harmless(logging.getLogger("queue_runtime"))

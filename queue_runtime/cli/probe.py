"""Liveness and readiness over HTTP. A thread answers, so a blocked event loop is reported."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from queue_runtime import Health
from queue_runtime.cli.commands import listen
from queue_runtime.cli.terminal import json_of

logger = logging.getLogger("queue_runtime.cli")


class Heartbeats:
    """The latest word from the event loop of each worker process."""

    def __init__(self, processes: int, patience: float) -> None:
        self._patience = patience
        self._latest: dict[int, tuple[float, Health | None]] = dict.fromkeys(
            range(processes), (time.monotonic(), None)
        )

    def expect(self, process: int) -> None:
        """It is starting, perhaps in the place of one that a reload has ended."""
        self._latest.setdefault(process, (time.monotonic(), None))

    def record(self, process: int, health: Health | None) -> None:
        """None means that the process is gone. If it never returns, it stops being live."""
        at = time.monotonic() if health else self._latest[process][0]
        self._latest[process] = (at, health)

    def forget(self, process: int) -> None:
        """It has finished for good, and the others go on."""
        del self._latest[process]

    def report(self) -> dict[str, Any]:
        """A database outage is not a reason to restart, so it leaves a worker live."""
        expected = list(self._latest.values())
        live = all(time.monotonic() - at < self._patience for at, _ in expected)
        healths = [health for _, health in expected]
        are_ok = all(health and health.ok and not health.stopping for health in healths)
        ready = live and bool(healths) and are_ok
        return {"live": live, "ready": ready, "workers": healths}

    @contextlib.contextmanager
    def served(self, host: str, port: int) -> Iterator[None]:
        from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

        report = self.report

        class Handler(BaseHTTPRequestHandler):
            timeout = 5

            def do_GET(self) -> None:
                question = _QUESTIONS.get(self.path.partition("?")[0])
                if question is None:
                    self.send_error(404, "Ask for /livez or /readyz")
                    return
                answer = report()
                self.send_response(200 if answer[question] else 503)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(f"{json_of(answer)}\n".encode())

            def log_message(self, format: str, *args: Any) -> None:
                pass

        # Its own binding would look up the host's name, which can take seconds.
        with ThreadingHTTPServer((host, port), Handler, bind_and_activate=False) as server:
            server.socket.close()
            server.socket = listen(host, port)
            threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
            logger.info("/livez and /readyz are on port %d", server.socket.getsockname()[1])
            try:
                yield
            finally:
                server.shutdown()


_QUESTIONS = {"/livez": "live", "/healthz": "live", "/readyz": "ready"}

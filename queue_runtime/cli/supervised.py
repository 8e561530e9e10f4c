"""The program that a supervisor starts: one worker process, with a socket to it."""

import contextlib
import json
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable

import click

from queue_runtime import QueueError
from queue_runtime.cli import log_lines
from queue_runtime.cli.serving import Orders, serve
from queue_runtime.cli.stopping import PATIENCE, Stopping, Urgency
from queue_runtime.cli.terminal import json_of


def main(link: socket.socket) -> int:
    def send(message: object) -> None:
        with contextlib.suppress(OSError):  # the supervisor has died
            link.sendall(f"{json_of(message)}\n".encode())

    link.set_inheritable(False)
    lines = link.makefile("rb")
    orders = Orders(**json.loads(lines.readline()))
    with log_lines.configured(orders.log_format, orders.log_level), Stopping() as stopping:
        listening = (lines, stopping, orders.options["grace"])
        threading.Thread(target=_listen, args=listening, daemon=True).start()
        try:
            serve(orders, stopping, send)
        except (QueueError, click.ClickException) as error:
            send(str(error))
            return 1
    return 0


def _listen(lines: Iterable[bytes], stopping: Stopping, grace: float) -> None:
    with contextlib.suppress(OSError):
        for line in lines:
            stopping.request(Urgency(int(line)))
    # The supervisor has died, and an orphan must not work on unseen.
    stopping.request(Urgency.DRAIN)
    time.sleep(grace + PATIENCE)
    stopping.request(Urgency.NOW)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(main(socket.socket(fileno=int(sys.argv[1]))))

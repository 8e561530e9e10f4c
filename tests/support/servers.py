"""A web server and a worker in other processes, for one `with` block."""

import contextlib
import socket
import subprocess
import sys

import httpx


@contextlib.contextmanager
def running(*args, **options):
    """Python with these arguments. At the end it is asked to stop, as a deploy would."""
    with subprocess.Popen([sys.executable, *args], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(command, **options):
    """A client of `python -m COMMAND`, which must listen on the socket `{fd}`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, address = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        with running("-m", *command.format(fd=fd).split(), pass_fds=[fd], **options):
            listener.close()
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client

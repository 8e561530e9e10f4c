"""A web server and a worker in other processes, for one `with` block."""

import contextlib
import socket
import subprocess

import httpx

from tests.support.fork_server import PYTHON

# A server closes an idle connection after a few seconds, even as the next request is on its way.
CLIENT_OPTIONS = {
    "limits": httpx.Limits(max_keepalive_connections=0),
    "timeout": 60,
    "trust_env": False,
}


@contextlib.contextmanager
def running(*args, python=PYTHON, **options):
    """Python with these arguments. At the end it is asked to stop, as a deploy would."""
    with subprocess.Popen([python, *args], **options) as process:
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
            with httpx.Client(base_url=address, **CLIENT_OPTIONS) as client:
                yield client

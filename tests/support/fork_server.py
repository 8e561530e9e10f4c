"""Python processes that begin with their imports done, since those are most of a short one.

Give `subprocess` or `asyncio` a `ForkingPython` in place of `sys.executable`. The process is forked
from a server that has only imported, and is then a child like any other: it has the arguments,
environment and descriptors that it was given, and can be signalled and waited for. A test of what
is imported, or in which order, needs `sys.executable`.
"""

import atexit
import ctypes
import inspect
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

_PROGRAM = Path(__file__).with_name("forked.py")
_PR_SET_CHILD_SUBREAPER = 36
_start_really = subprocess.Popen._execute_child
_one_at_a_time = threading.Lock()


class ForkingPython(str):
    def __new__(cls, *modules):
        self = super().__new__(cls, sys.executable)
        self.modules = modules
        self._link = None
        self._environment = dict(os.environ)
        return self

    def prepare(self):
        """Start the server now, so that no event loop is held up by that later."""
        if self._link or sys.platform != "linux":
            return
        link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        source = f"exec(compile({_PROGRAM.read_text()!r}, {str(_PROGRAM)!r}, 'exec'), {{}})"
        with theirs:
            server = subprocess.Popen(
                [sys.executable, "-P", "-c", source, str(theirs.fileno()), *self.modules],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=self._environment,
                pass_fds=[theirs.fileno()],
            )
        atexit.register(lambda: (link.close(), server.wait()))
        assert link.recv(16) == b"ready", "the fork server did not start"
        self._link = link

    def can_stand_in(self, args, env):
        """Whether the interpreter would have been set up as the server's was."""
        has_flags = args[0].startswith("-") and args[0] not in ("-c", "-m")
        is_alike = _read_at_startup(env) == _read_at_startup(self._environment)
        return sys.platform == "linux" and is_alike and not has_flags

    def fork(self, descriptors, **request):
        """The server forks twice, and this process adopts the orphan."""
        prctl = ctypes.CDLL(None).prctl
        message = json.dumps({"descriptors": list(descriptors), **request}, default=os.fspath)
        with _one_at_a_time:
            self.prepare()
            prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            try:
                socket.send_fds(self._link, [message.encode()], list(descriptors.values()))
                replies = {self._link.recv(16), self._link.recv(16)}
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
        (pid,) = replies - {b"orphaned"}
        return int(pid)


def _read_at_startup(env):
    names = {name for name in env if name.startswith(("PYTHON", "LC_", "LANG", "LD_"))}
    return {name: env[name] for name in names - {"PYTHONPATH"}}


def _start(popen, *arguments):
    """`subprocess` has no public way to adopt a process, so this replaces its last step."""
    given = inspect.signature(_start_really).bind(popen, *arguments).arguments
    if not isinstance(given["args"], list | tuple):
        return _start_really(popen, *arguments)
    python, *args = given["args"]
    args, env = list(map(os.fspath, args)), dict(given["env"] or os.environ)
    is_plain = not (given["preexec_fn"] or given["start_new_session"])
    if not (isinstance(python, ForkingPython) and is_plain and python.can_stand_in(args, env)):
        return _start_really(popen, *arguments)
    pipes = [given[f"{pipe}{end}"] for pipe in ("p2c", "c2p", "err") for end in ("read", "write")]
    streams = enumerate([given["p2cread"], given["c2pwrite"], given["errwrite"]])
    descriptors = {number: number if ours == -1 else ours for number, ours in streams}
    descriptors |= {number: number for number in given["pass_fds"]}
    cwd = os.path.abspath(given["cwd"] or ".")
    popen.pid = python.fork(descriptors, args=args, env=env, cwd=cwd, group=given["process_group"])
    popen._child_created = True
    return popen._close_pipe_fds(*pipes)


subprocess.Popen._execute_child = _start

PYTHON = ForkingPython(
    "anyio._backends._asyncio",
    "queue_runtime.cli",
    "queue_runtime.testing",
    "queue_runtime_drivers.postgres",
    "queue_runtime_drivers.sqlite",
)
WEB = ForkingPython(
    *PYTHON.modules, "fastapi", "flask", "psycopg", "sqlalchemy.ext.asyncio", "uvicorn"
)

"""A throwaway Postgres cluster on loopback, made from the installed binaries."""

import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

HOW_TO_GET_POSTGRES = (
    "install it (Debian and Ubuntu: apt-get install postgresql; macOS: brew install postgresql),"
    " or set QUEUE_RUNTIME_TEST_POSTGRES_URL"
)


def find_binaries():
    """The folder that holds `initdb`, or None. QUEUE_RUNTIME_TEST_POSTGRES_BIN picks one."""
    if chosen := os.environ.get("QUEUE_RUNTIME_TEST_POSTGRES_BIN"):
        return Path(chosen)
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(debian, key=lambda path: float(path.parts[-3]), default=None)
    return newest and newest.parent


def free_port():
    """It is below those that outgoing connections take, so it stays free while a server is down."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := 10_000 + secrets.randbelow(22_000)))
            return port


def unprivileged():
    """Arguments for `subprocess` that drop root, which Postgres and PgBouncer refuse to run as."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def as_server(command, host=None):
    """Arguments for `subprocess` that run a server's program unprivileged, perhaps on a `Host`."""
    owner = unprivileged()
    if host is None:
        return {"args": command, **owner}
    dropping = [f"--setuid={owner['user']}", f"--setgid={owner['group']}"]
    return {"args": [*host.prefix, *dropping, *command]}


def server_folder():
    """A new temporary folder that the unprivileged user owns."""
    folder = Path(tempfile.mkdtemp(prefix="queue-runtime-"))
    if owner := unprivileged():
        os.chown(folder, owner["user"], owner["group"])
    return folder


class Cluster:
    """`with Cluster() as cluster:` serves `cluster.url`. Keywords are server settings."""

    def __init__(self, host=None, **settings):
        self.host = host
        self.address = host.address if host else "127.0.0.1"
        self.binaries = find_binaries()
        if self.binaries is None:
            raise RuntimeError(f"Postgres was not found: {HOW_TO_GET_POSTGRES}")
        self.port = free_port()
        self.url = f"postgresql://postgres@{self.address}:{self.port}/postgres"
        self.folder = server_folder()
        self.data = self.folder / "data"
        self.settings = {
            "listen_addresses": self.address,
            "port": self.port,
            "unix_socket_directories": self.folder,
            **settings,
        }

    def __enter__(self):
        self.create()
        self.start()
        return self

    def __exit__(self, *exc_info):
        if (self.data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def create(self):
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        self.run("initdb", "-D", self.data, *options)
        if self.host:
            with (self.data / "pg_hba.conf").open("a") as rules:
                rules.write("host all,replication all samenet trust\n")

    def start(self):
        options = " ".join(f"-c {name}={value}" for name, value in self.settings.items())
        self.run("pg_ctl", "-D", self.data, "-l", self.folder / "log", "-o", options, "-w", "start")

    def stop(self, mode="fast"):
        """Stop the server. The mode "immediate" is a crash: the next start replays the WAL."""
        self.run("pg_ctl", "-D", self.data, "-m", mode, "-w", "stop")

    def run(self, program, *args):
        done = subprocess.run(
            cwd=self.folder,
            capture_output=True,
            text=True,
            **as_server([self.binaries / program, *args], self.host),
        )
        if done.returncode:
            log = self.folder / "log"
            last = log.read_text(errors="replace")[-1000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed: {done.stderr or done.stdout}{last}")
        return done.stdout

"""A throwaway PgBouncer, on loopback."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.support.cluster import as_server, free_port, server_folder
from tests.support.waiting import PATIENCE
from tests.surroundings.installs import Missing

# Round robin gives a client another server connection for nearly every transaction, so whatever
# relies on session state fails at once, not now and then.
_SETTINGS = """
[databases]
* = host={server} port={server_port}

[pgbouncer]
listen_addr = {address}
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
admin_users = postgres
pool_mode = transaction
server_round_robin = 1
min_pool_size = 4
default_pool_size = 100
max_client_conn = 900
logfile = log
"""


def find_pgbouncer():
    if found := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"):
        return found
    raise Missing("PgBouncer was not found (Debian and Ubuntu: apt-get install pgbouncer)")


@contextmanager
def pgbouncer(cluster, host=None, port=None, **settings):
    """Gives the URL that leads through the pooler to `cluster`. Keywords are its settings."""
    program, folder, port = find_pgbouncer(), server_folder(), port or free_port()
    address = host.address if host else "127.0.0.1"
    (folder / "users.txt").write_text('"postgres" ""\n')
    usual = _SETTINGS.format(
        server=cluster.address, server_port=cluster.port, address=address, port=port
    )
    chosen = "".join(f"{name} = {value}\n" for name, value in settings.items())
    (folder / "pgbouncer.ini").write_text(usual + chosen)
    process = subprocess.Popen(cwd=folder, **as_server([program, "--quiet", "pgbouncer.ini"], host))
    try:
        deadline = time.monotonic() + PATIENCE
        while not _listens(address, port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise Missing("PgBouncer did not start")
            time.sleep(0.05)
        yield f"postgresql://postgres@{address}:{port}/postgres"
    finally:
        if process.poll() is not None:
            last = (folder / "log").read_text().splitlines()[-10:]
            print(f"PgBouncer exited with {process.returncode}:", *last, sep="\n")
        process.kill()
        process.wait()
        shutil.rmtree(folder)


def _listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0

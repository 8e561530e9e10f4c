"""Hosts of our own: network namespaces that are joined by a bridge.

The bridge is in this process's namespace, so that must be one that was made for the run. A host
lasts as long as a process that holds it, which ends with us: nothing is left to clean up.
"""

import os
import subprocess
import sys
from contextlib import contextmanager

_INSIDE = "QUEUE_RUNTIME_TEST_OWN_NETWORK"
_SUBNET = "192.0.2"
_NOBODY = "02:00:00:00:00:00"
_TRIAL = (
    "ip link add name br0 type bridge && ip link add name one type veth peer name two"
    " && tc qdisc add dev one root tbf rate 1mbit burst 10k latency 50ms && nsenter --version"
)


class NoNamespaces(Exception):
    pass


def check_rights():
    try:
        subprocess.run(["unshare", "--net", "sh", "-c", _TRIAL], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", b"").decode().strip() or error
        raise NoNamespaces(
            f"network namespaces cannot be made here ({cause}); it takes root on Linux, with"
            " iproute2 and util-linux"
        ) from None


def enter_own_namespace():
    """Replace this process with the same command, cut off from the machine's network."""
    if _INSIDE not in os.environ:
        check_rights()
        os.execvpe("unshare", ["unshare", "--net", *sys.orig_argv], {**os.environ, _INSIDE: "1"})


def _run(*command):
    subprocess.run(list(map(str, command)), check=True)


class Host:
    def __init__(self, number):
        self.address = f"{_SUBNET}.{number}"
        self._port = f"host{number}"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        self.prefix = ["nsenter", f"--target={self._holder.pid}", "--net"]
        """Put before a command, this runs it on the host, with the same process id."""
        peer = ["peer", "name", "eth0", "netns", self._holder.pid]
        _run("ip", "link", "add", "name", self._port, "type", "veth", *peer)
        _run("ip", "link", "set", self._port, "master", "br0", "up")
        _run(*self.prefix, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _run(*self.prefix, "ip", "link", "set", device, "up")

    def close(self):
        self._holder.communicate()

    @contextmanager
    def unheard_by(self, *others):
        """What it sends to them vanishes, with no error. What they send to it still arrives."""
        entries = [[other.address, "dev", "eth0"] for other in others]
        for entry in entries:
            _run(*self.prefix, "ip", "neigh", "replace", *entry, "lladdr", _NOBODY)
        try:
            yield
        finally:
            for entry in entries:
                _run(*self.prefix, "ip", "neigh", "delete", *entry)

    @contextmanager
    def unplugged(self):
        _run("ip", "link", "set", self._port, "nomaster")
        try:
            yield
        finally:
            _run("ip", "link", "set", self._port, "master", "br0")

    @contextmanager
    def delayed(self, seconds):
        """Its link is so slow that packets queue for up to this long each way, or are dropped."""
        ends = [["tc", "qdisc", "{}", "dev", self._port, "root"]]
        ends.append([*self.prefix, "tc", "qdisc", "{}", "dev", "eth0", "root"])
        slow = ["tbf", "rate", "128kbit", "burst", "2k", "latency", f"{seconds * 1000:.0f}ms"]
        for end in ends:
            _run(*(word.format("add") for word in end), *slow)
        try:
            yield
        finally:
            for end in ends:
                _run(*(word.format("delete") for word in end))


class Network:
    def __init__(self):
        if _INSIDE not in os.environ:
            raise NoNamespaces("call enter_own_namespace first")
        self.hosts = []
        _run("ip", "link", "set", "lo", "up")
        _run("ip", "link", "add", "name", "br0", "type", "bridge")
        _run("ip", "address", "add", f"{_SUBNET}.1/24", "dev", "br0")
        _run("ip", "link", "set", "br0", "up")

    def add_host(self):
        self.hosts.append(host := Host(len(self.hosts) + 2))
        return host

    def close(self):
        for host in self.hosts:
            host.close()
        _run("ip", "link", "delete", "br0")

"""The program of a fork server: it imports, and makes each fork into the Python that was asked for.

It is given as source, so that a fork has nothing of the tests among its modules.
"""

import fcntl
import gc
import importlib
import io
import json
import os
import runpy
import socket
import sys
import time


def serve(link):
    """Returns only in a fork, with its arguments."""
    link.send(b"ready")
    while True:
        message, descriptors, *_ = socket.recv_fds(link, 2**20, 64)
        if not message:
            os._exit(0)
        if not (between := os.fork()):
            if os.fork():
                os._exit(0)
            return become(json.loads(message), descriptors, link)
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(between, 0)
        link.send(b"orphaned")


def become(request, descriptors, link):
    with link:
        if request["group"] >= 0:
            os.setpgid(0, request["group"])
        link.send(b"%d" % os.getpid())
    renumber(descriptors, request["descriptors"])
    os.chdir(request["cwd"])
    sys.path[:] = [*python_path(request["env"]), *sys.path[len(python_path(os.environ)) :]]
    sys.path_importer_cache.pop("", None)
    os.environ.clear()
    os.environ.update(request["env"])
    time.tzset()
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        stream = reopened(number, getattr(sys, name))
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return request["args"]


def renumber(descriptors, numbers):
    above = max(*descriptors, *numbers) + 1
    aside = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(aside, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def python_path(env):
    folders = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    return list(dict.fromkeys(map(os.path.abspath, folders)))


def reopened(number, old):
    """A stream decides how to buffer when it is opened, by what kind of file it has."""
    is_raw = number > 0 and old.write_through
    file = open(number, "wb" if number else "rb", 0 if is_raw else -1, closefd=False)  # noqa: SIM115
    by_line = not old.write_through and (number == 2 or file.isatty())
    return io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, old.write_through)


def run(first, *rest):
    main = vars(sys.modules["__main__"])
    sys.orig_argv = [sys.executable, first, *rest]
    if first == "-m":
        sys.argv[:], sys.path[:0] = [first, *rest[1:]], [os.getcwd()]
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv[:], sys.path[:0] = [first, *rest[1:]], [""]
        exec(compile(rest[0], "<string>", "exec"), main)
    else:
        main["__file__"] = path = os.path.abspath(first)
        sys.argv[:], sys.path[:0] = [first, *rest], [os.path.dirname(os.path.realpath(path))]
        with open(path, "rb") as script:
            code = compile(script.read(), path, "exec")
        exec(code, main)


gc.disable()
for module in sys.argv[2:]:
    importlib.import_module(module)
gc.freeze()  # or a collection in a fork would copy every page
gc.enable()
run(*serve(socket.socket(fileno=int(sys.argv[1]))))

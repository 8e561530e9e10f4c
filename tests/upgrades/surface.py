"""python -m tests.upgrades.surface: record the public names, signatures, flags and routes.

Run it only to make a release: until the next one, surface.txt is what users may rely on.
Signatures are read from the source, so they are spelled alike on every version of Python.
"""

import ast
import functools
import importlib
import inspect
import sys
import typing
from pathlib import Path

import click

from queue_runtime import Runtime, cli
from queue_runtime.dashboard import create_app
from queue_runtime.model.definition import TaskOptions
from queue_runtime.model.options import CallOptions
from queue_runtime.worker.settings import WorkerOptions

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = ("", ".testing", ".dashboard", ".logs", ".otel", ".prometheus")


def surface():
    """One line for each thing that users may rely on."""
    for module in (importlib.import_module(f"queue_runtime{name}") for name in MODULES):
        for name in sorted(module.__all__):
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    runtime = Runtime("sqlite:///jobs.db")
    for name, namespace in sorted(vars(runtime).items()):
        if not name.startswith("_"):
            members = _members(f"runtime.{name}", type(namespace))
            yield from (line for line in members if ".__init__(" not in line)
    for options in (TaskOptions, CallOptions, WorkerOptions):
        yield from _members(options.__name__, options)
    yield from _commands("queue-runtime", cli.main)
    yield from sorted(_routes(create_app(runtime, allow_anyone=True)))


def text():
    return "".join(f"{line}\n" for line in surface())


@functools.cache
def _definitions(module):
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in body if hasattr(node, "name")}


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("queue_runtime.")


def _described(name, value):
    if not _is_ours(value):
        yield f"{name} = {typing.get_args(value) or value!r}"
    elif inspect.isclass(value):
        node = _definitions(value.__module__)[value.__name__]
        yield f"{name}: class({', '.join(map(ast.unparse, node.bases))})"
        if value.__name__ != "DriverConformance":  # its methods are tests, which may come and go
            yield from _members(name, value)
    else:
        yield _signature(name, _definitions(value.__module__)[value.__name__])


def _members(owner, cls):
    """Fields keep their order, since they may be given by position."""
    fields, methods = {}, {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        for node in _definitions(base.__module__)[base.__name__].body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                methods[node.name] = _signature(f"{owner}.{node.name}", node)
                fields |= {
                    name: f"{owner}.{name}" for name in _assigned(node) if name not in fields
                }
            elif isinstance(node, ast.AnnAssign | ast.Assign):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                fields[target.id] = f"{owner}.{_without_field_options(node)}"
    yield from (line for name, line in fields.items() if name == "_" or name[0] != "_")
    for name, line in sorted(methods.items()):
        if name[0] != "_" or (name.endswith("__") and name not in ("__post_init__", "__repr__")):
            yield line


def _assigned(method):
    for node in ast.walk(method) if method.name == "__init__" else ():
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def _without_field_options(node):
    return ast.unparse(node).removesuffix(" = field(repr=False)")


def _signature(name, node):
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    kinds = [f"@{ast.unparse(mark).rpartition('.')[2]}" for mark in node.decorator_list]
    kinds += ["async"] * isinstance(node, ast.AsyncFunctionDef)
    return " ".join([f"{name}({ast.unparse(node.args)}){returns}", *kinds])


def _commands(path, command):
    yield f"$ {path}"
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            yield f"$ {path} <{parameter.name}>{'...' * (parameter.nargs != 1)}"
        else:
            value = "" if parameter.is_flag else f" <{parameter.type.name}>"
            yield f"$ {path} {'|'.join(parameter.opts + parameter.secondary_opts)}{value}"
    for name, below in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(f"{path} {name}", below)


def _routes(app):
    while not hasattr(app, "routes"):
        app = app.app
    for route in app.routes:
        for method in (getattr(route, "methods", None) or {"GET"}) - {"HEAD"}:
            yield f"dashboard {route.path} {method}"


if __name__ == "__main__":
    SNAPSHOT.write_text(text(), "utf-8")

"""Each name, option and flag in the manual exists. Only those are promised to users."""

import inspect
import re
import typing
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import click
import pytest

import queue_runtime
from queue_runtime import Context, Handle, Runtime, Task, Worker, cli
from queue_runtime.testing import Harness

ROOT = Path(__file__).parents[2]
# These pages are about the source and its tests.
_NOT_THE_MANUAL = {"architecture.md", "guarantees.md", "performance.md"}
PAGES = [ROOT / "README.md", *(p for p in ROOT.glob("docs/*.md") if p.name not in _NOT_THE_MANUAL)]
MODULES = ("", ".testing", ".dashboard", ".logs", ".otel", ".prometheus", ".alembic")

_RUNTIME = Runtime("sqlite:///jobs.db")
VARIABLES = {
    **{name: getattr(queue_runtime, name) for name in queue_runtime.__all__},
    **{name: getattr(_RUNTIME, name) for name in ("jobs", "queues", "schedules", "limits")},
    "runtime": _RUNTIME,
    "ctx": Context,
    "handle": Handle,
    "task": Task,
    "worker": Worker,
    "t": Harness,
}
"""What the manual means by the first word of a dotted name."""


def code_in(text):
    return re.findall(r"`([^`]+)`", re.sub(r"(?ms)^ *```.*?^ *```", "", text))


def has(owner, name):
    """A class also has what its methods assign."""
    if hasattr(owner, name):
        return True
    ours = [cls for cls in getattr(owner, "__mro__", ()) if "queue_runtime" in cls.__module__]
    return any(
        name in inspect.get_annotations(cls) or f"self.{name} " in source_of(cls) for cls in ours
    )


@cache
def source_of(cls):
    return inspect.getsource(cls).replace(":", " ")


def options_of(function):
    """The names that it can be given, with those of an `Unpack`ed dictionary."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return set()
    names = {parameter.name for parameter in parameters}
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            for dictionary in typing.get_args(parameter.annotation):
                names |= dictionary.__annotations__.keys()
    return names


@cache
def all_options():
    modules = [resolve_name(f"queue_runtime{name}") for name in MODULES]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    public += [type(value) for name, value in vars(_RUNTIME).items() if name[0] != "_"]
    members = [
        getattr(cls, name, None)
        for cls in filter(inspect.isclass, public)
        for name in dir(cls)
        if name[0] != "_"
    ]
    return set().union(*map(options_of, filter(callable, public + members)))


def missing_names(text):
    """`runtime.jobs.retry(id, restart=True)` needs each of its attributes, and that option."""
    for code in code_in(text):
        found = re.fullmatch(r"(?:await |raise )?(\w+)((?:\.\w+)*)(?:\(([^()]*)\))?", code)
        if not found or found[1] not in VARIABLES or code.endswith((".py", ".db")):
            continue
        owner = VARIABLES[found[1]]
        for name in found[2].split(".")[1:]:
            if not has(owner, name):
                yield code
            owner = getattr(owner, name, None)
            if owner is None or inspect.isdatadescriptor(owner):
                break  # only a value would say what it has
        else:
            given = set(re.findall(r"(\w+)=", found[3] or ""))
            if given - options_of(owner) and not takes_any_option(owner):
                yield code


def takes_any_option(function):
    """As a task's own arguments are."""
    parameters = inspect.signature(function).parameters.values()
    return any(p.kind is p.VAR_KEYWORD and not typing.get_args(p.annotation) for p in parameters)


def missing_options(text):
    """Those that stand alone, as `tx=` does, or in the first column of a table of options."""
    named = [found[1] for code in code_in(text) if (found := re.fullmatch(r"([a-z_]+)=", code))]
    for table in re.findall(r"(?m)^\| (?:Option|Filter|Argument) \|.*\n((?:\|.*\n)+)", text):
        for cell in re.findall(r"(?m)^\|([^|]*)", table):
            named += re.findall(r"`([a-z_]+)[`=]", cell)
    return [name for name in named if name not in all_options() and name not in url_options()]


@cache
def url_options():
    """The drivers read theirs by name."""
    source = "".join(path.read_text() for path in ROOT.glob("drivers/**/*.py"))
    return set(re.findall(r'"([a-z_]+)"', source))


def flags_of(command):
    own = {flag for option in command.params for flag in option.opts + option.secondary_opts}
    return own | {"--help"}


def commands_in(command):
    yield command
    for below in getattr(command, "commands", {}).values():
        yield from commands_in(below)


def missing_flags(text):
    """A command line needs its command, and that command's flags. A lone flag may be any one's."""
    blocks = re.findall(r"(?ms)^ *```(?:sh|console|ini|yaml|dockerfile)\n(.*?)^ *```", text)
    everyones = set().union(*map(flags_of, commands_in(cli.main)))
    for line in code_in(text) + "".join(blocks).replace("\\\n", "").splitlines():
        flags = set(re.findall(r"(?<= )--[a-z][a-z-]*", f" {line.partition(' #')[0]}"))
        if found := re.search(r"(?:^|\$ |=|/)queue-runtime((?: [a-z][a-z-]*)+)", line.strip()):
            command = cli.main
            for word in found[1].split():
                if isinstance(command, click.Group):
                    command = command.commands.get(word)
            if command is None or flags - flags_of(command) - flags_of(cli.main):
                yield line
        elif line.startswith("--") and flags - everyones - OTHERS_FLAGS:
            yield line


OTHERS_FLAGS = {"--autoscale", "--preload"}
"""Those of other programs, which the manual names without their command."""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_all_that_a_page_names_exists(page):
    text = page.read_text()
    if page.stem in ("celery", "migrating"):  # their tables begin with the other library's names
        text = re.sub(r"(?m)^\|[^|]*", "", text)
    assert [*missing_names(text), *missing_options(text), *missing_flags(text)] == []


def test_each_member_in_the_reference_exists():
    missing = []
    for first, second in re.findall(
        r"(?m)^\| (`[^|]*) \| ([^|]*) \|", (ROOT / "docs" / "api.md").read_text()
    ):
        names = [name for name in code_in(first) if name[0].isupper() or "runtime." in name]
        owners = [_resolved(name) for name in names if not name.startswith("queue_runtime")]
        if owners and (second.startswith(("`", "All of"))):
            missing += [
                f"{first}: {member}"
                for member in code_in(second)
                if member.islower() and member.isidentifier()
                if not any(has(owner, member) or member in options_of(owner) for owner in owners)
            ]
    assert missing == []


def _resolved(name):
    first, _, rest = name.partition(".")
    return getattr(VARIABLES[first], rest) if rest else VARIABLES[first]


def test_each_module_and_environment_variable_exists():
    text = "".join(page.read_text() for page in PAGES)
    source = "".join(path.read_text() for path in ROOT.glob("queue_runtime/**/*.py"))
    for module in set(re.findall(r"from queue_runtime\.([\w.]+) import", text)):
        path = ROOT / "queue_runtime" / module.replace(".", "/")
        assert path.is_dir() or path.with_suffix(".py").exists(), module
    derived = {
        variable
        for command in commands_in(cli.main)
        for option in command.params
        if isinstance(variable := option.envvar, str)
    }
    named = set(re.findall(r"QUEUE_RUNTIME_(?!TEST)[A-Z_]*[A-Z]\b", text))
    assert {name for name in named - derived if name not in source} == set()


@pytest.mark.parametrize(
    "text",
    [
        "`runtime.jobs.resurrect(id)`",
        "`ctx.nap`",
        "`jobs.retry(id, hard=True)`",
        "`Unique(forever=True)`",
        "`hard=`",
        "| Option | Meaning |\n|---|---|\n| `hard` | Nothing |\n",
        "`queue-runtime jobs resurrect`",
        "```sh\nqueue-runtime migrate --queue mail\n```",
        "`--hard`",
    ],
)
def test_a_name_that_does_not_exist_is_noticed(text):
    assert [*missing_names(text), *missing_options(text), *missing_flags(text)]

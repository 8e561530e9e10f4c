"""Compares two listings of the public surface: a later one may add, and nothing else."""

import ast
import inspect
import re
from pkgutil import resolve_name

MADE_BY_US = ("Child", "Context", "Harness", "Task", "Worker")
"""Users are handed these objects. Their constructors take private types, so nobody calls them."""

_MEMBER = re.compile(r"([\w.]+)(.*)", re.DOTALL)


def breaks(released, today):
    """A sentence for each way in which a program written against `released` could fail."""
    yield from (f"{line} is gone" for line in _spellings(released) - _spellings(today))
    was, now = _members(released), _members(today)
    for name, rest in was.items():
        if name.endswith(tuple(f".{cls}.__init__" for cls in MADE_BY_US)):
            continue
        if name not in now:
            yield f"{name} is gone"
        elif not _still_serves(name, rest, now[name], was):
            yield f"{name}{rest} has become {name}{now[name]}, or its fields have changed"


def _is_python(line):
    return not line.startswith(("$ ", "dashboard "))


def _members(lines):
    return dict(_MEMBER.fullmatch(line).groups() for line in lines if _is_python(line))


def _spellings(lines):
    """Each route, command, spelling of a flag, and place of an argument."""
    found, place = set(), 0
    for line in (line for line in lines if not _is_python(line)):
        if flag := re.fullmatch(r"(.*?) (-\S+)( <.*>)?", line):
            found |= {f"{flag[1]} {name}{' VALUE' * bool(flag[3])}" for name in flag[2].split("|")}
        else:
            place = place + 1 if "<" in line else 0
            found.add(f"{line} (argument {place})" if place else line)
    return found


def _still_serves(name, was, now, released):
    if was.startswith(": class("):
        return _keeps_bases(name, was) and _keeps_fields(name, released)
    if _is_method(was) or _is_method(now):
        return _is_method(was) == _is_method(now) and _keeps_calls(was, now)
    if was.startswith(" = ("):
        return set(ast.literal_eval(was[3:])) <= set(ast.literal_eval(now[3:]))
    return _default(was) in (None, _default(now))


def _is_method(rest):
    return rest.startswith("(") and not rest.endswith("property")


def _default(rest):
    """What a field or a constant is set to, in the source."""
    if rest.startswith("(") or " = " not in rest:
        return None
    return re.sub(r"^field\(default=(.*), repr=False\)$", r"\1", rest.partition(" = ")[2])


def _keeps_bases(name, rest):
    ancestors = {base.__name__ for base in resolve_name(name).__mro__} | {"NamedTuple", "TypedDict"}
    bases = re.sub(r"\[.*?\]", "", rest.removeprefix(": class(").removesuffix(")")).split(", ")
    return {base.rpartition(".")[2] for base in bases if base[:1] not in "_"} <= ancestors


def _keeps_fields(name, released):
    """A record is also made by position, and a named tuple is unpacked."""
    cls = resolve_name(name)
    if f"{name}.__init__" in released or not hasattr(cls, "__match_args__"):
        return True
    fields = [
        member.removeprefix(f"{name}.")
        for member, rest in released.items()
        if member.startswith(f"{name}.") and rest.startswith(": ") and "ClassVar" not in rest
    ]
    in_order = fields[: fields.index("_")] if "_" in fields else fields
    added = [p for p in inspect.signature(cls).parameters.values() if p.name not in fields]
    if added and issubclass(cls, tuple):
        return False
    same_order = list(cls.__match_args__[: len(in_order)]) == in_order
    return same_order and all(parameter.default is not parameter.empty for parameter in added)


def _keeps_calls(was, now):
    (old, old_marks), (new, new_marks) = _parameters(was), _parameters(now)
    kept = all(
        name in new and place in (None, new[name][0]) and default in (None, new[name][1])
        for name, (place, default) in old.items()
    )
    optional = all(default is not None for name, (_, default) in new.items() if name not in old)
    return kept and optional and old_marks == new_marks


def _parameters(rest):
    """The place and default of each parameter, and marks such as `async`."""
    signature, marks = re.fullmatch(r"(.*?)((?: @\w+| async)*)", rest, re.DOTALL).groups()
    args = ast.parse(f"def _{signature}: ...").body[0].args
    names = [*range(len(args.posonlyargs)), *(arg.arg for arg in args.args)]
    defaults = [None] * (len(names) - len(args.defaults)) + args.defaults
    found = {name: (place, defaults[place]) for place, name in enumerate(names)}
    found |= {a.arg: (None, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True)}
    found = {name: (place, d and ast.unparse(d)) for name, (place, d) in found.items()}
    found |= {stars: (None, "") for stars, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}
    return found, marks

"""Exceptions and decorators that real programs have, and that are awkward to handle."""

import functools


class NoAttributes(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class NothingAtAll(Exception):
    def __getattribute__(self, name):
        raise RuntimeError(name)


class NoText(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __str__


class Falsy(Exception):
    def __bool__(self):
        raise ValueError

    def __eq__(self, other):
        raise ValueError


class OwnCause(Exception):
    def __init__(self):
        super().__init__("\0\ud800")
        self.__cause__ = self


class OddNotes(Exception):
    __notes__ = 7


class NotAnException(BaseException):
    pass


ODD_ERRORS = {
    cls.__name__: cls
    for cls in (NoAttributes, NothingAtAll, NoText, Falsy, OwnCause, OddNotes, NotAnException)
} | {"GeneratorExit": GeneratorExit, "SystemExit": SystemExit}


def plainly_wrapped(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper

"""What earlier runs of a handler were given, and whether this run still matches it."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from uuid import UUID
from zlib import crc32

from queue_runtime.model.workflows.records import ROUNDS, Record, Required, StepKind, StepState

_PLAIN = (int, str, UUID, Decimal, Enum)
_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d\d:\d\d|-?P(\d+D|T\d)")


def fingerprint(function: str, arguments: Iterable[tuple[int | str, object]]) -> str:
    """A digest of the function, and one of its plain arguments.

    Objects, times and floats are left out, since they change harmlessly between runs.
    """
    plain = []
    for key, value in arguments:
        if type(value) is int:
            plain.append(f"{key}={value:x}")  # which, unlike decimal, has no limit on digits
        elif isinstance(value, _PLAIN):
            plain.append(f"{key}={_text(value)}")
    plain.sort()
    text = "\0".join(plain).encode("utf-8", "surrogatepass")
    return f"{_function_digest(function)} {crc32(text):x}"


@lru_cache(1024)
def _function_digest(function: str) -> str:
    return f"{crc32(function.encode('utf-8', 'surrogatepass')):x}"


def stored_arguments(args: Mapping[str, object]) -> list[tuple[str, object]]:
    """Those of a child that count. They are JSON, in which a time looks like text."""
    return [(k, v) for k, v in args.items() if not (isinstance(v, str) and _TIME.match(v))]


def _text(value: int | str | UUID | Decimal | Enum) -> str:
    if isinstance(value, Enum):
        return str(value.name)
    if isinstance(value, Decimal) and value.is_finite():
        return str(value.normalize())
    return str(value)


class History:
    """The finished records of earlier runs, in the order in which this run is to be given them.

    A record that the handler cannot reach is passed over. A deploy may have put its call later in
    the code, so if the handler does reach one, all that were passed over take their places again.
    """

    def __init__(self, records: Iterable[Record], code: str) -> None:
        self._code = code
        placed = [record for record in records if record.has_a_place]
        self._calls = [record for record in placed if not record.is_hidden]
        self._timeouts = {r.name: r for r in placed if r.kind == StepKind.TIMEOUT}
        self.timed = {timeout.call for timeout in self._timeouts.values()}
        """The calls by which those timeouts are known."""
        self._has_lost_a_timeout = False
        self._places = {record.name: index for index, record in enumerate(self._calls)}
        self._last_ended = -1
        self._unmade = {r.name: r for r in self._calls if r.state != StepState.ABANDONED}
        self.has_open_calls = any(record.state == StepState.WAITING for record in self._calls)
        self._choices = {r.call: r.name for r in placed if r.kind == StepKind.CHOICE}
        self._unfinished_rounds = [
            r.name
            for r in self._calls
            if r.required and r.kind in ROUNDS and r.state == StepState.WAITING
        ]
        # A replay that gives a call up need not get as far as making it.
        given_up = {self._choices.get(r.name) for r in self._calls if r.name not in self._unmade}
        self._order = [r for r in placed if r.is_history and r.name not in given_up]
        self._ungiven = {record.name: index for index, record in enumerate(self._order)}
        self._cursor = 0
        self._unreachable: dict[str, str | None] = {}
        """By name. One that has a digest counts only against the functions which that is of."""
        self._displaced: dict[str, str] = {}
        """By fingerprint, the names of stored calls that this run has used for other calls."""

    def __contains__(self, name: str) -> bool:
        return name in self._ungiven

    @property
    def next(self) -> Record | None:
        """What is to be given next. None once history is over."""
        while self._cursor < len(self._order):
            if (record := self._order[self._cursor]).name in self._ungiven:
                return record
            self._cursor += 1
        return None

    @property
    def timeouts(self) -> Iterable[Record]:
        """Those that have yet to fire again."""
        return self._timeouts.values()

    def gives_at_once(self, name: str) -> bool:
        """Whether this call's result is next, and no timeout is known by it."""
        first = self.next
        return bool(first and first.name == name and first.is_result) and name not in self.timed

    def has_chosen(self, name: str) -> bool:
        return name in self._choices

    def made(self, name: str) -> None:
        self._unmade.pop(name, None)
        if choice := self._choices.get(name):
            self.remove(choice)
            self._unreachable.pop(name, None)

    def ended(self, name: str) -> None:
        """The handler goes on from this call. If that was open, no earlier run has done so."""
        if (place := self._places.get(name)) is not None:
            is_history = self._calls[place].is_history
            self._last_ended = max(self._last_ended, place if is_history else len(self._calls))

    @property
    def went_further(self) -> bool:
        """Whether an earlier run got past the point that the handler is now at."""
        return self._last_ended < len(self._calls) - 1

    @property
    def still_ahead(self) -> list[Record]:
        """The stored calls that the handler has neither made nor left behind, in their order."""
        return [
            record
            for name, record in self._unmade.items()
            if self._places[name] > self._last_ended or record.state == StepState.WAITING
        ]

    def reach(self, name: str) -> None:
        if self._ungiven[name] < self._cursor:
            self._cursor = 0
            self._unreachable.clear()

    def remove(self, name: str) -> None:
        """The record has been given, or is no longer wanted."""
        self._ungiven.pop(name, None)
        self._timeouts.pop(name, None)

    def pass_over(self, *, is_certain: bool, is_uncut: bool) -> None:
        """`is_certain` says that nothing but the handler's own choice keeps it from `next`.

        `is_uncut` says that its branches have all gone as far as they can, and none was cancelled.
        """
        if (record := self.next) and record.kind == StepKind.TIMEOUT:
            self._has_lost_a_timeout |= record.call not in self._unmade
            self.remove(record.name)
        elif record and is_certain and self._is_sure(record, is_uncut=is_uncut):
            if self._is_compared(record):
                self._unreachable[record.call] = None
            elif record.kind == StepKind.CHOICE and record.code:
                self._unreachable[record.call] = record.fingerprint
        self._cursor += 1

    def requires(self, record: Record) -> bool:
        """Whether this run must make the call, if it decides as the earlier one did."""
        return self._is_compared(record) and self._is_sure(record)

    def _is_compared(self, record: Record) -> bool:
        """Other code may leave calls out, but not because a timeout has failed to fire again."""
        return record.code == self._code or (self._has_lost_a_timeout and bool(record.code))

    def _is_sure(self, record: Record, *, is_uncut: bool = False) -> bool:
        is_sure = record.required == Required.YES or (is_uncut and bool(record.required))
        return is_sure and record.state != StepState.ABANDONED and self._has_its_ground(record)

    def _has_its_ground(self, record: Record) -> bool:
        """If the step that it came after was rolled back, a replay must run that one first."""
        if record.rests_on is None:
            return True
        if (place := self._places.get(record.rests_on)) is None:
            return False
        ground = self._calls[place]
        return ground.is_result and (ground.sequence or 0) < (record.sequence or 0)

    def result_after(self, name: str) -> Record | None:
        """The first result that came after this record, and whose call the handler has not made."""
        later = self._order[self._ungiven[name] + 1 :]
        return next((r for r in later if r.name in self and r.name in self._unmade), None)

    def mismatch_with(self, stored: Record, call: Record) -> str | None:
        """Why a stored record cannot be the one of this call, which has its name."""
        if stored.kind != call.kind:
            return f"{call.name!r} is a {call.kind}, but was a {stored.kind} in an earlier run"
        if stored.fingerprint is None or stored.fingerprint == call.fingerprint:
            return None
        has_same_arguments = stored.fingerprint.split()[1:] == (call.fingerprint or "").split()[1:]
        if stored.code == self._code and not has_same_arguments:
            return (
                f"{call.kind} {call.name!r} has other arguments than in an"
                " earlier run of the same code. Read whatever can change inside a step, and name"
                " each call after its item rather than its place in a list"
            )
        self._displaced[stored.fingerprint] = stored.name
        return None

    def mismatch_of_new(self, call: Record, timed_code: str | None, *, is_own: bool) -> str | None:
        """Why a step or a child that has no record may not start.

        If the handler's own task starts it, that task is not waiting for children as it once was.
        """
        if name := self._displaced.get(call.fingerprint or ""):
            return (
                f"{call.kind} {call.name!r} would repeat what was stored as {name!r}, a name that"
                " has gone to another call. Give each call the name that it had"
            )
        missed = [name for name, code in self._unreachable.items() if code in (None, timed_code)]
        for name in self._unfinished_rounds if is_own else ():
            if name in self._unmade and self.requires(self._unmade[name]):
                missed.append(name)
        for name in missed:
            return (
                f"{call.kind} {call.name!r} was about to start, but an earlier run"
                f" went by way of {name!r}, which this one has not reached. Read whatever the"
                " handler branches on inside a step. If it rolls a step back and goes on, do that"
                " inside the step"
            )
        return None

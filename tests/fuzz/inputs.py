"""Text that is nearly right: a real sample, after a few careless edits."""

import functools
import random
import re
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

from hypothesis import strategies as st

LONGEST = 100_000
"""Long enough that a parser whose time grows with the square of the length meets the cap."""

ODD = (
    *"\0\t\n\r \\'\"%_!:/?#&=@,;.*+-[]{}()0",
    *"\x1b\x7f\x85\xa0\xb2\xdf\u0130\u03a3\u0663\u2028\ufeff\U0001f600\udcff",
    *("%00", "%ff", "\\u0000", "\\ud800", "-1", "1e999", "NaN", "null", str(2**63), "9" * 5000),
)

_WORD = re.compile(r"(?s)[A-Za-z_]+|[0-9]+|.")
_PLACES = st.integers(0, 63)


def edited(*samples, longest=10_000):
    """An edit replaces a few words with others, or repeats them, perhaps thousands of times."""
    words = sorted({word for sample in samples for word in _WORD.findall(sample)})
    pieces = st.none() | st.just("") | st.sampled_from(words) | st.sampled_from(ODD)
    edits = st.tuples(_PLACES, st.integers(0, 3), pieces, st.sampled_from((1, 1, 1, 2, 40, None)))

    def edit(sample, edits):
        parts = _WORD.findall(sample)
        for place, width, piece, times in edits:
            start = place % (len(parts) + 1)
            piece = "".join(parts[start : start + width]) if piece is None else piece
            most = longest // (len(piece) or 1)
            parts[start : start + width] = [piece * min(times or most, most)]
        return "".join(parts)

    return st.builds(edit, st.sampled_from(samples), st.lists(edits, max_size=3))


def stretched(*samples):
    """Every way to make a sample very long at one place, in a fixed shuffle, with its recipe."""
    ways = []
    for words in map(_WORD.findall, samples):
        for place in range(len(words) + 1):
            before, after = "".join(words[:place]), "".join(words[place:])
            own = ["".join(words[place : place + width]) for width in (1, 2, 3, 4)]
            for piece in dict.fromkeys(filter(None, [*own, " ", "a", "1"])):
                ways += [(before, piece, after), (before, piece, "\n!")]
    random.Random(0).shuffle(ways)
    for before, piece, after in ways:
        times = LONGEST // len(piece)
        yield f"{before!r} + {piece!r} * {times} + {after!r}", before + piece * times + after


class _Deep(list):
    """A list in a list, and so on. Hypothesis must be able to print it."""

    def __init__(self, depth):
        self.append(functools.reduce(lambda inner, _: [inner], range(depth), []))

    def _repr_pretty_(self, printer, cycle):
        printer.text("a deeply nested list")


TEXT = edited("mail", "order.items.0", "ValueError: bad address 4711", "completed", longest=2000)
_ZONES = st.sampled_from((None, UTC, timezone(timedelta(hours=23, minutes=59))))
SCALARS = st.one_of(
    TEXT,
    st.integers(),
    st.floats(),
    st.datetimes(timezones=_ZONES),
    st.sampled_from((None, True, b"\xff", 2**63, Decimal("NaN"), timedelta.max, datetime, 1j)),
    st.builds(pow, st.just(10), st.just(5000)),
    st.builds(_Deep, st.sampled_from((50, 400, 5000))),
)
VALUES = st.one_of(
    SCALARS,
    st.lists(SCALARS, max_size=3),
    st.dictionaries(TEXT | st.integers(), SCALARS | st.dictionaries(TEXT, SCALARS), max_size=2),
)
"""What a program might pass by mistake, where text, a number, a list or a mapping belongs."""

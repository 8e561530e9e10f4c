"""The cause of a failure: its message, without the values that differ from job to job."""

import re
from functools import lru_cache
from http import HTTPStatus

from queue_runtime.values import storable

ANY = "<*>"
LINE_BREAK = " | "
MAX_LENGTH = 600

_NAMING = (
    "KeyError:|argument|attribute|column|constraint|expected|field|got|key|missing|module|name"
    "|named|parameter|property|relation|required|table|type"
)
_DIAGNOSING = (
    "(?:(?:decline|error|exit|failure|http|reason|response|return|status)_?)?"
    "(?:code|errno|error|outcome|reason|result|signal|state|status)|HTTP|SQLSTATE"
)
"""Words whose value says what went wrong, and not to what."""
_ANSWERING = "answered|expected|got|received|replied|responded|response|returned|with"
_STATUS = "|".join([*(str(status.value) for status in HTTPStatus), "499|52[0-9]"])
# The first alternative that fits a piece of the message decides whether that piece is kept.
_PIECES = re.compile(
    rf"""
      (?P<kept>
          \b[A-Z][A-Za-z0-9]{{0,60}}(?:Error|Exception)\b(?!:\ ')
        | (?i:['"]?\b(?:{_DIAGNOSING})['"]?(?:\ is|\ was)?)[ :=(]{{1,3}}
          (?:\d{{1,5}}\b(?![-.]\d) | ['"](?:\d{{3}}|[A-Za-z][A-Za-z_.\ -]{{0,40}})['"])
        | (?i:\bexit(?:ed)?(?:\ with)?)\ -?\d{{1,3}}\b
        | (?i:\b(?:{_ANSWERING})):?\ (?:{_STATUS})\b
          (?![-.,]\d | \ (?!(?:after|at|but|for|from|in|instead|on|when|while|with)\b)[a-z])
        | '[1-5]\d\d(?:\ [A-Z][A-Za-z]+){{1,4}}'
        | (?:^|(?<=Error:\ )|(?<=Exception:\ )|(?<=\()) (?:{_STATUS})(?=\)|:?\ [A-Z])
        | (?i:\b(?:{_NAMING})):?\ ['"][A-Za-z_][A-Za-z_.]{{0,60}}\d?['"]
        | '[A-Za-z_.]{{1,60}}'\ (?:object|is\ a\ required|is\ required)
        | ^[A-Za-z_][A-Za-z_.]{{0,60}}\d?$
      )
    | (?P<lead>\binput_value=|\[parameters:\ |\)=\().*
    | (?P<site>\b[a-z]{{2,10}}://)(?:[^\s/@]*@)?(?P<host>[^\s/:?'"]*)[^\s'"]*
    | (?<!\w)'(?![a-z]{{2,10}}://)[^'\n]{{0,300}}'(?!\w)
    | (?<!\w)"(?![a-z]{{2,10}}://)[^"\n]{{0,300}}"(?!\w)
    | (?<![\w.+-])[\w.+-]+@[\w.-]+
    | (?<![\w>])/[^\s'",:;)]+
    | (?P<word>\w[\w-]*)
    """,
    re.VERBOSE | re.MULTILINE,
)
_VARIES = re.compile(r"\d|^[a-f]{8}[-a-f]*$")
_RUNS = re.compile(r"-?<\*>(?:[-+.,:/ ]{1,2}<\*>)*")
_LINK = "For further information visit"


@lru_cache(1024)
def cause_of(message: str) -> str:
    """One line. Numbers, ids, addresses, paths and quoted values become `<*>`.

    The names of fields and statuses, as codes or as words, stay: they tell faults apart.
    """
    return storable(_RUNS.sub(ANY, _joined(_PIECES.sub(_masked, message))), MAX_LENGTH)


def one_line(message: str) -> str:
    """A message with its values, as the filter `message` takes it."""
    return storable(_joined(message), MAX_LENGTH)


def _joined(message: str) -> str:
    lines = (line.strip() for line in message.split("\n"))
    return LINE_BREAK.join(line for line in lines if line and not line.startswith(_LINK))


def _masked(piece: re.Match[str]) -> str:
    if piece["kept"] or (piece["word"] and not _VARIES.search(piece["word"])):
        return piece[0]
    if piece["site"]:
        return f"{piece['site']}{ANY if _VARIES.search(piece['host']) else piece['host']}/{ANY}"
    return f"{piece['lead'] or ''}{ANY}"


def as_filter(cause: str) -> str:
    """A cause as the filter `error` takes it, marked if it could pass for a first line."""
    return cause if is_cause(cause) else cause + LINE_BREAK.rstrip()


def is_cause(text: str) -> bool:
    return ANY in text or LINE_BREAK in f"{text} "

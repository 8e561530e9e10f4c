"""The parsers that need no database. No URL is ever opened here."""

import itertools
import re
import sys

import pytest
from hypothesis import given, settings

from queue_runtime import Call, ConfigurationError, Runtime
from queue_runtime.cli import parameters
from queue_runtime.driver import load_driver
from tests.fuzz.caps import value_or
from tests.fuzz.inputs import edited, stretched

pytestmark = pytest.mark.filterwarnings("ignore:cron=")


def url(text):
    repr(Runtime(text))
    load_driver(text)


def cron(text):
    Runtime().schedule("name", Call("kind"), cron=text)


def zone(text):
    Runtime().schedule("name", Call("kind"), cron="30 2 * * *", tz=text)


def arguments(text):
    Call("kind", parameters.json_object(text))


SAMPLES = {
    url: (
        "postgresql://app:secret@db:5432/shop?sslmode=require&schema=jobs",
        "postgresql+asyncpg://[::1]:1,b:2/shop?host=[c]:3,d&password=secret&connect_timeout=3",
        "host=a,b port=1 password='se\\'cret' dbname=a\\ b hostaddr=::1,::2",
        "sqlite:///data/jobs.db?timeout=5&synchronous=normal",
    ),
    parameters.duration: ("90s", "1.5h", ".5 ms"),
    parameters.when: ("7d", "2030-01-31T09:00:00.5+01:00", "0001-01-01T00Z"),
    cron: ("*/15 9-17 * * mon-friday", "0 0 29 feb, 3 ?", "5,35 22-2/2 L * 5#3"),
    zone: ("Europe/Berlin", "Etc/GMT+1"),
    arguments: ('{"to": "a\\n", "n": [1, -2.5e3, {"deep": [[null]]}]}',),
}
each_parser = pytest.mark.parametrize("parse", SAMPLES, ids=lambda parse: parse.__name__)


@each_parser
def test_edited_text_gives_a_value_or_our_own_error(parse):
    @given(edited(*SAMPLES[parse]))
    def check(text):
        with value_or(ValueError, ConfigurationError):
            parse(text)

    check()


@each_parser
def test_long_text_takes_time_in_proportion(parse):
    """The quick run tries a few of the ways to stretch the samples, and the long one all."""
    for how, text in itertools.islice(stretched(*SAMPLES[parse]), settings().max_examples // 5):
        try:
            with value_or(ValueError, ConfigurationError):
                parse(text)
        except Exception as error:
            error.add_note(how)
            raise


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps memory")
@pytest.mark.parametrize(
    "parse",
    [lambda: re.fullmatch("(a+)+", "a" * 99 + "b"), lambda: bytes(2**30), lambda: int("x")],
    ids=["slow", "large", "not our error"],
)
def test_the_fuzzer_notices(parse):
    with pytest.raises(AssertionError), value_or(ValueError, cpu_seconds=0.05):
        parse()

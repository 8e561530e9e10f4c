import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_each_promise_names_tests_that_exist():
    page = (TESTS.parent / "docs" / "guarantees.md").read_text()
    promises = page.split("\n### ")[1:]
    assert promises
    for promise in promises:
        cited = re.findall(r"`([\w/]+\.py)::(\w+)`", promise)
        assert cited, promise
        for file, test in cited:
            assert f"def {test}(" in (TESTS / file).read_text(), f"{file} has no {test}"

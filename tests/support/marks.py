"""Marks that several files of tests share."""

import pytest

long_on_postgres = pytest.mark.parametrize(
    "db", ["sqlite", pytest.param("postgres", marks=pytest.mark.long)], indirect=True
)

"""However a URL is written, its password is never shown, and reaches the driver whole."""

import socket
import traceback
from urllib.parse import quote, unquote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_runtime import QueueError, Runtime
from queue_runtime_drivers.postgres.address import Address

MARK = "Zq7"
"""Between all the odd characters of a password, so that even a part of one is noticed."""

odd = st.sampled_from([*"@:/?#&=%+ [],;\\'\"é\n", "://", "password="])
passwords = st.lists(odd, max_size=4).map(lambda parts: MARK + "".join(p + MARK for p in parts))
schemes = st.sampled_from(("postgres", "postgresql", "postgresql+asyncpg", "POSTGRESQL"))
users = st.sampled_from(("app", "", "app@server", "app%40server", "app.project"))
queries = st.sampled_from(("", "?sslmode=disable", "?application_name=a@b", "?schema=s&ssl=0"))


@st.composite
def urls(draw, host, schemes=schemes):
    scheme, user, query, password = draw(schemes), draw(users), draw(queries), draw(passwords)
    escaped = quote(password, safe="")
    name = draw(st.sampled_from((None, None, "password", "sslpassword")))
    if name:
        return f"{scheme}://{user}@{host}/db{query}{'&' if query else '?'}{name}={escaped}"
    return f"{scheme}://{user}:{draw(st.sampled_from((password, escaped)))}@{host}/db{query}"


@given(urls("localhost:5432", schemes | st.just("mysql")), st.sampled_from(("", " ", "jdbc:")))
def test_a_runtime_never_shows_its_password(url, prefix):
    assert MARK not in repr(Runtime(prefix + url))


@given(schemes, passwords, st.booleans(), queries)
def test_the_password_and_the_host_reach_the_driver(scheme, password, escape, query):
    if not escape and ("%" in password or {"?", "="} <= set(password)):
        escape = True  # unescaped, these are an escape and an option
    written = quote(password, safe="") if escape else password
    parts = urlsplit(Address.parse(f"{scheme}://app:{written}@localhost:5432/db{query}").dsn)
    assert (unquote(parts.password), parts.netloc.rpartition("@")[2]) == (
        password,
        "localhost:5432",
    )


async def test_no_error_shows_the_password(examples):
    async def check(url):
        with pytest.raises(QueueError) as raised:
            async with Runtime(url):
                pass
        assert MARK not in "".join(traceback.format_exception(raised.value))

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        wrong = urls(host) | urls(f"{host}x") | urls(host, st.sampled_from(("mysql", "", "1")))
        await examples(check, settings(), wrong.filter(_stays_on(host)))


def _stays_on(host):
    """Whether the URL is refused or leads to `host`. A misread one must not be dialled."""

    def stays(url):
        try:
            return urlsplit(Address.parse(url).dsn).netloc.rpartition("@")[2] == host
        except QueueError:
            return True

    return stays

"""However a URL is written, its password is never shown, and it is read as libpq reads it."""

import socket
import traceback
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from queue_runtime import QueueError, Runtime
from queue_runtime_drivers.postgres import conninfo
from queue_runtime_drivers.postgres.address import Address, Host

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
    address = Address.parse(f"{scheme}://app:{written}@localhost:5432/db{query}")
    assert (address.options["password"], address.hosts) == (password, (Host("localhost", 5432),))


@given(passwords, st.sampled_from(("password", "sslpassword")), st.booleans())
def test_a_password_given_as_a_keyword_is_never_shown(password, name, quoted):
    pair = make_conninfo(**{name: password}) if quoted else f"{name} = {password}"
    assert MARK not in repr(Runtime(f"host=localhost {pair} dbname=db"))


words = st.text("ab1 '\"\\=&?/@:%+#,é€", max_size=5)
host_names = st.sampled_from(("h", "db.example", "127.0.0.1", "::1", "/run/my db", ""))
port_numbers = st.sampled_from(("1", "6432", ""))
keywords = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("user", "password", "dbname", "application_name", "sslcert"), words),
        "host": st.lists(host_names, max_size=3).map(",".join),
        "port": st.lists(port_numbers, max_size=3).map(",".join),
        "hostaddr": st.sampled_from(("127.0.0.1", "::1")),
        "options": st.just("-c search_path=a,b"),
        "sslcertmode": st.just("allow"),
    },
)


@st.composite
def keyword_forms(draw):
    pairs = []
    for name, value in [*draw(keywords).items(), *draw(keywords).items(), ("sslmode", "allow")]:
        escaped = "".join(f"\\{c}" if c in " '\\" else c for c in value) or "''"
        written = draw(st.sampled_from((make_conninfo(**{name: value}), f"{name}={escaped}")))
        pairs.append(written.replace("=", draw(st.sampled_from(("=", " = "))), 1))
    return draw(st.sampled_from((" ", "\n  "))).join(pairs)


@st.composite
def url_forms(draw):
    def escaped(strategy, before=""):
        return draw(st.just("") | strategy.map(lambda text: before + quote(text, safe="")))

    def server():
        name = draw(host_names)
        name = f"[{name}]" if ":" in name else quote(name, safe="")
        return name + escaped(port_numbers, ":")

    user = escaped(words) + escaped(words, ":")
    servers = ",".join(server() for _ in range(draw(st.integers(0, 3))))
    query = "&".join(
        f"{name}={quote(value, safe='' if name == 'options' else '+,/:')}"
        for name, value in draw(keywords).items()
    )
    return f"postgresql://{user}{user and '@'}{servers}{escaped(words, '/')}{query and '?'}{query}"


@given(keyword_forms() | url_forms())
@settings(max_examples=settings().max_examples * 3)
def test_a_url_is_read_as_libpq_reads_it(text):
    assert conninfo.read(text) == {k: v for k, v in conninfo_to_dict(text).items() if v}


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
            return [f"{to.name}:{to.port}" for to in Address.parse(url).hosts] == [host]
        except QueueError:
            return True

    return stays

import pytest

from tests.upgrades import surface
from tests.upgrades.compatibility import breaks


def test_every_released_name_signature_flag_and_route_still_works():
    released = surface.SNAPSHOT.read_text("utf-8").splitlines()
    assert list(breaks(released, list(surface.surface()))) == []


METHOD = "m.f(self, a: int, b: int=1, *, c: str='x') -> None async"
PROGRESS = "queue_runtime.Progress: class(NamedTuple)\nqueue_runtime.Progress.{}: float"


@pytest.mark.parametrize(
    ("was", "now"),
    [
        (METHOD, "m.g(self) -> None"),
        (METHOD, METHOD.replace("a:", "z:")),
        (METHOD, METHOD.replace("=1", "=2")),
        (METHOD, METHOD.replace("b: int=1, *", "*, b: int=1")),
        (METHOD, METHOD.replace("*,", "*, d: int,")),
        (METHOD, METHOD.removesuffix(" async")),
        ("m.State.A = 'a'", "m.State.A = 'b'"),
        (PROGRESS.format("total"), PROGRESS.format("total")),
        ("queue_runtime.Retry: class(ValueError)", "queue_runtime.Retry: class(Exception)"),
        ("$ q worker --queue|-q <text>", "$ q worker --queue <text>"),
        ("$ q worker --json", "$ q worker --json <text>"),
        ("$ q put <a>\n$ q put <b>", "$ q put <b>\n$ q put <a>"),
        ("dashboard /jobs GET", "dashboard /jobs POST"),
    ],
)
def test_a_break_is_noticed(was, now):
    assert list(breaks(was.splitlines(), now.splitlines()))


def test_an_addition_is_no_break():
    now = [METHOD.replace("*,", "d: int=0, *, e: int=0,"), "m.g() -> None", "$ q --all|-a"]
    assert not list(breaks([METHOD, "$ q --all"], now))

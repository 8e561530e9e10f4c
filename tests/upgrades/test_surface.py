import difflib

from tests.upgrades import surface


def test_the_public_names_signatures_flags_and_routes_are_as_recorded():
    recorded = surface.SNAPSHOT.read_text("utf-8").splitlines()
    changes = "\n".join(difflib.unified_diff(recorded, list(surface.surface()), lineterm="", n=0))
    assert not changes, f"{changes}\nIf this is meant, run `python -m tests.upgrades.surface`."

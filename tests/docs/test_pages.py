"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from pathlib import Path

import pytest

from tests.support.fork_server import PYTHON

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

# A page's blocks are one module, in which `await` works at the top and `test_*` functions are run.
RUN_PAGE = """
import ast, asyncio, inspect, pathlib, sys, types

sys.modules["page"] = page = types.ModuleType("page")
source = pathlib.Path("page.py").read_text()
code = compile(source, "page.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
running = eval(code, vars(page))

async def main():
    if running:
        await running
    for name, test in list(vars(page).items()):
        if name.startswith("test_") and inspect.iscoroutinefunction(test):
            await test()

asyncio.run(main())
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.stem
    )


@pages_with("python")
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    (tmp_path / "page.py").write_text("\n\n".join(blocks(page, "python")))
    monkeypatch.setenv("QUEUE_RUNTIME_URL", f"sqlite:///{tmp_path}/docs.db")
    done = subprocess.run(
        [PYTHON, "-c", RUN_PAGE], cwd=tmp_path, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr


@pages_with("py")
def test_code_that_needs_other_surroundings_compiles(page):
    for block in blocks(page, "py"):
        compile(block, page.name, "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

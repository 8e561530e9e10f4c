"""The pages that only the site has: signatures from the code, and the files that pages link to."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

import queue_runtime

ROOT = Path(__file__).parents[1]
OUTSIDE = re.compile(r"(?<=\]\()\.\./([^)#]+)")
NAMESPACES = ["jobs", "queues", "schedules", "limits", "workers", "database"]
MODULES = ["testing", "dashboard", "prometheus", "otel", "logs", "alembic"]


def on_files(files, config):
    linked = {
        p for page in files.documentation_pages() for p in OUTSIDE.findall(page.content_string)
    }
    for path in sorted(linked):
        files.append(File.generated(config, page_of(path), content=listing(ROOT / path)))
    files.append(File.generated(config, "signatures.md", content=signatures()))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("repository/"):
        return markdown
    return OUTSIDE.sub(lambda found: page_of(found[1]), markdown)


def page_of(path):
    return f"repository/{path.removesuffix('.md').replace('/', '-')}.md"


def listing(path):
    if path.suffix == ".md":
        return re.sub(r"\]\((\.\./)?docs/", "](../", path.read_text())
    sources = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return f"# {path.name}\n\n" + "\n\n".join(
        f"`{os.path.relpath(source, ROOT)}`\n\n````python\n{source.read_text()}````"
        for source in sources
        if source.stat().st_size
    )


def signatures():
    runtime = queue_runtime.Runtime()
    names = [f"queue_runtime.{name}" for name in queue_runtime.__all__]
    classes = [type(getattr(runtime, namespace)) for namespace in NAMESPACES]
    names += [f"{cls.__module__}.{cls.__name__}" for cls in classes]
    names += [f"queue_runtime.{module}" for module in MODULES]
    return "# Signatures\n\n" + "\n\n".join(f"::: {name}" for name in names)

"""The `tasks` table, in which workers publish their tasks for processes that lack them."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from queue_runtime.arguments.payloads import json_text, read
from queue_runtime.driver import Batch
from queue_runtime.model import transitions
from queue_runtime.model.outcomes import NewJob, members
from queue_runtime.model.published import Published
from queue_runtime.model.row import Row
from queue_runtime.storage.operation import Operation, chunks, query

_COLUMNS = (("kind", str), ("options", str), ("renamed_to", str))

NOT_RENAMED = """NOT EXISTS (
    SELECT 1 FROM {tasks} AS task WHERE task.kind = born.kind AND renamed_to IS NOT NULL
)"""
"""For the statement that inserts a job."""


def outdated(tasks: Mapping[str, Published]) -> Operation[dict[str, Published]]:
    """`tasks` is by kind, aliases included."""
    found = yield from query(
        "SELECT kind, options FROM {tasks} WHERE kind IN :kinds", kinds=[*tasks]
    )
    stored = {kind: options for kind, options in found}
    return {kind: task for kind, task in tasks.items() if stored.get(kind) != json_text(task)}


def publish(tasks: Mapping[str, Published]) -> Operation[None]:
    """A name stays an alias until its new task drops it, even if an older worker starts again."""
    for kinds in chunks(sorted(tasks)):
        names = {kind: tasks[kind].row.kind for kind in kinds}
        new = [(k, json_text(tasks[k]), None if name == k else name) for k, name in names.items()]
        yield from query(
            """
            INSERT INTO {tasks} AS task (kind, options, renamed_to)
            SELECT kind, options, renamed_to FROM :tasks AS new WHERE true
            ON CONFLICT (kind) DO UPDATE SET options = excluded.options,
                renamed_to = coalesce(excluded.renamed_to, task.renamed_to)
            """,
            tasks=Batch.of_rows(_COLUMNS, new),
        )
    for kind, name in (
        yield from query("SELECT kind, renamed_to FROM {tasks} WHERE renamed_to IS NOT NULL")
    ):
        if name in tasks and kind not in tasks[name].reach.aliases:
            yield from query("UPDATE {tasks} SET renamed_to = NULL WHERE kind = :kind", kind=kind)


def renames(jobs: Iterable[Row]) -> Operation[dict[str, str]]:
    """The new names of unique jobs' tasks, which a producer that is not yet deployed lacks."""
    if not (kinds := {job.kind for job in jobs if job.unique_key}):
        return {}
    found = yield from query(
        "SELECT kind, renamed_to FROM {tasks} WHERE kind IN :kinds AND renamed_to IS NOT NULL",
        kinds=[*kinds],
    )
    return {kind: name for kind, name in found}


def find(kinds: Collection[str]) -> Operation[dict[str, Published]]:
    found = yield from query(
        "SELECT kind, options FROM {tasks} WHERE kind IN :kinds", kinds=[*kinds]
    )
    return {kind: task for kind, text in found if (task := read(text, Published, None))}


def other_names(kinds: Collection[str]) -> Operation[dict[str, tuple[str, ...]]]:
    """For each kind whose task has aliases, all of that task's kinds."""
    tasks = yield from find(kinds)
    return {kind: (t.row.kind, *t.reach.aliases) for kind, t in tasks.items() if t.reach.aliases}


def completed(new_jobs: Sequence[NewJob], *, are_roots: bool) -> Operation[Sequence[NewJob]]:
    """The same jobs, of which those that were sent by name now have their tasks' options."""
    may_lack = [job for job in new_jobs if job.row.by_name or job.children]
    kinds = {job.row.kind for job in members(may_lack) if job.row.by_name}
    if not (kinds and (tasks := (yield from find(kinds)))):
        return new_jobs

    def complete(job: NewJob, is_root: bool) -> NewJob:
        row = job.row
        if row.by_name and (task := tasks.get(row.kind)):
            row = task.applied(row, may_be_unique=is_root and not job.children)
            row = transitions.route(row, 0)
            job = replace(job, former_keys=task.former_keys(row))
        return replace(job, row=row, children=tuple(complete(c, False) for c in job.children))

    return [complete(job, are_roots) for job in new_jobs]

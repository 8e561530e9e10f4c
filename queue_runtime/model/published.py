"""What a worker publishes of each task, so that a job sent by name gets that task's options.

Such a job carries a `ByName` until they are applied. That is at its enqueue, or, if no worker has
had the task yet, when the first one starts.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.arguments import keys, outlines
from queue_runtime.arguments.outlines import Outline
from queue_runtime.arguments.payloads import Codec, json_text, read
from queue_runtime.errors import InvalidInput
from queue_runtime.model import fair_share, policy, unique
from queue_runtime.model.definition import Definition, WithItemFields
from queue_runtime.model.row import Row, policy_of
from queue_runtime.model.unique import Reach

_COLUMNS = ("queue", "priority", "max_attempts")
_OPTIONS = (*_COLUMNS, "expires", "deadline", "unique", "fair_key")
_untyped = Codec(Any, "arguments")


class ByName(Struct, frozen=True, omit_defaults=True):
    given: tuple[str, ...] = ()
    """The options that the call set itself, which outrank the task's."""
    may_differ: tuple[str, ...] | None = None
    """As in `Reach`."""

    @classmethod
    def stored(cls, options: Mapping[str, Any], may_differ: tuple[str, ...] | None) -> str:
        given = tuple(name for name in _OPTIONS if name in options)
        return json_text(cls(given, may_differ))


class Published(Struct, frozen=True, omit_defaults=True):
    """`row` is what each of the task's jobs starts from. Its `unique_key` is any fixed key."""

    row: Row
    reach: Reach = Reach()
    fair_by: str | None = None
    arguments: Outline | None = None
    """Of those that a key is made from. Any call can give a flow a key, so it has them all."""
    is_batch: bool = False

    @classmethod
    def of(cls, task: Definition, scope: tuple[str, ...]) -> "Published":
        row, rule = task.options.row, task.options.unique
        paths = [task.fair_by] if task.fair_by else []
        paths += task.signature.names if task.context and not rule else ()
        if rule:
            fixed = None if rule.key is None else f"key:{rule.key}"
            row = replace(row, unique_rule=rule._stored_rule, unique_key=fixed)
            paths += () if fixed else task.signature.names if rule.by is None else rule.by
        names = task.signature.names if task.batch_size else {p.partition(".")[0] for p in paths}
        arguments = (
            outlines.discreet(task.signature.outline(names), task.fair_by) if paths else None
        )
        reach = Reach(task.kinds[1:], scope, keep_given="keep" in task.given)
        return cls(row, reach, task.fair_by, arguments, bool(task.batch_size))

    @property
    def changes_jobs(self) -> bool:
        """Whether a waiting job would be any different for it. Its worker applies `keep` anyway."""
        return bool(self.fair_by) or self.row != Row(kind=self.row.kind, keep=self.row.keep)

    def key_values(self, args: str) -> Mapping[str, Any]:
        values: dict[str, Any] = outlines.typed(_untyped.decode(args), self.arguments or Outline())
        return WithItemFields(values) if self.is_batch and len(values) == 1 else values

    def former_keys(self, job: Row) -> tuple[str, ...]:
        """For a job that it has been applied to."""
        if not (self.arguments and unique.is_from_all_arguments(job)):
            return ()
        return unique.former_keys(self.key_values(job.args), self.arguments.defaults)

    def applied(self, job: Row, *, may_be_unique: bool) -> Row:
        """The job has yet to be routed. If its arguments give no key, its worker refuses it."""
        mark: ByName = read(job.by_name, ByName, ByName())
        columns = {name: getattr(self.row, name) for name in _COLUMNS if name not in mark.given}
        job = replace(job, kind=self.row.kind, keep=self.row.keep, by_name=None, **columns)
        if "expires" not in mark.given:
            own = replace(policy_of(job), expires=policy_of(self.row).expires)
            job.policy, job.start_by = own.stored, self.row.start_by
        if "deadline" not in mark.given:
            own = replace(policy_of(job), deadline=policy_of(self.row).deadline)
            job.policy, job.deadline = own.stored, self.row.deadline
        with contextlib.suppress(InvalidInput):
            if self.fair_by and "fair_key" not in mark.given:
                key = fair_share.key_of(keys.pick(self.key_values(job.args), self.fair_by))
                job = fair_share.keyed(fair_share.without_turn(job), key, job.weight)
        if may_be_unique:
            job = self._keyed(job, job if "unique" in mark.given else self.row, mark)
        return job

    def _keyed(self, job: Row, source: Row, mark: ByName) -> Row:
        rule = unique.rule_of(source)
        if source.unique_rule is None or (rule.replace and policy.has_dependencies(job)):
            return job
        key = unique.unscoped(source.unique_key or "")
        if not key.startswith("key:"):
            try:
                key = unique.key_from(self.key_values(job.args), rule.by)
            except InvalidInput:  # its worker may know better
                key = f"args:{keys.digest(job.args)}?"
        job = replace(job, unique_key=key, held_key=key, unique_rule=source.unique_rule)
        scope = self.reach.scope or rule.reach.scope
        reach = replace(self.reach, scope=scope, may_differ=mark.may_differ)
        return unique.reaching(job, reach, is_predicted=True)

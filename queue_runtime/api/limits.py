"""`runtime.limits`."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from queue_runtime.client.connections import Connections
from queue_runtime.client.registry import Registry
from queue_runtime.errors import InvalidInput
from queue_runtime.model.definition import allowances_of
from queue_runtime.model.limits import Allowance, limit_key
from queue_runtime.operations.limits import control as limits
from queue_runtime.operations.limits.control import LimitInfo, LimitKey
from queue_runtime.storage.operation import Operation, Work
from queue_runtime.sync.forms import sync_form
from queue_runtime.values import SECOND, Duration, check_amount, check_int, check_name, micros

T = TypeVar("T")


class Limits:
    """The limits of this runtime's tasks and of any worker that has started on the database."""

    def __init__(self, connections: Connections, registry: Registry) -> None:
        self._connections = connections
        self._registry = registry

    async def list(self) -> Sequence[LimitInfo]:
        stored = await self._run(limits.all_terms, reads=True)
        return [limits.describe(name, terms) for name, terms in stored.items()]

    list_sync = sync_form(list)

    async def keys(
        self, name: str, *, limit: int = 1000, search: object = None
    ) -> Sequence[LimitKey]:
        """The keys that are in use, overridden or held, those with the most waiting jobs first.

        `search` keeps the keys that have this text, and puts the one that equals it first.
        """
        work = partial(
            limits.keys, _checked(name), check_int(limit, "limit", 1), _key(search) or ""
        )
        return await self._run(work, reads=True)

    keys_sync = sync_form(keys)

    async def override(
        self,
        name: str,
        limit: float | None = None,
        *,
        rate: float | None = None,
        per: Duration | None = None,
        burst: float | None = None,
        key: object = ...,
        tx: object = None,
    ) -> LimitInfo:
        """Change a limit until further notice; 0 halts it. With no values, undo that.

        With `key`, only that key changes, and the result is the limit as it applies there.
        For a rate limit, `limit` is another name for `rate`. Unless `burst` is given, that
        follows the rate in proportion; a longer `per` does not raise it.
        """

        def choose(declared: Allowance) -> Allowance | None:
            if (limit, rate, per, burst) == (None,) * 4:
                return None
            if declared.per is None:
                if (rate, per, burst) != (None,) * 3:
                    raise InvalidInput(f"{name!r} is a concurrency limit; give only its limit")
                return Allowance.of_slots(limit)
            if None not in (limit, rate):
                raise InvalidInput("give limit or rate, not both: they are the same thing")
            amount = next(n for n in (rate, limit, declared.amount) if n is not None)
            return declared.at_rate(amount, declared.per / SECOND if per is None else per, burst)

        work = partial(limits.override, _checked(name), _key(key), choose)
        return await self._run(_not_by_accident(name, key, work), tx)

    override_sync = sync_form(override)

    async def add_tokens(
        self,
        name: str,
        tokens: float,
        key: object = None,
        *,
        all_keys: bool = False,
        tx: object = None,
    ) -> None:
        """Add to a bucket, even past the burst.

        A limit with `by` needs a `key`, or `all_keys` for each one that is in use.
        """
        amount = check_amount(tokens, "tokens")
        work = partial(limits.add_tokens, _checked(name), _key(key, all_keys), amount, all_keys)
        await self._run(_with_its_tenant(name, key, work), tx)

    add_tokens_sync = sync_form(add_tokens)

    async def remove_tokens(
        self, name: str, tokens: float, key: object = None, *, tx: object = None
    ) -> None:
        """Take back added tokens. It is refused if fewer than that are left."""
        amount = check_amount(tokens, "tokens")
        work = partial(limits.remove_tokens, _checked(name), _key(key), amount)
        await self._run(_with_its_tenant(name, key, work), tx)

    remove_tokens_sync = sync_form(remove_tokens)

    async def reset(
        self,
        name: str,
        key: object = ...,
        *,
        drop_added: bool = False,
        all_keys: bool = False,
        tx: object = None,
    ) -> dict[str, float]:
        """Top one key's bucket up to the burst, or without `key` all. Gives the changes, by key.

        Tokens from `add_tokens` stay, unless `drop_added` says to destroy them. That, or
        refilling a prepaid limit, needs a `key` or `all_keys` as `add_tokens` does.
        """
        work = partial(limits.reset, _checked(name), _key(key, all_keys), drop_added, all_keys)
        return await self._run(work if all_keys else _not_by_accident(name, key, work), tx)

    reset_sync = sync_form(reset)

    async def hold(
        self, name: str, duration: Duration, key: object = ..., *, tx: object = None
    ) -> None:
        """Start nothing on one key, or without `key` on any, for this long. A longer hold stays."""
        work = partial(limits.hold, _checked(name), _key(key), micros(duration, "duration"))
        await self._run(_not_by_accident(name, key, work), tx)

    hold_sync = sync_form(hold)

    async def resume(self, name: str, key: object = ..., *, tx: object = None) -> None:
        """End the holds that were placed on one key, or without `key` every hold of the limit."""
        work = partial(limits.resume, _checked(name), _key(key))
        await self._run(_not_by_accident(name, key, work), tx)

    resume_sync = sync_form(resume)

    async def _run(self, work: Work[T], tx: object = None, *, reads: bool = False) -> T:
        """This runtime's limits can be managed before any worker has stored them."""
        allowances = allowances_of(self._registry.definitions.values())
        if reads and allowances.keys() <= (await self._connections.read(limits.all_terms())).keys():
            return await self._connections.read(work())

        def with_declared() -> Operation[T]:
            yield from limits.declare(allowances, overwrite=False)
            return (yield from work())

        return await self._connections.write(with_declared, tx)


def _checked(name: str) -> str:
    return check_name(name, "a limit's name")


def _key(key: object, all_keys: bool = False) -> str | None:
    if key is None or key is ...:
        return None
    if all_keys:
        raise InvalidInput("give a key or all_keys, not both")
    return limit_key(key)


def _not_by_accident(name: str, key: object, work: Work[T]) -> Work[T]:
    """A key that turned out to be None must not stand for every key."""

    def checked() -> Operation[T]:
        terms = (yield from limits.all_terms()).get(name)
        if terms and terms.declared.by:
            raise InvalidInput(
                f"key=None names no key of limit {name!r}; to change them all, leave key out"
            )
        return (yield from work())

    return checked if key is None else _with_its_tenant(name, key, work)


def _with_its_tenant(name: str, key: object, work: Work[T]) -> Work[T]:
    """No job has a key that lacks the tenant, so tokens that were added to one would be lost."""

    def checked() -> Operation[T]:
        terms = (yield from limits.all_terms()).get(name)
        form = (terms and terms.declared.by) or ""
        if limit_key(key).count("/") < form.count("/"):
            raise InvalidInput(f"the keys of limit {name!r} have the form {form!r}, unlike {key!r}")
        return (yield from work())

    return work if key is None or key is ... else checked

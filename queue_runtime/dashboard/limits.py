"""The Limits page and its buttons.

Tokens may be money. So a change of every key's balance, or of a key that may be mistyped, is first
put to a person as a question.
"""

from dataclasses import asdict
from typing import Any

from queue_runtime import LimitInfo, LimitKey, NotFound, Runtime
from queue_runtime.dashboard.formatting import amount, exactly
from queue_runtime.dashboard.inputs import Bucket, Hold, KeySearch, Override, Refill, Tokens
from queue_runtime.dashboard.responses import Done, Question
from queue_runtime.dashboard.typed import blaming
from queue_runtime.values import counted

MAX_KEYS = 20
_EVERY_KEY = 2**31 - 1


async def read(runtime: Runtime[Any], given: KeySearch) -> list[dict[str, Any]]:
    found = []
    for limit in await runtime.limits.list():
        if given.name in (None, limit.name):
            keys = await runtime.limits.keys(limit.name, limit=MAX_KEYS + 1, search=given.key)
            found.append({**asdict(limit), "keys": keys[:MAX_KEYS], "more": len(keys) > MAX_KEYS})
    return found


class LimitActions:
    def __init__(self, runtime: Runtime[Any]) -> None:
        self._limits = runtime.limits

    async def override(self, given: Override) -> Done:
        """A new rate is for the period that applies now, unless another is given."""
        before, per = await self._limit(given.name), given.per
        is_restoring = (given.limit, per, given.burst) == (None, None, None)
        if is_restoring:
            key = await self._key(given)
            if not (before.overridden if given.key is None else key and key.override):
                return Done(
                    f"Nothing was changed: {_which(given)} had no override.", {"limit": before}
                )
        elif per is None and given.limit is not None:
            per = before.per
        news = {} if is_restoring else await self._ask_if_new(given, "Override it")
        number = given.limit if given.limit is None or given.limit % 1 else int(given.limit)
        with blaming("per" if per is not None and per <= 0 else "limit"):
            limit = await self._limits.override(
                given.name, number, per=per, burst=given.burst, key=_or_all(given.key)
            )
        terms = f"{limit.limit} at once"
        if limit.rate is not None and limit.per is not None:
            terms = f"{amount(limit.rate)} per {exactly(limit.per)}"
        verb = "Restored" if is_restoring else "Overrode"
        return Done(f"{verb} {_which(given)}: {terms}.", {"limit": limit, **news})

    async def add_tokens(self, given: Tokens) -> Done:
        tokens, where = f"{amount(given.tokens)} tokens", _which(given)
        if given.all_keys:
            keys = len(await self._limits.keys(given.name, limit=_EVERY_KEY))
            where = f"each key of {where} that is in use ({keys:,})"
            if not given.sure:
                total = f"That is {amount(given.tokens * keys)} tokens in all."
                raise Question(f"Add {tokens} to {where}?", total, "Add to every key")
        news = await self._ask_if_new(given, f"Add {tokens} to it")
        with blaming("tokens"):
            await self._limits.add_tokens(
                given.name, given.tokens, given.key, all_keys=given.all_keys
            )
        return Done(f"Added {tokens} to {where}.", news)

    async def remove_tokens(self, given: Tokens) -> Done:
        with blaming("tokens"):
            await self._limits.remove_tokens(given.name, given.tokens, given.key)
        return Done(f"Took back {amount(given.tokens)} tokens from {_which(given)}.", {})

    async def reset(self, given: Refill) -> Done:
        if given.key is None and not given.sure:
            keys = await self._limits.keys(given.name, limit=_EVERY_KEY)
            if any(key.key for key in keys):
                raise Question(
                    f"Refill every key of {_which(given)}?",
                    f"{counted(len(keys), 'key')} in use will be topped up to the burst."
                    " On a prepaid limit, that gives tokens away.",
                    "Refill every key",
                )
        gains = await self._limits.reset(given.name, _or_all(given.key), all_keys=given.all_keys)
        message = f"Nothing was changed: no bucket of {_which(given)} was below its burst."
        if gains:
            tokens, buckets = amount(round(sum(gains.values()), 1)), counted(len(gains), "bucket")
            message = f"Refilled {_which(given)}: {tokens} tokens in {buckets}."
        return Done(message, {"gains": gains})

    async def hold(self, given: Hold) -> Done:
        news = await self._ask_if_new(given, "Hold it")
        with blaming("duration"):
            await self._limits.hold(given.name, given.duration, _or_all(given.key))
        return Done(f"Holding {_which(given)} for at least {exactly(given.duration)}.", news)

    async def resume(self, given: Bucket) -> Done:
        held = await self._is_held(given)
        await self._limits.resume(given.name, _or_all(given.key))
        if not held:
            return Done(f"Nothing was changed: {_which(given)} was not on hold.", {})
        rest = " The whole limit is still on hold." * await self._is_held(given)
        return Done(f"Ended the hold on {_which(given)}.{rest}", {})

    async def _is_held(self, given: Bucket) -> bool:
        keys = await self._limits.keys(given.name, limit=_EVERY_KEY, search=given.key)
        whole = (await self._limit(given.name)).held_until
        return bool(whole) or any(k.held_until for k in keys if given.key in (None, k.key))

    async def _limit(self, name: str) -> LimitInfo:
        for limit in await self._limits.list():
            if limit.name == name:
                return limit
        raise NotFound(f"there is no limit named {name!r}")

    async def _key(self, given: Bucket) -> LimitKey | None:
        if given.key is None:
            return None
        nearest = await self._limits.keys(given.name, limit=1, search=given.key)
        return next((key for key in nearest if key.key == given.key), None)

    async def _ask_if_new(self, given: Bucket, button: str) -> dict[str, bool]:
        """Gives what to tell a script, which is not asked."""
        if given.key is None or await self._key(given):
            return {}
        if not given.key and not (await self._limit(given.name)).by:
            return {}
        if not given.sure:
            raise Question(
                f'Limit {given.name} has no key "{given.key}" in use',
                "It is new, idle or mistyped. Only jobs with exactly this key will be affected.",
                button,
            )
        return {"is_new_key": True}


def _which(given: Bucket) -> str:
    return f"key {given.key} of limit {given.name}" if given.key else f"limit {given.name}"


def _or_all(key: str | None) -> object:
    return ... if key is None else key

"""`limits`."""

from typing import Any

import click

from queue_runtime import LimitInfo, Runtime
from queue_runtime.cli.commands import Group, opened
from queue_runtime.cli.output import note, say, show_list
from queue_runtime.cli.parameters import duration, given
from queue_runtime.values import counted

_key = click.option("--key", help="One key, as `limits keys` shows it. By default, all of them.")
_all_keys = click.option("--all-keys", is_flag=True, help="Change the balance of every key in use.")


@click.group(cls=Group, invoke_without_command=True)
def limits() -> None:
    """List, override and hold concurrency and rate limits."""


def _terms(limit: LimitInfo) -> str:
    if limit.type == "concurrency":
        return f"{limit.limit} at a time"
    return f"{limit.rate:g} per {limit.per:g} s, burst {limit.burst:g}"


@limits.command("list")
async def list_limits() -> None:
    """List the limits that workers have declared."""
    async with opened() as runtime:
        found = await runtime.limits.list()
    show_list(
        found,
        lambda limit: {
            "name": limit.name,
            "type": limit.type,
            "allows": _terms(limit),
            "overrides": limit.declared if limit.overridden else None,
            "held until": limit.held_until,
        },
        "No limits.",
    )


@limits.command()
@click.argument("name")
@click.option("--limit", "-n", default=50, show_default=True, help="How many keys to show.")
@click.option("--search", metavar="TEXT", help="Only keys that have this text.")
async def keys(name: str, limit: int, search: str | None) -> None:
    """List a limit's keys, those with the most waiting jobs first."""
    async with opened() as runtime:
        found = await runtime.limits.keys(name, limit=limit, search=search)
    show_list(
        found,
        lambda key: {
            "key": key.key or None,
            "in use": key.in_use,
            "waiting": key.waiting,
            "tokens": key.tokens,
            "added": key.added or None,
            "next start": key.wake_at,
            "held until": key.held_until,
            "override": "halted" if key.is_halted else key.override,
        },
        "No such key is in use." if search else "No key is in use.",
    )


@limits.command()
@click.argument("name")
@click.argument("amount", type=float, required=False)
@click.option("--per", type=duration, help="The period of a rate limit.")
@click.option("--burst", type=float, help="The size of a rate limit's bucket.")
@_key
async def override(name: str, amount: float | None, key: str | None, **rate: Any) -> None:
    """Allow AMOUNT jobs at once, or per period, until restored. 0 halts them."""
    if amount is None and not given(rate):
        raise click.UsageError(
            "give an AMOUNT, --per or --burst; `limits restore` ends an override"
        )
    whole = int(amount) if amount is not None and amount.is_integer() else amount
    async with opened() as runtime:
        await _note_if_new(runtime, name, key)
        _report(await runtime.limits.override(name, whole, key=_or_all(key), **rate), key)


@limits.command()
@click.argument("name")
@click.option("--key", help="End this key's own override. By default, that of the whole limit.")
async def restore(name: str, key: str | None) -> None:
    """End an override, so that the code's values apply."""
    async with opened() as runtime:
        _report(await runtime.limits.override(name, key=_or_all(key)), key)


def _report(limit: LimitInfo, key: str | None) -> None:
    say(limit, f"Limit {limit.name} allows {_terms(limit)}{_for(key)}.")


async def _note_if_new(runtime: Runtime[Any], name: str, key: str | None) -> None:
    if key is not None:
        nearest = await runtime.limits.keys(name, limit=1, search=key)
        if [found.key for found in nearest] != [key]:
            note(f"The key {key!r} is new to limit {name}, or idle. Check its spelling.")


def _or_all(key: str | None) -> object:
    return ... if key is None else key


def _for(key: str | None) -> str:
    return "" if key is None else f" for key {key}"


@limits.command()
@click.argument("name")
@click.argument("length", metavar="DURATION", type=duration)
@_key
async def hold(name: str, length: float, key: str | None) -> None:
    """Start no job under a limit for DURATION. Running jobs go on."""
    async with opened() as runtime:
        await _note_if_new(runtime, name, key)
        await runtime.limits.hold(name, length, _or_all(key))
        say(await runtime.limits.keys(name), f"Limit {name} is on hold{_for(key)}.")


@limits.command()
@click.argument("name")
@_key
async def resume(name: str, key: str | None) -> None:
    """End holds early."""
    async with opened() as runtime:
        await runtime.limits.resume(name, _or_all(key))
        say(await runtime.limits.keys(name), f"Ended the holds of limit {name}{_for(key)}.")


@limits.command("add-tokens")
@click.argument("name")
@click.argument("tokens", type=float)
@click.option("--key", help="The key to credit, as `limits keys` shows it.")
@_all_keys
async def add_tokens(name: str, tokens: float, key: str | None, all_keys: bool) -> None:
    """Add tokens to a rate limit, even past its burst."""
    async with opened() as runtime:
        await _note_if_new(runtime, name, key)
        await runtime.limits.add_tokens(name, tokens, key, all_keys=all_keys)
        say(await runtime.limits.keys(name), f"Added {tokens:g} to the tokens of limit {name}.")


@limits.command("remove-tokens")
@click.argument("name")
@click.argument("tokens", type=float)
@click.option("--key", help="The key to take them from.")
async def remove_tokens(name: str, tokens: float, key: str | None) -> None:
    """Take back tokens that were added."""
    async with opened() as runtime:
        await runtime.limits.remove_tokens(name, tokens, key)
        sentence = f"Took {tokens:g} from the tokens of limit {name}{_for(key)}."
        say(await runtime.limits.keys(name), sentence)


@limits.command()
@click.argument("name")
@_key
@click.option("--drop-added", is_flag=True, help="Also destroy the tokens from add-tokens.")
@_all_keys
async def reset(name: str, key: str | None, drop_added: bool, all_keys: bool) -> None:
    """Top a rate limit's buckets up to the burst."""
    async with opened() as runtime:
        changes = await runtime.limits.reset(
            name, _or_all(key), drop_added=drop_added, all_keys=all_keys
        )
        sentence = f"Nothing was changed: no bucket of limit {name}{_for(key)} needed it."
        if changes:
            buckets, total = counted(len(changes), "bucket"), sum(changes.values())
            sentence = f"Refilled limit {name}: {total:+g} tokens in {buckets}."
        say(await runtime.limits.keys(name), sentence)

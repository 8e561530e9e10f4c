"""Tokens may be money, so the Limits page changes only what was meant, and says what it did."""

import pytest

from queue_runtime import ConcurrencyLimit, RateLimit
from tests.dashboard.reading import follow, get, post, press, text_of


@pytest.fixture
async def render(t):
    """Prepaid. Ada has 4 of her 5 tokens left, and Bob too."""

    @t.runtime.task(limits=[RateLimit("credits", 0, burst=5, by="user")])
    async def render(user: str) -> None: ...

    await t.runtime.enqueue_many([render.call("ada"), render.call("bob")])
    await t.drain()
    return render


async def balances(t):
    return {key.key: key.tokens for key in await t.runtime.limits.keys("credits")}


async def test_every_key_is_credited_only_after_a_question(t, client, render):
    refused = await client.post("/limits/add-tokens?name=credits", data={"key": "", "tokens": "9"})
    assert "say which key" in text_of(refused, 400)
    await post(client, "/limits/reset", 400, name="credits")

    asked = await press(client, await client.get("/limits"), "Refill every key")
    assert "2 keys in use will be topped up" in text_of(asked)
    assert await balances(t) == {"ada": 4, "bob": 4}
    done = await press(client, asked, "Refill every key")
    assert "Refilled limit credits: 2 tokens in 2 buckets." in text_of(done)
    again = await press(client, await press(client, done, "Refill every"), "Refill every")
    assert "Nothing was changed: no bucket" in text_of(again)

    asked = await press(client, again, "Add to every key", tokens="10")
    assert "20 tokens in all" in text_of(asked) and await balances(t) == {"ada": 5, "bob": 5}
    await press(client, asked, "Add to every key")
    assert await balances(t) == {"ada": 15, "bob": 15}


async def test_a_mistyped_key_is_called_new_and_its_tokens_are_taken_back(t, client, render):
    page = await client.get("/limits?name=credits&key=adda")
    assert "Key adda not in use" in text_of(page)
    asked = await press(client, page, "Add tokens", tokens="100")
    assert 'has no key "adda" in use' in text_of(asked) and "adda" not in await balances(t)
    page = await press(client, asked, "Add 100 tokens to it")
    refused = await press(client, page, "Take back", tokens="200")
    assert "has only 105 added tokens left" in text_of(refused, 400)
    await press(client, refused, "Take back", tokens="100")
    assert await balances(t) == {"ada": 4, "adda": 5, "bob": 4}
    for key, answer in ("ada", {}), ("eve", {"is_new_key": True}):
        assert await post(client, "/limits/add-tokens", name="credits", key=key, tokens=1) == answer


async def test_the_word_all_is_no_key_and_a_button_that_does_nothing_says_so(t, client, render):
    asked = await client.post("/limits/override?name=credits", data={"key": "all", "limit": "0"})
    assert 'has no key "all" in use' in text_of(asked)
    assert (await get(client, "/limits"))["limits"][0]["keys"][0]["override"] is None
    assert "had no override" in text_of(await client.post("/limits/override?name=credits"))
    assert "was not on hold" in text_of(await client.post("/limits/resume?name=credits&key=ada"))


async def test_a_key_outside_the_busiest_is_found(t, client, render):
    for n in range(30):
        await t.runtime.limits.add_tokens("credits", n + 1, f"user-{n:02}")
    text = text_of(await client.get("/limits"))
    assert "user-29" not in text and "There are more keys" in text
    assert "user-29 35 35 added" in text_of(await client.get("/limits?name=credits&key=R-29"))
    text = text_of(await client.get("/limits?name=credits&key=user-2"))
    assert text.index("Add tokens") < text.index("user-20")  # or it seems to be for the last match


@pytest.mark.parametrize(
    "limit", [RateLimit("api", 5, by="user"), ConcurrencyLimit("api", 5, by="user")]
)
async def test_a_halted_key_is_named_with_its_remedy(t, client, limit):
    @t.runtime.task(limits=[limit])
    async def call(user: str) -> None: ...

    await t.runtime.limits.override("api", 0, key="ada")
    await t.runtime.limits.override("api", 0.5 if isinstance(limit, RateLimit) else 1, key="bob")
    job = await call.enqueue("ada")
    await t.drain()
    assert [f.detail for f in await t.runtime.database.check() if f.limit] == [
        "key 'ada' of limit 'api' is halted; restore it to run its jobs"
    ]
    assert "this key is halted until it is restored" in str(await t.runtime.jobs.explain(job.id))
    await press(client, await follow(client, await client.get("/"), "See the key"), "Restore")
    await t.advance(1)
    await t.drain()
    assert (await job.job()).state == "completed"


async def test_a_script_s_unset_key_does_not_halt_every_key(t, client, render):
    refused = await post(client, "/limits/override", 400, name="credits", key=None, limit=0)
    assert "key is null" in refused["error"]
    assert (await post(client, "/limits/override", name="credits", key="", limit=0))["is_new_key"]
    assert not (await t.runtime.limits.list())[0].overridden

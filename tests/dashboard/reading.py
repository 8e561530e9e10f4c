"""A page as a person reads it."""

import html
import re


def text_of(response, status=200):
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def links_of(response, attribute="href|src|action|formaction"):
    found = re.findall(rf' (?:{attribute})="([^"]*)"', response.text)
    return [html.unescape(link) for link in found if not link.startswith("#")]


async def follow(client, page, words):
    """Click the first link that has these words."""
    link = re.search(rf'href="([^"]*)"[^>]*>{re.escape(words)}<', page.text)[1]
    return await client.get(page.url.join(html.unescape(link)))


def form_of(page, button, **typed):
    """The address and the fields of the first form that has this button."""
    form = next(f for f in re.findall(r"(?s)<form.*?</form>", page.text) if f">{button}" in f)
    fields = re.findall(r'<input[^>]* name="([^"]*)" value="([^"]*)"', form)
    action = html.unescape(re.search(r'action="([^"]*)"', form)[1])
    data = {name: html.unescape(value) for name, value in fields} | typed
    return {"url": page.url.join(action), "data": data, "headers": {"Referer": str(page.url)}}


async def press(client, page, button, **typed):
    return await client.post(**form_of(page, button, **typed))


async def get(client, path, **params):
    response = await client.get(f"/api{path}", params=params)
    assert response.status_code == 200, response.text
    return response.json()


async def post(client, path, status=200, **body):
    response = await client.post(f"/api{path}", json=body)
    assert response.status_code == status, response.text
    return response.json()

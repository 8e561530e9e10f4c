"""A page as a person reads it."""

import html
import re


def text_of(response, status=200):
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def links_of(response, attribute="href|src|action|formaction"):
    found = re.findall(rf' (?:{attribute})="([^"]*)"', response.text)
    return [html.unescape(link) for link in found]


async def get(client, path, **params):
    response = await client.get(f"/api{path}", params=params)
    assert response.status_code == 200, response.text
    return response.json()


async def post(client, path, status=200, **body):
    response = await client.post(f"/api{path}", json=body)
    assert response.status_code == status, response.text
    return response.json()

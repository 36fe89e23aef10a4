"""The page at /docs, drawn from the OpenAPI description. It loads nothing, so it works where there is no internet."""

import base64
import hashlib
import json
from collections.abc import Iterator
from html import escape
from importlib import resources
from typing import Any

from fastapi import Request, Response

from despina.plugins.access import PUBLIC
from despina.plugins.routes import Routes

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
section { border-top: 1px solid #8884; padding: .25rem 0 .75rem }
h3 { font-size: 1rem; font-weight: normal; margin: .25rem 0; overflow-wrap: anywhere }
b { display: inline-block; width: 3.5rem }
p { margin: .25rem 0; overflow-wrap: break-word }
pre { background: #8882; padding: .75rem; overflow: auto; max-height: 24rem; white-space: pre-wrap }
header { position: sticky; top: 0; display: flex; flex-wrap: wrap; gap: .25rem 1rem; padding: .5rem 0 }
header { background: Canvas }
input, textarea, button { font: inherit; box-sizing: border-box }
header input { width: 10rem }
form label { display: block; margin: .5rem 0 }
form :is(input, textarea) { display: block; width: 100%; font: .85rem/1.5 monospace }
summary { cursor: pointer }
"""

_FIELDS = """<header>
<label>API key <input id="key" type="password" autocomplete="off" placeholder="if it needs one"></label>
<label>Model <input id="model" list="models"></label><datalist id="models"></datalist>
</header>"""


def add_routes(routes: Routes) -> None:
    script = resources.files(__package__).joinpath("send.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )

    @routes.route("GET", "/docs", PUBLIC)
    async def docs(request: Request) -> Response:
        page = "\n".join(_page(await routes.openapi(request), "/ui" in routes.prefixes, script))
        return Response(page, headers={"Content-Security-Policy": policy}, media_type="text/html")


def _page(api: dict[str, Any], console: bool, script: str) -> Iterator[str]:
    groups: dict[str, dict[tuple[str, str, str], list[str]]] = {}
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
            key = (method.upper(), operation.get("description", ""), json.dumps(schema, indent=2) if schema else "")
            groups.setdefault(operation.get("tags", ["other"])[0], {}).setdefault(key, []).append(path)
    yield '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    yield f"<title>Despina's routes</title><style>{_STYLE}</style><h1>Despina {escape(api['info']['version'])}</h1>"
    yield f'<p>{escape(api["info"]["description"])} Routes are listed by access group. An error is <code>{{"error": '
    yield '"what went wrong"}</code>. For tools, there is <a href="openapi.json">openapi.json</a>.</p>'
    if console:
        yield '<p><a href="ui/">The console</a> shows the models, with a form for each.</p>'
    yield _FIELDS
    for group, entries in groups.items():
        yield f"<h2>{escape(group)}</h2>"
        for (method, description, schema), paths in entries.items():
            yield f'<section data-method="{method}">'
            yield from (f"<h3><b>{method}</b> <code>{escape(path)}</code></h3>" for path in paths)
            pieces = escape(description).split("`")
            yield "<p>" + "".join(f"<code>{text}</code>" if i % 2 else text for i, text in enumerate(pieces)) + "</p>"
            if schema:
                yield f"<details><summary>Schema of the body</summary><pre>{escape(schema)}</pre></details>"
            yield "</section>"
    yield f'<script type="module">{script}</script>'

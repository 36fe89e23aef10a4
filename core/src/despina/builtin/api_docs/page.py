"""The page at /docs, drawn from the OpenAPI description. It loads nothing, so it works where there is no internet."""

import json
from collections.abc import Iterator
from html import escape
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
p { margin: .25rem 0 }
pre { background: #8882; padding: .75rem; overflow: auto }
"""


def add_routes(routes: Routes) -> None:
    @routes.route("GET", "/docs", PUBLIC)
    async def docs(request: Request) -> Response:
        headers = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
        return Response("\n".join(_page(await routes.openapi(request))), headers=headers, media_type="text/html")


def _page(api: dict[str, Any]) -> Iterator[str]:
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
    for group, entries in groups.items():
        yield f"<h2>{escape(group)}</h2>"
        for (method, description, schema), paths in entries.items():
            yield "<section>"
            yield from (f"<h3><b>{method}</b> <code>{escape(path)}</code></h3>" for path in paths)
            pieces = escape(description).split("`")
            yield "<p>" + "".join(f"<code>{text}</code>" if i % 2 else text for i, text in enumerate(pieces)) + "</p>"
            if schema:
                yield f"<details><summary>Schema of the body</summary><pre>{escape(schema)}</pre></details>"
            yield "</section>"

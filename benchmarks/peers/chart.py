"""The comparison as an SVG file: a panel of bars for each model, each on its own scale."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.peers.results import BARE, Results, Row
from benchmarks.report import number
from benchmarks.servers import DESPINA

_MARGIN, _TOP, _PANEL, _GAP = 28, 96, 420, 36
_HEAD, _LINE, _NAME, _BAR = 48, 23, 76, 236
_SUBTITLE = "No two requests alike. Each server at its best settings. Percentages are of the bare runtime's rate."
_TRITON = "Triton runs ONNX in its Python backend; its C++ backend is 1.2 to 2.1 times as fast."

# The chart has a background of its own, so it can be read on a page whose theme is not the system's.
_STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 19px; font-weight: 600 } .model { font-size: 15px } .model, .strong { font-weight: 600 }
.quiet { fill: #59636e; font-weight: 400; font-size: 12px } .card { fill: #fff; stroke: #d1d9e0 }
.bar { fill: #aab4c0 } .ours { fill: #1f6feb }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .quiet { fill: #9aa4b0 } .card { fill: #0d1117; stroke: #3d444d }
  .bar { fill: #566170 } .ours { fill: #4493f8 }
}
"""


def draw(results: Results) -> str:
    panel_height = _HEAD + _LINE * len(results.servers) + 18
    width = 2 * (_MARGIN + _PANEL) + _GAP
    height = _TOP + panel_height * math.ceil(len(results.rows) / 2) + 39
    title = "Requests a second on one core"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img"><title>{title}</title><style>{_STYLE}</style>',
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="10"/>',
        _text(_MARGIN, 42, title, "title"),
        _text(_MARGIN, 63, _SUBTITLE, "quiet"),
        _text(_MARGIN, height - 37, _TRITON, "quiet"),
        _text(_MARGIN, height - 20, results.setup.get("Hardware", ""), "quiet"),
    ]
    for n, row in enumerate(results.rows):
        x, y = _MARGIN + n % 2 * (_PANEL + _GAP), _TOP + n // 2 * panel_height
        parts += [f'<g transform="translate({x} {y})">', *_panel(row, results.servers), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(row: Row, servers: Sequence[str]) -> Iterator[str]:
    bare = row.cell(BARE).rate
    yield _text(0, 12, row.name, "model", row.about)
    yield _text(0, 31, f"{row.connections} connections" + (f"; bare runtime {number(bare)}/s" if bare else ""), "quiet")
    ranked = sorted(servers, key=lambda name: -row.cell(name).rate)
    for n, name in enumerate(ranked):
        y, rate = _HEAD + n * _LINE, row.cell(name).rate
        weight = "strong" if name == DESPINA else "plain"
        yield _text(0, y + 9, name, weight)
        if not rate:
            yield _text(_NAME, y + 9, "failed", "quiet")
            continue
        length = _BAR * rate / row.cell(ranked[0]).rate
        kind = "ours" if name == DESPINA else "bar"
        yield f'<rect class="{kind}" x="{_NAME}" y="{y - 4}" width="{length:.1f}" height="17" rx="2"/>'
        yield _text(_NAME + length + 7, y + 9, number(rate), weight, row.share(name))


def _text(x: float, y: float, text: str, kind: str, aside: str = "") -> str:
    tail = f'<tspan class="quiet" dx="7">{escape(aside)}</tspan>' if aside else ""
    return f'<text class="{kind}" x="{x:.1f}" y="{y}">{escape(text)}{tail}</text>'

"""A tuning run as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Iterator
from html import escape

from despina_tools.terminal import number
from despina_tools.tune.session import Outcome
from despina_tools.tune.trials import Probe, Trial

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 880, 420, 72, 48, 16

_STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#18212f, #e4e9f2); --soft: light-dark(#5b6779, #98a5b8);
  --line: light-dark(#dfe4ec, #2b3547); --best: light-dark(#2358d4, #7aa5ff); --old: light-dark(#b4560a, #f2a65a);
  --good: light-dark(#12724a, #5fd3a0); --bad: light-dark(#b72d36, #ff8f96) }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); max-width: 880px; margin: 2.5rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin: 0; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin: 2rem 0 .5rem }
.lead { font-size: 1.1rem } .soft, th { color: var(--soft) }
svg { width: 100%; height: auto } svg text { fill: var(--soft); font-size: 12px } svg line { stroke: var(--line) }
circle { fill: var(--soft); opacity: .45 } circle.winner, circle.current { opacity: 1 }
.winner { fill: var(--best); color: var(--best) } .current { fill: var(--old); color: var(--old) }
svg line.budget { stroke: var(--bad); stroke-dasharray: 5 4 } svg text.budget { fill: var(--bad) }
pre { border: 1px solid var(--line); border-radius: 8px; padding: .8rem 1rem; overflow-x: auto; font-size: 13px }
ins { color: var(--good); text-decoration: none } del { color: var(--bad); text-decoration: none }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums } tr.winner { font-weight: 600 }
th, td { padding: .35rem .6rem; border-bottom: 1px solid var(--line); text-align: right }
th:first-child, td:first-child, td[colspan] { text-align: left }
"""


def page(model: str, outcome: Outcome, verdict: str, diff: str, setup: str) -> str:
    rows = "".join(_row(trial, _role(trial, outcome)) for trial in sorted(outcome.trials, key=_order))
    change = f"<h2>The change</h2><pre>{''.join(map(_diff_line, diff.splitlines(True)))}</pre>" if diff else ""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="content-security-policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tuning {escape(model)}</title><style>{_STYLE}</style>
<h1>Tuning {escape(model)}</h1><p class="soft">{escape(setup)}</p><p class="lead">{escape(verdict)}</p>
<h2>Throughput against p99 latency</h2>{"".join(_chart(outcome))}
<p class="soft">A dot is one setting under one load: <b class="winner">● the best</b>,
<b class="current">● the current config</b>, ● the others. A large dot is the figure in the table.</p>
{change}<h2>Every setting tried</h2>
<table><tr><th>Setting<th>Inferences/s<th>p50 ms<th>p99 ms<th>Clients<th>In budget</tr>{rows}</table></html>
"""


def _order(trial: Trial) -> tuple[bool, bool, float]:
    return not trial.within_budget, trial.confirmed is None, -trial.rank[1]


def _role(trial: Trial, outcome: Outcome) -> str:
    if trial is outcome.winner:
        return "winner"
    return "current" if trial is outcome.trials[0] else "other"


def _row(trial: Trial, role: str) -> str:
    if (best := trial.best) is None:
        cells = f'<td colspan="5">{escape(trial.error)}'
    else:
        figures = (best.throughput, best.p50_ms, best.p99_ms, best.clients)
        verdict = "yes" if trial.within_budget else "no"
        if trial.confirmed is not None:
            verdict += ", confirmed"
        cells = "".join(f"<td>{cell}" for cell in (*map(number, figures), verdict))
    return f'<tr class="{role}"><td>{trial.point}{cells}</tr>'


def _diff_line(line: str) -> str:
    tag = "" if line.startswith(("+++", "---")) else {"+": "ins", "-": "del"}.get(line[0], "")
    return f"<{tag}>{escape(line)}</{tag}>" if tag else escape(line)


def _ticks(top: float) -> list[float]:
    unit = 10 ** math.floor(math.log10(top / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= top)
    return [step * index for index in range(math.ceil(top / step) + 1)]


def _chart(outcome: Outcome) -> Iterator[str]:
    budget, best = outcome.winner.budget_ms, outcome.winner.best
    # A probe far past the budget would squeeze the rest into a corner.
    reach = 2.5 * max(budget, best.p99_ms if best else 0)
    dots: list[tuple[Trial, Probe]] = [
        (trial, probe)
        for trial in sorted(outcome.trials, key=lambda each: _role(each, outcome) != "other")
        for probe in dict.fromkeys([*trial.probes, *filter(None, [trial.confirmed])])
        if probe.p99_ms <= reach
    ]
    across = _ticks(max([budget * 1.2, *(probe.p99_ms for _, probe in dots)]))
    up = _ticks(max((probe.throughput for _, probe in dots), default=1) * 1.05)
    floor, right = _HEIGHT - _BOTTOM, _WIDTH - _MARGIN

    def x(value: float) -> float:
        return round(_LEFT + (right - _LEFT) * value / across[-1], 1)

    def y(value: float) -> float:
        return round(floor - (floor - 2 * _MARGIN) * value / up[-1], 1)

    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Throughput against p99 latency">'
    for tick in up:
        yield f'<line x1="{_LEFT}" x2="{right}" y1="{y(tick)}" y2="{y(tick)}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{number(tick)}</text>'
    for tick in across:
        yield f'<text x="{x(tick)}" y="{floor + 18}" text-anchor="middle">{number(tick)}</text>'
    yield f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">p99 latency, ms</text>'
    yield '<text x="0" y="14">inferences/s</text>'
    yield f'<line class="budget" x1="{x(budget)}" x2="{x(budget)}" y1="20" y2="{floor}"/>'
    yield f'<text class="budget" x="{x(budget)}" y="14" text-anchor="middle">budget</text>'
    for trial, probe in dots:
        about = f"{trial.point}: {number(probe.throughput)}/s, p99 {number(probe.p99_ms)} ms, {probe.clients} clients"
        place = f'cx="{x(probe.p99_ms)}" cy="{y(probe.throughput)}" r="{7 if probe == trial.best else 3}"'
        yield f'<circle class="{_role(trial, outcome)}" {place}><title>{about}</title></circle>'
    yield "</svg>"

import { html, number, svg } from "./dom.js";
import { SPAN_SECONDS } from "./state.js";

const [WIDTH, HEIGHT] = [300, 80];

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 1.5, 2, 3, 5, 7.5, 10].find((step) => step * unit >= value) * unit;
}

// A gap in the data is a gap in the line.
function trace(series, field, top, kind) {
  const runs = [[]];
  for (const point of series) {
    if (!Number.isFinite(point[field])) runs.push([]);
    else runs.at(-1).push([WIDTH * (1 - point.age / SPAN_SECONDS), HEIGHT * (1 - point[field] / top)]);
  }
  return runs.filter((run) => run.length).map((run) => [
    svg("path", { class: `area ${kind}`, d: `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z` }),
    svg("path", { class: `line ${kind}`, d: `M${run.join("L")}h0` }),
  ]);
}

function plot(series, fields) {
  const values = series.flatMap((point) => fields.map((field) => point[field])).filter(Number.isFinite);
  const top = roundUp(Math.max(0, ...values) * 1.05);
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return [top, svg("svg", frame, fields.map((field) => trace(series, field, top, field)))];
}

export const sparkline = (series) => plot(series, ["rate"])[1];

function chart(name, title, series, fields, ...figures) {
  const [top, drawing] = plot(series, fields);
  return html("figure", { class: "card chart", "data-chart": name },
    html("figcaption", {}, title),
    html("p", {}, figures),
    html("div", { class: "plot" }, html("span", { "aria-hidden": "true" }, number(top)), drawing),
    html("div", { class: "axis", "aria-hidden": "true" }, html("span", {}, `${SPAN_SECONDS} s ago`), html("span", {}, "now")));
}

// An ensemble has no queue and no batches: its steps do.
export function charts(series, recent, minute, ensemble) {
  const figure = (value, unit) => [html("strong", {}, number(value)), ` ${unit} `];
  const failing = series.some((point) => point.failures > 0);
  const tail = (field) => html("span", { class: `tail ${field}` }, `${field} ${number(minute[field])} ms`);
  return [
    chart("rate", "Requests", series, failing ? ["rate", "failures"] : ["rate"], figure(recent.rate, "/s"),
      failing && html("span", { class: "tail failures" }, `${number(recent.failures)}/s fail`)),
    chart("latency", "Median latency, estimated", series, ["p50", "p99"], figure(minute.p50, "ms"), html("br"), tail("p90"), " · ", tail("p99")),
    chart("queue", "Mean wait in the queue", series, ["queue"], figure(recent.queue, "ms")),
    chart("batch", "Mean batch size", series, ["batch"], figure(recent.batch, "rows")),
  ].slice(0, ensemble ? 2 : 4);
}

// The page of all models, and the one that asks for a key.

import { sparkline } from "./charts.js";
import { badge, breakable, html, link, number, redraw } from "./dom.js";

const FIGURES = [["rate", "Requests/s"], ["failures", "Failures/s"], ["p50", "p50 ms"], ["p99", "p99 ms"], ["batch", "Batch"]];

export function overviewPage() {
  const [body, about] = [html("tbody"), html("p", { class: "soft" })];
  let live = [];

  function row(model) {
    const cells = FIGURES.map(() => html("td", { class: "figure" }));
    const trend = html("td", { class: "trend" });
    live.push([model.name, cells, trend]);
    const reasons = [...new Set(model.versions.map((each) => each.reason).filter(Boolean))];
    return [
      html("tr", {},
        html("th", { scope: "row" }, html("a", { href: link(model.name), "data-focus": model.name }, breakable(model.name))),
        html("td", {}, badge(model.state)), html("td", {}, model.serving.join(", ")), cells, trend),
      reasons.map((reason) => html("tr", { class: "reason" }, html("td", { colspan: 9 }, html("p", { class: "fault" }, reason)))),
    ];
  }

  function update(state) {
    const models = [...state.models.values()];
    redraw(body, models, () => {
      live = [];
      return models.map(row);
    });
    const limit = state.mayControl ? "" : " Models that are not loaded, and why, show only to a key with the administration right.";
    const text = `${models.filter((model) => model.state === "ready").length} of ${models.length} ready.${limit}`;
    redraw(about, text, () => text);
    for (const [name, cells, trend] of live) {
      const { p50, p99 } = state.lastMinute(name);
      const recent = { ...state.recent(name), p50, p99 };
      FIGURES.forEach(([field], index) => (cells[index].textContent = number(recent[field])));
      trend.replaceChildren(sparkline(state.series(name)));
    }
  }

  const titles = [["Model"], ["State"], ["Versions"], ...FIGURES.map(([, title]) => [title, "figure"]), ["Last minute"]];
  const head = html("thead", {}, html("tr", {}, titles.map(([title, kind]) => html("th", { scope: "col", class: kind }, title))));
  const heading = html("header", { class: "heading" }, html("div", {}, html("h1", {}, "Models"), about));
  return { title: "Models", element: html("div", {}, heading, html("div", { class: "card scroll" }, html("table", {}, head, body))), update };
}

export function keyPage(complaint, accept) {
  const input = html("input", { id: "key", type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  function submit(event) {
    event.preventDefault();
    accept(input.value.trim());
  }
  const element = html("form", { class: "card key", onsubmit: submit },
    html("h1", {}, "This server needs a key"),
    html("p", { class: "soft" }, "It is kept in this tab until you close it, and is sent only to this server."),
    complaint && html("p", { class: "fault", role: "alert" }, complaint),
    html("label", { for: "key" }, "API key"), input, html("button", { class: "primary" }, "Continue"));
  return { title: "Key", element, focus: input, locked: true };
}

// One model's page.

import { ask, control, modelPath } from "./api.js";
import { charts } from "./charts.js";
import { badge, html, link, number, redraw } from "./dom.js";
import { form } from "./form.js";
import { graph } from "./graph.js";

// An ensemble has the labels and the state of its steps.
async function describe(name, version) {
  const config = await ask(`${modelPath(name, version)}/config`);
  const labelled = new Set(config.output.filter((entry) => entry.label_filename).map((entry) => entry.name));
  const { properties } = await ask(modelPath(name, version));
  for (const output of Object.keys(properties?.labels ?? {})) labelled.add(output);
  let stateful = "sequence_batching" in config;
  for (const step of config.ensemble_scheduling?.step ?? []) {
    const member = await describe(step.model_name, step.model_version > 0 ? step.model_version : "");
    stateful ||= member.stateful;
    for (const [inner, outer] of Object.entries(step.output_map)) if (member.labelled.has(inner)) labelled.add(outer);
  }
  return { config, labelled, stateful };
}

function facts(config) {
  const instances = config.instance_group.map((group) =>
    `${group.count * (group.gpus.length || 1)} on the ${group.kind.replace("KIND_", "").replace("MODEL", "model's devices")}`);
  const scheduler = ["dynamic_batching", "sequence_batching"].find((each) => each in config);
  return [
    config.backend || config.platform,
    config.max_batch_size > 0 && `up to ${config.max_batch_size} rows`,
    scheduler?.replace("_", " "),
    config.model_transaction_policy?.decoupled && "streams",
    instances.length > 0 && `instances: ${instances.join(", ")}`,
  ].filter(Boolean).join(" · ");
}

const section = (title, aside, ...content) =>
  html("section", { class: "card" }, html("header", {}, html("h2", {}, title), html("span", { class: "soft" }, aside)), content);

export function modelPage(name, version, refresh, leaving) {
  const [status, buttons, versions, faults, details] = ["status", "buttons", "versions", "faults", "details"].map((kind) =>
    html("div", { class: kind }));
  const about = html("p", { class: "soft" });
  const plots = html("div", { class: "charts" });
  const outcome = html("p", { role: "status", hidden: true });
  let [shown, drawing, busy] = ["", null, false];

  async function act(action) {
    if (busy || (action === "unload" && !confirm(`Unload ${name}? Its requests will fail until it is loaded again.`))) return;
    busy = true;
    Object.assign(outcome, { hidden: false, className: "notice", textContent: `${action === "load" ? "Loading" : "Unloading"}…` });
    try {
      await control(name, action);
      [outcome.textContent, shown] = [action === "load" ? "Loaded." : "Unloaded.", ""];
    } catch (error) {
      Object.assign(outcome, { className: "fault", textContent: error.message });
    }
    busy = false;
    refresh();
  }

  async function showDetails(state, key) {
    shown = key;
    try {
      const [metadata, described] = await Promise.all([ask(modelPath(name, version)), describe(name, version)]);
      if (shown !== key) return;
      const { config } = described;
      about.textContent = facts(config);
      drawing = config.ensemble_scheduling && graph(config);
      update(state);
      details.replaceChildren(
        drawing ? section("Steps", "Mean time in each step's model, over all of its callers", html("div", { class: "scroll" }, drawing.element)) : "",
        section("Try a request", "", form({ name, version, metadata, ...described }, leaving)),
        html("details", { class: "card" }, html("summary", {}, "The completed config"),
          html("pre", { tabindex: 0 }, JSON.stringify(config, null, 2))));
    } catch (error) {
      details.replaceChildren(html("p", { class: "fault" }, error.message));
      if (error.status !== 403) shown = "";
    }
  }

  function update(state) {
    const model = state.models.get(name) ?? { state: "not found", versions: [], serving: [] };
    const serving = version ? model.serving.includes(version) : model.serving.length > 0;
    const totals = state.totals(name, version);
    redraw(status, [model.state, totals?.requests, totals?.failures], () => [
      badge(model.state),
      totals && html("span", { class: "soft" }, `${number(totals.requests)} answered, ${number(totals.failures)} failed`),
    ]);
    const may = state.mayControl && state.models.has(name);
    redraw(buttons, [may, model.serving], () => may && [
      html("button", { onclick: () => act("load"), "data-focus": "load" }, model.serving.length ? "Reload" : "Load"),
      model.serving.length > 0 && html("button", { onclick: () => act("unload"), "data-focus": "load" }, "Unload"),
    ]);
    const numbered = model.versions.filter((each) => each.version);
    redraw(versions, numbered, () => (numbered.length > 1 || version) && [{ version: "" }, ...numbered].map((each) =>
      html("a", { href: link(name, each.version), "aria-current": each.version === version && "page", "data-focus": `v${each.version}` },
        each.version ? `Version ${each.version}${each.state === "ready" ? "" : `, ${each.state}`}` : "All versions")));
    const reasons = [...new Set(model.versions.map((each) => each.reason).filter(Boolean))];
    redraw(faults, reasons, () => reasons.map((reason) => html("p", { class: "fault" }, reason)));
    plots.replaceChildren(...(serving ? charts(state.series(name, version), state.recent(name, version), Boolean(drawing)) : []));
    const key = serving ? version || model.serving.at(-1) : "none";
    if (key !== shown && serving) showDetails(state, key);
    else if (!serving) [shown, drawing, about.textContent, details.textContent] = [key, null, "", ""];
    drawing?.update(state);
  }

  const heading = html("header", { class: "heading" }, html("div", {}, html("div", { class: "title" }, html("h1", {}, name), status), about), buttons);
  return { title: name, element: html("div", {}, heading, versions, outcome, faults, plots, details), update };
}

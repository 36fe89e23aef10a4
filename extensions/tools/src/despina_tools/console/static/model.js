// One model's page.

import { ask, control, explain, modelPath, send } from "./api.js";
import { charts } from "./charts.js";
import { badge, breakable, html, link, number, redraw } from "./dom.js";
import { form } from "./form.js";
import { graph } from "./graph.js";
import { inputsOf, outputsOf, signature } from "./signature.js";

// Another client may load the model at any time, so its description is read again this often.
const DESCRIBE_MILLISECONDS = 3000;

// An ensemble has the labels and the state of its steps.
async function describe(name, version) {
  const config = await ask(`${modelPath(name, version)}/config`);
  const labelled = new Set(config.output.filter((entry) => entry.label_filename).map((entry) => entry.name));
  const metadata = await ask(modelPath(name, version));
  for (const output of Object.keys(metadata.properties?.labels ?? {})) labelled.add(output);
  let stateful = "sequence_batching" in config;
  for (const step of config.ensemble_scheduling?.step ?? []) {
    const member = await describe(step.model_name, step.model_version > 0 ? step.model_version : "");
    stateful ||= member.stateful;
    for (const [inner, outer] of Object.entries(step.output_map)) if (member.labelled.has(inner)) labelled.add(outer);
  }
  return { config, metadata, labelled, stateful };
}

// The loaded ensembles that stop with this model, also through another ensemble.
async function dependents(name, state) {
  const others = [...state.models.values()].filter((model) => model.serving.length && model.name !== name);
  const configs = await Promise.all(others.map((model) => ask(`${modelPath(model.name)}/config`).catch(() => ({}))));
  const stopped = new Set([name]);
  for (const each of stopped) {
    configs.forEach((config, index) => {
      if (config.ensemble_scheduling?.step.some((step) => step.model_name === each)) stopped.add(others[index].name);
    });
  }
  return [...stopped].slice(1);
}

function rolloutInWords({ live, staged, previous, share, mirror, mirrored, kept, warning }) {
  const percent = (part) => `${number(part * 100)}%`;
  return [
    `Rollout: version ${live} is live.`,
    staged && `Version ${staged} is staged, and answers ${share ? `${percent(share)} of the requests` : "only requests that name it"}.`,
    mirror > 0 && `It gets a copy of ${percent(mirror)} of the live one's: ${mirrored.sent} sent, ${mirrored.failed} failed, ${mirrored.skipped} skipped.`,
    previous && `Version ${previous} was live before.`,
    kept === "memory" && "This is not saved, and ends when the server stops.",
    warning && `Warning: ${warning}.`,
  ].filter(Boolean).join(" ");
}

function facts({ config, metadata }) {
  const instances = config.instance_group.map((group) =>
    `${group.count * (group.gpus.length || 1)} on the ${group.kind.replace("KIND_", "").replace("MODEL", "model's devices")}`);
  const scheduler = ["dynamic_batching", "sequence_batching"].find((each) => each in config);
  return [
    config.backend || config.platform,
    metadata.properties?.task,
    config.max_batch_size > 0 && `up to ${config.max_batch_size} rows`,
    scheduler?.replace("_", " "),
    config.model_transaction_policy?.decoupled && "streams",
    instances.length > 0 && `instances: ${instances.join(", ")}`,
  ].filter(Boolean).join(" · ");
}

const section = (title, aside, ...content) =>
  html("section", { class: "card" }, html("header", {}, html("h2", {}, title), html("span", { class: "soft" }, aside)), content);

const ABSENT = {
  idle: "The server unloaded it while it was not in use. Its next request loads it again.",
  "not found": "The server has no such model or version. Check the address, or choose one from the list.",
};

export function modelPage(name, version, refresh, leaving) {
  const [status, buttons, versions, notes, steps, trial, settings] = ["status", "buttons", "versions", "faults", "details", "details", "details"].map(
    (kind) => html("div", { class: kind }));
  const about = html("p", { class: "soft" });
  const plots = html("div", { class: "charts" });
  const outcome = html("p", { role: "status", hidden: true });
  let [state, described, rollout, drawing, trouble] = [null, null, null, null, ""];
  let [busy, describing, describedAt, outcomeOf] = [false, false, -Infinity, null];

  const serves = () => Boolean(state.totals(name, version));
  const situation = () => JSON.stringify([state.models.get(name)?.versions, described?.config]);

  async function mayUnload() {
    const ensembles = await dependents(name, state);
    const also = ensembles.length ? ` It is a step of ${ensembles.join(", ")}, which will stop too.` : "";
    return confirm(`Unload ${name}?${also} Requests will fail until it is loaded again.`);
  }

  // A model that loads on demand says that it is ready, and a call for its metadata loads it in any mode.
  async function load() {
    const onDemand = !serves() && (await send(`${modelPath(name)}/ready`).then(() => true, () => false));
    await (onDemand && !state.models.get(name).serving.length ? send(modelPath(name)) : control(name, "load"));
  }

  async function act(action) {
    if (busy) return;
    busy = true;
    if (action === "load" || (await mayUnload())) {
      outcomeOf = null;
      Object.assign(outcome, { hidden: false, className: "notice", textContent: `${action === "load" ? "Loading" : "Unloading"}…` });
      try {
        await (action === "load" ? load() : control(name, action));
        outcome.textContent = action === "load" ? "Loaded." : "Unloaded.";
      } catch (error) {
        Object.assign(outcome, { className: "fault", textContent: explain(error) });
      }
      await refresh();
      if (serves()) await readDescription();
      outcomeOf = situation();
    }
    busy = false;
  }

  async function readDescription() {
    describing = true;
    try {
      const staging = state.mayControl ? ask(`/repository${modelPath(name)}/rollout`).catch(() => null) : null;
      [described, rollout, trouble] = [await describe(name, version), await staging, ""];
    } catch (error) {
      // If the server does not answer, the top of the page says so.
      trouble = error.status ? error.message : "";
    }
    [describing, describedAt] = [false, performance.now()];
    draw();
  }

  // Each part is rebuilt only if what it shows has changed, so an answer outlasts a reload that leaves the fields alone.
  function drawDetails() {
    const { config, metadata, labelled, stateful } = described ?? {};
    about.textContent = described ? facts(described) : "";
    redraw(steps, config ?? null, () => (drawing = config?.ensemble_scheduling && graph(config)) &&
      section("Steps", "Mean time in each step's model, over all of its callers", html("div", { class: "scroll" }, drawing.element)));
    const plain = metadata?.properties?.plain;
    const shape = described && {
      inputs: inputsOf(metadata, config), outputs: outputsOf(metadata, config, labelled), sole: plain?.answer,
      streams: Boolean(config.model_transaction_policy?.decoupled), stateful,
    };
    redraw(trial, [shape, plain?.description], () => shape && [
      section("Inputs and outputs", plain?.description ?? "", signature(shape.inputs, shape.outputs)),
      section("Try a request", "", form({ name, version, ...shape }, leaving)),
    ]);
    redraw(settings, config ?? null, () => config &&
      html("details", { class: "card" }, html("summary", {}, "The completed config"), html("pre", { tabindex: 0 }, JSON.stringify(config, null, 2))));
    drawing?.update(state);
  }

  function draw() {
    if (!serves()) [described, rollout, trouble, describedAt] = [null, null, "", -Infinity];
    const model = state.models.get(name) ?? { state: "not found", versions: [], serving: [] };
    const shown = version ? (model.versions.find((each) => each.version === version)?.state ?? "not found") : model.state;
    const totals = state.totals(name, version);
    redraw(status, [shown, totals?.requests, totals?.failures], () => [
      badge(shown),
      totals && html("span", { class: "soft" }, `${number(totals.requests)} answered, ${number(totals.failures)} failed`),
    ]);
    const may = state.mayControl && state.models.has(name) && shown !== "not found";
    redraw(buttons, [may, model.state], () => may && [
      html("button", { onclick: () => act("load"), "data-focus": "load" }, model.serving.length ? "Reload" : "Load"),
      ["ready", "failed", "loading"].includes(model.state) && html("button", { onclick: () => act("unload"), "data-focus": "load" }, "Unload"),
    ]);
    const rolling = rollout && rollout.kept !== "none" ? rollout : null;
    const role = (each) =>
      (each.state !== "ready" ? each.state : ["live", "staged"].find((word) => String(rolling?.[word]) === each.version));
    const numbered = model.versions.filter((each) => each.version).map((each) => [each.version, role(each)]);
    redraw(versions, numbered, () => (numbered.length > 1 || version) && [[""], ...numbered].map(([each, word]) =>
      html("a", { href: link(name, each), "aria-current": each === version && "page", "data-focus": `v${each}` },
        each ? `Version ${each}${word ? `, ${word}` : ""}` : "All versions")));
    // A message about a load or an unload holds only until the model changes again.
    if (outcomeOf !== null && outcomeOf !== situation()) [outcome.hidden, outcomeOf] = [true, null];
    const faults = [...new Set([...model.versions.map((each) => each.reason), trouble].filter(Boolean))];
    const unseen = shown === "not found" && !state.mayControl && "This key sees only the models that are loaded.";
    const notices = [ABSENT[shown], unseen, rolling && rolloutInWords(rolling)].filter(Boolean);
    redraw(notes, [faults, notices], () =>
      [faults.map((text) => html("p", { class: "fault" }, text)), notices.map((text) => html("p", { class: "notice" }, text))]);
    drawDetails();
    plots.replaceChildren(...(serves()
      ? charts(state.series(name, version), state.recent(name, version), state.lastMinute(name, version), Boolean(drawing))
      : []));
  }

  function update(latest) {
    state = latest;
    draw();
    if (serves() && !describing && performance.now() - describedAt > DESCRIBE_MILLISECONDS) readDescription();
  }

  const title = html("div", { class: "title" }, html("h1", {}, breakable(name)), status);
  const heading = html("header", { class: "heading" }, html("div", {}, title, about), buttons);
  return { title: name, element: html("div", {}, heading, versions, outcome, notes, plots, steps, trial, settings), update };
}

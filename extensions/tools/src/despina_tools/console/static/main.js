// Chooses the page, and keeps it fresh.

import { ask, explain, key } from "./api.js";
import { html, link, redraw, tone } from "./dom.js";
import { drafts } from "./drafts.js";
import { modelPage } from "./model.js";
import { keyPage, overviewPage } from "./overview.js";
import { State } from "./state.js";

const POLL_MILLISECONDS = 1000;
const [content, list, jump, trouble, server, forget, skip] = ["content", "models", "jump", "trouble", "server", "forget", "skip"].map(
  (id) => document.getElementById(id));

let state = new State();
let [page, current, known] = [null, null, false];
let leaving = new AbortController();
let turn = Promise.resolve();

function show(make, focus) {
  leaving.abort();
  leaving = new AbortController();
  page = make(leaving.signal);
  document.title = `${page.title} · Despina`;
  content.replaceChildren(page.element);
  if (focus || page.focus) (page.focus ?? content).focus();
  forget.hidden = !key.get();
  draw();
}

function route(focus) {
  const [, name, version = ""] = /^#\/models\/([^/]+)(?:\/(\d+))?$/.exec(location.hash) ?? [];
  try {
    current = name && decodeURIComponent(name);
  } catch {
    current = null;
  }
  show((signal) => (current ? modelPage(current, version, () => refresh(true), signal) : overviewPage()), focus);
}

function askForKey(complaint) {
  key.forget();
  [state, known, server.textContent, trouble.hidden] = [new State(), false, "", true];
  show(() => keyPage(complaint, (value) => {
    key.set(value);
    route(true);
    refresh(true);
  }));
}

function draw() {
  const models = [...state.models.values()].map((model) => [model.name, model.state]);
  const item = (href, chosen, ...label) => html("li", {}, html("a", { href, "aria-current": chosen && "page", "data-focus": href }, label));
  redraw(list, [models, current, known], () => known && [
    item("#/", !current, "All models"),
    models.map(([name, status]) =>
      item(link(name), name === current, html("i", { class: tone(status), "aria-hidden": "true" }), html("span", {}, name),
        status !== "ready" && html("small", {}, status))),
  ]);
  // On a phone, this takes the list's place.
  jump.hidden = !known;
  redraw(jump, [models, current], () => [
    html("option", { value: "#/" }, "All models"),
    models.map(([name, status]) =>
      html("option", { value: link(name), selected: name === current }, status === "ready" ? name : `${name} (${status})`)),
  ]);
  if (known) page.update(state);
}

// One at a time, so that answers are taken in order.
function refresh(everything = false) {
  return (turn = turn.then(async () => {
    const asked = state;
    if (page.locked) return;
    try {
      await state.refresh(everything);
      if (asked !== state) return;
      if (!known) ask("").then(({ version }) => (server.textContent = `Version ${version}`), () => {});
      known = trouble.hidden = true;
      draw();
    } catch (error) {
      if (error.status === 401) return askForKey(key.get() && "That key is not valid.");
      const text = error.status ? error.message : `${explain(error)}${known ? " These figures are old." : ""} This page keeps trying.`;
      redraw(trouble, text, () => text);
      trouble.hidden = false;
    }
  }));
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("hashchange", () => page.locked || route(true));
jump.addEventListener("change", () => (location.hash = jump.value));
forget.addEventListener("click", () => {
  drafts.clear();
  askForKey(null);
});
skip.addEventListener("click", () => content.focus());
route(false);
poll();

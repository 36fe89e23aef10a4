// A form that calls a model's predict route, with the answer and the same call as code.

import { answerView, showStream } from "./answer.js";
import { address, explain, key, modelPath, send } from "./api.js";
import { copyButton, html, number } from "./dom.js";
import { inputField } from "./fields.js";
import { write } from "./json.js";
import { curl, python } from "./snippets.js";
import { json, lines, valueOf } from "./values.js";

const LONGEST_SNIPPET = 20000;

function sequenceFields() {
  const id = html("input", { type: "text", value: "1", size: 8 });
  const [start, end] = [true, false].map((checked) => html("input", { type: "checkbox", checked }));
  return {
    element: html("div", { class: "extras" },
      html("label", {}, "Sequence ", id), html("label", {}, start, " Start"), html("label", {}, end, " End")),
    query: () => `?${new URLSearchParams({ sequence_id: id.value, sequence_start: start.checked, sequence_end: end.checked })}`,
    // The next request goes on with the sequence, or starts another if this one ended it.
    sent: () => ([start.checked, end.checked] = [end.checked, false]),
  };
}

// In two kinds of model, each line of one field is a row: a reranker's documents, and the numbers of an only input.
function withRows(inputs, streams) {
  const isText = (name) => inputs.some((input) => input.name === name && input.kind === "text" && !input.dims.length);
  if (streams) return inputs;
  if (isText("query") && isText("document")) {
    const documents = { rows: true, takesFile: false, title: "documents", words: "one on each line", hint: "Dogs bark.\nCats purr." };
    return inputs.map((input) => (input.name === "document" ? { ...input, ...documents } : input));
  }
  const [only] = inputs;
  const numbers = inputs.length === 1 && only.datatype !== "BYTES" && !only.choices && !only.feature;
  return numbers && only.dims.length <= 1 && !only.dims.includes(-1) ? [{ ...only, rows: true }] : inputs;
}

function bodyOf(fields) {
  const row = (spread, line) => Object.fromEntries(fields
    .map((field) => [field.name, field.file() || valueOf(field, field === spread ? line : field.text())])
    .filter(([, value]) => value !== undefined));
  const spread = fields.find((field) => field.rows);
  const texts = spread ? lines(spread.text()) : [];
  if (spread?.kind === "text") {
    if (!texts.length) throw new Error("Enter the documents, one on each line.");
    return { body: texts.map((line) => row(spread, line)), documents: texts };
  }
  // JSON may spread one row over several lines.
  const several = texts.length > 1 && texts.every((line) => line.includes("[") === line.includes("]"));
  return { body: several ? texts.map((line) => row(spread, line)) : row() };
}

export function form({ name, version, inputs, outputs, sole, streams, stateful }, leaving) {
  const draft = (part) => JSON.stringify([name, part]);
  const fields = withRows(inputs, streams).map((input, index) => inputField(input, `input-${index}`, draft(input.name), showCode));
  const asJson = html("input", { type: "checkbox", onchange: switchMode });
  const bodyField = { name: "The body", kind: "json", datatype: "BYTES", dims: [], plain: {}, words: "one row, or a list of rows" };
  const raw = inputField(bodyField, "body", draft(null), showCode);
  const named = html("div", { class: "fields" }, fields.map((field) => field.element),
    fields.some((field) => field.rows && field.kind !== "text") && html("small", { class: "field" }, "Each line is a row."));
  const sequence = stateful && sequenceFields();
  const answer = html("div", { class: "answer" }, html("p", { class: "soft" }, "The answer appears here."));
  const code = html("div", { class: "snippets" });
  const call = html("details", { class: "call", ontoggle: showCode }, html("summary", {}, "The same call in curl and Python"), code);
  const status = html("span", { class: "soft", role: "status" });
  let running = new AbortController();
  const stop = html("button", { type: "button", hidden: true, onclick: () => running.abort() }, "Stop");
  raw.element.hidden = true;

  function request() {
    const path = `${modelPath(name, version)}/predict${sequence ? sequence.query() : ""}`;
    const content = asJson.checked ? { body: json(raw.text(), raw.name) } : bodyOf(fields);
    return { path, url: address(path), streams, keyed: Boolean(key.get()), ...content };
  }

  function switchMode() {
    [named.hidden, raw.element.hidden] = [asJson.checked, !asJson.checked];
    try {
      raw.element.querySelector("textarea").value ||= write(bodyOf(fields).body);
    } catch {
      // The fields are not filled in yet, so the body starts empty.
    }
    showCode();
  }

  function showCode() {
    if (!call.open) return;
    try {
      const current = request();
      code.replaceChildren(...[["curl", curl(current)], ["Python", python(current)]].map(([title, text]) =>
        html("div", { "data-language": title }, html("div", { class: "caption" }, html("h3", {}, title), copyButton(title, () => text)),
          html("pre", { tabindex: 0 }, text.length > LONGEST_SNIPPET ? `${text.slice(0, LONGEST_SNIPPET)}\n… Copy takes all of it.` : text))));
    } catch (error) {
      code.replaceChildren(html("p", { class: "soft" }, error.message));
    }
  }

  async function exchange(signal) {
    await Promise.all(fields.map((field) => field.ready()));
    const current = request();
    // Plain JSON would have null for NaN and the infinities.
    const response = await send(`${current.path}${current.path.includes("?") ? "&" : "?"}nan=text`, { body: write(current.body), signal });
    if (streams) await showStream(response, outputs, sole, answer);
    else answer.append(html("div", { class: "outputs" }, answerView(await response.text(), current, outputs, sole)));
  }

  async function submit(event) {
    event.preventDefault();
    running.abort();
    const mine = (running = new AbortController());
    const started = performance.now();
    answer.replaceChildren();
    [status.textContent, stop.hidden] = ["Waiting…", false];
    let outcome = "Stopped";
    try {
      await exchange(AbortSignal.any([mine.signal, leaving]));
      outcome = `Answered in ${number(performance.now() - started)} ms`;
      if (sequence) sequence.sent();
      showCode();
    } catch (error) {
      if (!mine.signal.aborted) {
        answer.append(html("p", { class: "fault", role: "alert" }, explain(error)));
        outcome = "";
      }
    }
    if (running === mine) [status.textContent, stop.hidden] = [outcome, true];
  }

  const shortcut = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit(event);
  return html("div", { class: "trial" },
    html("form", { onsubmit: submit, onkeydown: shortcut, oninput: showCode }, named, raw.element, sequence && sequence.element,
      html("div", { class: "extras" },
        html("button", { class: "primary", title: "Ctrl+Enter" }, "Send"), stop, html("label", {}, asJson, " Write JSON"), status)),
    answer, call);
}

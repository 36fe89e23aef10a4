// Shows an answer of the predict route, whole.

import { breakable, copyButton, html } from "./dom.js";
import { Digits, isObject, parse, write } from "./json.js";

// Past this many, rows and labels are shown as text, which a browser lays out much faster.
const MOST_DRAWN = 2000;

const isRanking = (value) => Array.isArray(value) && value.length > 0 && value.length <= MOST_DRAWN &&
  value.every((each) => isObject(each) && typeof each.label === "string" && "score" in each && Object.keys(each).length === 2);

function ranking(items) {
  const scores = items.map(({ score }) => Number(String(score))).map((score) => (Number.isFinite(score) ? score : 0));
  const [min, max] = [Math.min(0, ...scores), Math.max(1, ...scores)];
  return html("ol", { class: "classes", tabindex: 0 }, items.map(({ label, score }, index) =>
    html("li", {}, html("span", {}, label), html("meter", { value: scores[index], min, max, "aria-hidden": "true" }),
      html("span", { title: String(score) }, score instanceof Digits ? String(Number(scores[index].toPrecision(4))) : write(score, bare)))));
}

// Among numbers, a string is NaN or an infinity.
const bare = (value) => (typeof value === "string" ? value : undefined);

function text(value, special) {
  if (typeof value === "string") return value;
  if (!Array.isArray(value) || !value.length) return write(value, special);
  if (!special && value.every((each) => typeof each === "string")) return value.join("\n");
  return value.map((each) => write(each, special)).join(value.some((each) => Array.isArray(each) || isObject(each)) ? "\n" : ", ");
}

function view(value, { kind, labelled }) {
  if (isRanking(value)) return ranking(value);
  if (labelled && Array.isArray(value) && value.every(isRanking)) return value.map(ranking);
  if (typeof value === "string" && value.startsWith("data:")) {
    if (kind === "image") return html("img", { src: value, alt: "The picture in the answer" });
    if (kind === "audio") return html("audio", { src: value, controls: true });
    if (kind === "file") return html("p", {}, html("a", { href: value, download: "answer" }, "Save the file"));
  }
  return html("pre", { tabindex: 0 }, text(value, kind === "number" ? bare : undefined));
}

const block = (name, copied, content) =>
  html("div", { class: "output" }, html("div", { class: "caption" }, html("h3", {}, breakable(name)), copyButton(name, copied)), content);

// A model may name one output whose value is itself the answer.
const entries = (row, outputs, sole) => outputs.flatMap((output) =>
  (sole ? (output.name === sole ? [[output, row]] : []) : Object.hasOwn(row, output.name) ? [[output, row[output.name]]] : []));

export function answerView(source, request, outputs, sole) {
  const answer = parse(source);
  const blocks = (row) => entries(row, outputs, sole).map(([output, value]) =>
    block(output.name, () => (typeof value === "string" ? value : write(value)), view(value, output)));
  const whole = html("div", { class: "caption" }, html("span", { class: "soft" }, "The whole answer, as JSON"), copyButton("the whole answer", () => source));
  if (!Array.isArray(request.body) || !Array.isArray(answer)) return [...blocks(answer), whole];
  if (answer.length > MOST_DRAWN) return [html("pre", { tabindex: 0 }, text(answer)), whole];
  const scores = request.documents ? answer.map((row) => (sole ? row : row.score)) : [];
  if (scores.length && scores.every((score) => score instanceof Digits)) {
    const ranked = scores.map((score, index) => ({ label: request.documents[index], score })).sort((a, b) => Number(b.score) - Number(a.score));
    const cut = answer.filter((row) => row.truncated === true).length;
    return [html("h3", {}, "Documents, best first"), ranking(ranked), cut ? html("small", {}, `${cut} of them were cut to the model's limit.`) : "", whole];
  }
  return [...answer.map((row, index) => html("div", { class: "row" }, html("small", {}, `Row ${index}`), blocks(row))), whole];
}

export async function showStream(response, outputs, sole, target) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const panes = new Map();
  for (let rest = "", failed = false, chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      failed ||= line.startsWith("event: error");
      if (!line.startsWith("data:")) continue;
      const event = parse(line.slice(5));
      if (failed) throw new Error(event.error);
      for (const [{ name, kind }, value] of entries(event, outputs, sole).filter(([, each]) => each !== null)) {
        if (!panes.has(name)) {
          panes.set(name, html("pre", { tabindex: 0 }));
          target.append(block(name, () => panes.get(name).textContent, panes.get(name)));
        }
        const pieces = [value].flat();
        const isText = kind !== "number" && pieces.every((each) => typeof each === "string");
        panes.get(name).append(isText ? pieces.join("") : `${text(value, kind === "number" ? bare : undefined)}\n`);
      }
    }
  }
}

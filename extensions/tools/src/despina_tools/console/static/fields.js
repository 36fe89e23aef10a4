// One field of the form. It holds text or a file, and shows only the one that will be sent.

import { breakable, html } from "./dom.js";
import { drafts } from "./drafts.js";
import { Upload, write } from "./json.js";
import { inWords } from "./signature.js";
import { count, meansZeros } from "./values.js";

function example(field) {
  const { plain, kind, dims } = field;
  if (field.optional || field.feature || meansZeros(field) || plain.example === undefined) return "";
  return kind === "text" ? [plain.example].flat(dims.length).join("\n") : write(plain.example);
}

function hint(field) {
  if (field.hint) return field.hint;
  if (field.plain.schema?.default !== undefined) return `${write(field.plain.schema.default)} by default`;
  if (field.kind === "json" || field.coded) return "JSON";
  if (field.kind === "text") return field.dims.length ? "One on each line" : "";
  if (meansZeros(field)) return "Leave it empty to send zeros";
  if (field.feature) return field.kind === "number" ? "missing" : "";
  const samples = { boolean: ["true", "false"], integer: ["7", "12"], number: ["2.5", "40"] }[field.kind];
  const length = field.dims.includes(-1) ? 3 : count(field.dims);
  return `Such as ${Array.from({ length }, (_, index) => samples[index % 2]).join(" ")}`;
}

function control(field, id) {
  const choices = field.choices ?? (field.kind === "boolean" && !field.dims.length && [false, true]);
  if (choices) {
    const blank = (field.optional || field.feature) && html("option", { value: "" }, field.optional ? "default" : "missing");
    return html("select", { id }, choices.map((choice) => html("option", { value: String(choice) }, String(choice))), blank);
  }
  const attributes = { id, placeholder: hint(field), spellcheck: "false" };
  const oneLine = field.feature || (!field.dims.length && field.datatype !== "BYTES" && !field.rows);
  return oneLine ? html("input", { type: "text", ...attributes }) : html("textarea", { rows: 3, ...attributes });
}

function preview({ name, url }) {
  const hide = (event) => event.target.remove();
  if (url.startsWith("data:image/")) return html("img", { src: url, alt: `Preview of ${name}`, onerror: hide });
  return url.startsWith("data:audio/") && html("audio", { src: url, controls: true, onerror: hide });
}

const dataUrl = (file) => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
  reader.readAsDataURL(file);
});

// `draft` names its entry in `drafts`. `changed` is called when a file has been read or removed.
export function inputField(field, id, draft, changed) {
  const onlyFile = field.plain.encoding === "file";
  const entry = onlyFile ? null : control(field, id);
  const accept = field.plain.media_type ?? (field.datatype !== "BYTES" && field.dims.length > 1 && "image/*");
  const chooser = field.takesFile && html("input", { type: "file", id: onlyFile && id, accept, onchange: choose });
  const offer = chooser && html("div", { class: "extras" }, onlyFile ? chooser : html("label", {}, "Or a file ", chooser));
  const chosen = html("div");
  let file = (chooser && drafts.get(`${draft} file`)) || null;
  let reading = Promise.resolve();

  function show() {
    if (entry) entry.hidden = Boolean(file);
    if (offer) offer.hidden = Boolean(file);
    const remove = html("button", { type: "button", class: "small", onclick: () => keep(null) }, "Remove");
    chosen.replaceChildren(file ? html("div", {}, preview(file), html("div", { class: "extras" }, file.name, remove)) : "");
  }

  function keep(value) {
    drafts.set(`${draft} file`, (file = value));
    chooser.value = "";
    show();
    (file ? chosen.querySelector("button") : (entry ?? chooser)).focus();
    changed();
  }

  function choose() {
    const [picked] = chooser.files;
    const unreadable = () => chosen.replaceChildren(html("p", { class: "fault" }, `${picked.name} cannot be read. Choose it again.`));
    if (picked) reading = dataUrl(picked).then((url) => keep({ name: picked.name, url }), unreadable);
  }

  if (entry) {
    entry.value = drafts.get(draft) ?? example(field);
    if (entry.selectedIndex < 0 || (entry.options && !field.optional && drafts.get(draft) === null)) entry.selectedIndex = 0;
    entry.addEventListener("input", () => drafts.set(draft, entry.value));
  }
  show();
  const label = html("label", { for: id }, breakable(field.title ?? field.name), " ", !field.feature && html("small", {}, field.words ?? inWords(field)));
  return {
    ...field,
    element: html("div", { class: field.feature ? "field short" : "field" }, label, entry, offer, chosen),
    ready: () => reading,
    text: () => entry?.value ?? "",
    file: () => file && new Upload(file),
  };
}

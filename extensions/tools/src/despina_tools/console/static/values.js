// From what was typed in a field to its value in a request.

import { Digits, parse } from "./json.js";

const NUMBER = /^(-?)(\d*)(?:\.(\d*))?([eE][+-]?\d+)?$/;
// A decimal comma, or commas or points between thousands.
const AMBIGUOUS = /^[-+\u2212]?(\d+,\d+|\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?|\d{1,3}(\.\d{3})+,\d+)$/;
const MOST_ZEROS = 2 ** 22;

export const count = (dims) => dims.reduce((product, size) => product * Math.abs(size), 1);

function element(word, { name, kind }) {
  const text = word.replace(/^\+/, "").replace("\u2212", "-");
  if (kind === "boolean" && /^(true|false|0|1)$/i.test(text)) return /^(true|1)$/i.test(text);
  if (kind === "number" && /^(nan|null)$/i.test(text)) return null;
  const [, sign, whole, fraction, exponent = ""] = NUMBER.exec(text) ?? [];
  if (kind === "boolean" || !(whole || fraction)) {
    throw new Error(`“${word.slice(0, 40)}” in ${name} is not ${kind === "boolean" ? "true or false" : "a number"}.`);
  }
  return new Digits(`${sign}${whole.replace(/^0+/, "") || 0}${fraction ? `.${fraction}` : ""}${exponent}`);
}

function elements(text, field) {
  const unclear = field.kind !== "boolean" && text.split(/[\s;]+/).map((word) => word.replace(/,$/, "")).find((word) => AMBIGUOUS.test(word));
  if (unclear) {
    throw new Error(`“${unclear.slice(0, 40)}” in ${field.name} could be one number or several. ` +
      "Write one number like 36.6 or 1000, and put a space between numbers.");
  }
  return text.split(/[\s,;]+/).filter(Boolean).map((word) => element(word, field));
}

// The last variable size takes what the fixed ones leave.
function shaped(values, { name, dims }) {
  const [fixed, free] = [count(dims), dims.lastIndexOf(-1)];
  if (free < 0 ? values.length !== fixed : values.length % fixed) {
    throw new Error(`${name} takes ${free < 0 ? "" : "a multiple of "}${fixed} value${fixed === 1 ? "" : "s"}, and has ${values.length}.`);
  }
  const sizes = dims.map((size, index) => (index === free ? values.length / fixed : Math.abs(size)));
  const group = (items, size) => Array.from({ length: items.length / size }, (_, at) => items.slice(at * size, (at + 1) * size));
  return values.length ? sizes.reduceRight(group, values)[0] : [];
}

export function json(text, name) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${name} is not JSON: ${error.message}`);
  }
}

export const lines = (text) => text.split("\n").filter((line) => line.trim());

// Nobody types a large tensor, so an empty field stands for zeros.
export const meansZeros = (field) => field.datatype !== "BYTES" && !field.optional && count(field.dims) > 16;

// Undefined for an optional field that was left empty.
export function valueOf(field, text) {
  const { name, kind, dims, datatype } = field;
  const empty = !text.trim();
  if (field.optional && (kind === "text" ? !text : empty)) return undefined;
  if (field.choices) return field.choices.find((choice) => String(choice) === text) ?? null;
  if (field.plain.encoding === "file") throw new Error(`Choose a file for ${name}.`);
  if (kind === "text") return dims.length ? shaped(lines(text), field) : text;
  if (empty && field.feature && kind === "number") return null;
  if (empty && meansZeros(field)) {
    if (count(dims) > MOST_ZEROS) throw new Error(`${name} is too large to send from this page. Use “despina infer”.`);
    return shaped(Array(count(dims)).fill(element("0", field)), field);
  }
  if (empty) throw new Error(`${name} is empty. Enter its value.`);
  return datatype === "BYTES" || text.trim().startsWith("[") ? json(text, name) : shaped(elements(text, field), field);
}

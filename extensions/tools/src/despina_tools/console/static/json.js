// JSON whose numbers stay as they were written, so that 64-bit integers keep every digit.

export class Digits {
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

export class Upload {
  constructor({ name, url }) {
    Object.assign(this, { name, url });
  }
}

export const isObject = (value) => value !== null && Object.getPrototypeOf(value) === Object.prototype;

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?|-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?/g;

// Each value passes through JSON.parse as a string, whose first letter says what it was.
export function parse(text) {
  JSON.parse(text); // Its error has the position in the text as it was given.
  const marked = text.replace(TOKEN, (token, isKey) => (isKey ? token : token[0] === '"' ? `"s${token.slice(1)}` : `"n${token}"`));
  return JSON.parse(marked, (_, value) => (typeof value !== "string" ? value : value[0] === "s" ? value.slice(1) : new Digits(value.slice(1))));
}

// `special` may give another spelling for a value.
export function write(value, special = () => undefined) {
  const spelt = special(value);
  if (spelt !== undefined) return spelt;
  if (value instanceof Digits) return value.text;
  if (Array.isArray(value)) return `[${value.map((each) => write(each, special)).join(", ")}]`;
  if (!isObject(value)) return JSON.stringify(value instanceof Upload ? value.url : value);
  return `{${Object.entries(value).map(([name, each]) => `${JSON.stringify(name)}: ${write(each, special)}`).join(", ")}}`;
}

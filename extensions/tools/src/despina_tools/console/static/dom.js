// Builds elements. A string only ever becomes a text node or an attribute's value, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const drawn = new WeakMap();

// Redraws only when `data` has changed, so that focus and selected text outlast a refresh.
export function redraw(element, data, build) {
  const key = JSON.stringify(data);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.focus;
  element.replaceChildren(...[build()].flat(Infinity).filter(Boolean));
  if (focused) [...element.querySelectorAll("[data-focus]")].find((each) => each.dataset.focus === focused)?.focus();
}

export function number(value) {
  if (!Number.isFinite(value)) return "–";
  const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en-US", digits);
}

// A long name may wrap after its separators, and not within a word.
export const breakable = (name) => name.split(/(?<=[_./])/).flatMap((part, index) => (index ? [html("wbr"), part] : part));

export function copyButton(what, text) {
  async function copy() {
    try {
      await navigator.clipboard.writeText(text());
      button.textContent = "Copied";
    } catch {
      // A page on plain HTTP has no clipboard API, unless it is on localhost.
      addEventListener("copy", (event) => {
        event.clipboardData.setData("text/plain", text());
        event.preventDefault();
      }, { once: true });
      button.textContent = document.execCommand("copy") ? "Copied" : "Select the text to copy it";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
  const button = html("button", { type: "button", class: "small", "aria-label": `Copy ${what}`, onclick: copy }, "Copy");
  return button;
}

export const link = (name, version = "") => `#/models/${encodeURIComponent(name)}${version && `/${version}`}`;

export const badge = (state) => html("span", { class: `badge ${tone(state)}` }, state);

export const tone = (state) =>
  ({ ready: "good", failed: "bad", unavailable: "bad", loading: "busy", unloading: "busy" })[state] ?? "idle";

// Gives each route at /docs a form that sends it. Text only ever becomes a text node or a field's value.

const STORED = "despina-key"; // The console keeps the key under the same name.
const LONGEST_EXAMPLE = 4096;
const [key, model, models] = ["key", "model", "models"].map((id) => document.getElementById(id));

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function call(path, method = "GET", body = undefined, signal = undefined) {
  const headers = body === undefined ? {} : { "content-type": "application/json" };
  if (key.value.trim()) headers.authorization = `Bearer ${key.value.trim()}`;
  // Relative, so that it works under a proxy's prefix.
  return fetch(`./${path.replace(/^\/+/, "")}`, { method, headers, body, signal, cache: "no-store" });
}

const read = (path) => call(path).then((response) => (response.ok ? response.json() : null)).catch(() => null);

// The description names the loaded models, if the key may see them.
let api;

async function describe() {
  const paths = (await read("/openapi.json"))?.paths ?? {};
  const names = Object.keys(paths).flatMap((path) => /^\/v2\/models\/([^/{]+)\/predict$/.exec(path)?.[1] ?? []).map(decodeURIComponent);
  models.replaceChildren(...names.map((value) => make("option", { value })));
  model.value ||= names[0] ?? "";
  return paths;
}

const jsonOf = (operation) => operation?.requestBody?.content?.["application/json"];

// The least that a schema requires.
function sample(schema = {}) {
  if (schema.anyOf) return sample(schema.anyOf[0]);
  if (schema.enum) return schema.enum[0];
  const type = [schema.type].flat()[0];
  if (type === "object") return Object.fromEntries((schema.required ?? []).map((name) => [name, sample(schema.properties?.[name])]));
  return { array: [], string: "", integer: 1, number: 1, boolean: false }[type] ?? {};
}

function tensor({ name, datatype, shape }) {
  const sizes = shape.map(Math.abs);
  const count = sizes.reduce((product, size) => product * size, 1);
  const data = count > LONGEST_EXAMPLE ? [] : Array(count).fill({ BYTES: "Hello", BOOL: true }[datatype] ?? 1);
  return { name, datatype, shape: sizes, data };
}

async function example(paths, path, method, name) {
  const own = jsonOf(paths[path]?.[method.toLowerCase()]);
  const predict = Object.keys(paths).find((each) => decodeURIComponent(each) === `/v2/models/${name}/predict`);
  const row = jsonOf(paths[predict]?.post)?.example ?? {};
  if (own?.example) return own.example;
  if (path.endsWith("/infer")) return { inputs: (await read(`/v2/models/${encodeURIComponent(name)}`))?.inputs?.map(tensor) ?? [] };
  if (path.endsWith(":predict")) return { instances: [row] };
  if (/\/(predict|generate|generate_stream)$/.test(path)) return row;
  if (path.endsWith("/embeddings")) return { model: name, input: "The weather is lovely today." };
  if (path.endsWith("/rerank")) return { model: name, query: "Who purrs?", documents: ["Dogs bark.", "Cats purr."] };
  if (path.endsWith("/chat/completions")) return { model: name, messages: [{ role: "user", content: "Hello" }] };
  if (path.endsWith("/completions")) return { model: name, prompt: "Once upon a time" };
  return sample(own?.schema);
}

function addForm(section) {
  const { method } = section.dataset;
  const templates = [...section.querySelectorAll("h3 code")].map((code) => code.textContent);
  const template = templates.find((each) => each.includes("{model}")) ?? templates[0];
  const path = make("input", { required: true, spellcheck: false });
  const body = method === "GET" ? null : make("textarea", { rows: 4, spellcheck: false });
  const [status, answer] = [make("p", { role: "status" }), make("pre", { hidden: true, tabIndex: 0 })];
  let [running, edited] = [new AbortController(), false];

  async function fill() {
    const paths = await api;
    const name = model.value;
    const text = body && JSON.stringify(await example(paths, template, method, name));
    if (edited || name !== model.value) return;
    path.value = template.replace(/{model\w*}/, (hole) => encodeURIComponent(name) || hole).replace("{version}", "1");
    if (body) body.value = text;
  }

  async function send(event) {
    event.preventDefault();
    running.abort();
    const { signal } = (running = new AbortController());
    [status.textContent, answer.textContent, answer.hidden] = ["Waiting…", "", true];
    const [hole] = /{\w+}/.exec(path.value) ?? [];
    if (hole) return (status.textContent = `Replace ${hole} in the path first.`);
    try {
      const response = await call(path.value, method, body?.value, signal);
      const hint = response.status === 401 ? ". Enter a valid API key at the top of this page." : "";
      status.textContent = `HTTP ${response.status}${hint}`;
      const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
      for (let chunk; reader && !(chunk = await reader.read()).done; answer.hidden = false) answer.append(chunk.value);
    } catch {
      if (signal.aborted) return;
      status.textContent = /^[ -~]*$/.test(key.value)
        ? `The server does not answer at ${location.host}. Check that it still runs, and see its log.`
        : "A key has only ASCII characters. Check the one at the top of this page.";
    }
  }

  const form = make("form", { onsubmit: send, oninput: () => (edited = true) },
    make("label", {}, "Path", path), body ? make("label", {}, "Body", body) : "", make("button", {}, "Send"), status, answer);
  const details = make("details", { ontoggle: () => details.open && fill() }, make("summary", {}, "Try it"), form);
  section.append(details);
  return () => details.open && fill();
}

key.value = sessionStorage.getItem(STORED) ?? "";
api = describe();
const refills = [...document.querySelectorAll("section")].map(addForm);
const refill = () => refills.forEach((each) => each());
model.addEventListener("change", refill);
key.addEventListener("change", () => {
  if (/^\s*[!-~]+\s*$/.test(key.value)) sessionStorage.setItem(STORED, key.value.trim());
  else sessionStorage.removeItem(STORED);
  api = describe();
  refill();
});

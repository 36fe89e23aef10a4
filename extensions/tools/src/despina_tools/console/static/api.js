// The server's ordinary routes. The key stays in this tab, and goes nowhere but to them.

const STORED = "despina-key";

export const key = {
  get: () => sessionStorage.getItem(STORED),
  set: (value) => sessionStorage.setItem(STORED, value),
  forget: () => sessionStorage.removeItem(STORED),
};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const address = (path) => new URL(path.startsWith("/ui/") ? `..${path}` : `../v2${path}`, location.href).href;

// The browser's own words, such as "Failed to fetch", name neither the cause nor a fix.
export function explain(error) {
  if (error.name === "TimeoutError") return `The server at ${location.host} is too slow to answer. It may be overloaded: see its log.`;
  if (error instanceof TypeError && /fetch|network|load failed|input stream/i.test(error.message)) {
    return `The server does not answer at ${location.host}. Check that “despina serve” still runs, and see its log.`;
  }
  return error.message;
}

export async function send(path, { body, signal } = {}) {
  const authorization = key.get() ? { authorization: `Bearer ${key.get()}` } : {};
  const response = await fetch(address(path), {
    method: body === undefined ? "GET" : "POST",
    headers: { ...(body === undefined ? {} : { "content-type": "application/json" }), ...authorization },
    body,
    signal,
    cache: "no-store",
  });
  if (response.ok) return response;
  const message = await response.json().then((answer) => answer.error, () => "");
  throw new Refusal(response.status, message || `HTTP ${response.status} came with no reason. If there is a proxy before the server, see its log.`);
}

export const ask = async (path, body) => (await send(path, { body, signal: AbortSignal.timeout(15000) })).json();

export const modelPath = (name, version = "") =>
  `/models/${encodeURIComponent(name)}${version && `/versions/${version}`}`;

export const control = (name, action) => send(`/repository${modelPath(name)}/${action}`, { body: "{}" });

// What was entered in each form. It is kept in the tab's storage, so that it outlasts Reload and Back.

const PREFIX = "despina-draft:";
const held = new Map();

export const drafts = {
  get: (name) => (held.has(name) ? held.get(name) : JSON.parse(sessionStorage.getItem(PREFIX + name))),
  set(name, value) {
    held.set(name, value);
    try {
      sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    } catch {
      // A large file does not fit, and lasts only as long as the page.
      sessionStorage.removeItem(PREFIX + name);
    }
  },
  clear() {
    held.clear();
    for (const name of Object.keys(sessionStorage)) if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
  },
};

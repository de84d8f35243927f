// Small values in web storage. Each has a key of its own, so a tab writes only what it changed.

// The format's version is in the keys, so a release never overwrites what it cannot read.
export const PREFIX = "entropy-sampler.desk.2";

// Runs `action`, and returns undefined if it throws. Web storage throws when it is blocked or full.
export function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

export class Preferences {
  // `area` is "localStorage", which tabs share, or "sessionStorage", which is this tab's.
  constructor(area, group) {
    this.storage = attempt(() => window[area]);
    this.prefix = `${PREFIX}.${group}.`;
  }

  get(name) {
    return attempt(() => JSON.parse(this.storage.getItem(this.prefix + name))) ?? undefined;
  }

  // An undefined value removes the key. Returns whether the write succeeded.
  set(name, value) {
    const key = this.prefix + name;
    const write = () => (value === undefined ? this.storage.removeItem(key) : this.storage.setItem(key, JSON.stringify(value)));
    return attempt(() => write() ?? true) ?? false;
  }

  all() {
    const names = Object.keys(this.storage ?? {}).filter((key) => key.startsWith(this.prefix)).map((key) => key.slice(this.prefix.length));
    return Object.fromEntries(names.map((name) => [name, this.get(name)]));
  }

  // `listener(name, value)` is called when another tab changes a value.
  watch(listener) {
    addEventListener("storage", ({ key }) => {
      const name = key?.startsWith(this.prefix) && key.slice(this.prefix.length);
      if (name) listener(name, this.get(name));
    });
  }
}

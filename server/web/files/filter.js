// Chooses jobs by words, labels, owner and state. The daemon applies the choice, so it covers all jobs.

import { h, patch, switcher } from "./dom.js";

const STATES = ["running", "queued", "paused", "succeeded", "failed", "cancelled"];

// How a parameter of ListJobs or CompareJobs reads: "labels.team" and "vision" give "team=vision".
export function conditionText([name, value]) {
  if (name.startsWith("labels.")) return `${name.slice("labels.".length)}=${value}`;
  return name === "state" ? value.replace("JOB_STATE_", "").toLowerCase() : `${name}: ${value}`;
}

export class Filter {
  #search = h("input", { type: "search", placeholder: "Search", ariaLabel: "Search", maxLength: 80 });
  #label = h("input", { type: "search", placeholder: "Label: key=value", ariaLabel: "Label", maxLength: 1000 });
  #conditions = h("div.tools");
  #states = h("div");
  element = h("div.tools.filter", null, this.#search, this.#label, this.#conditions, this.#states);

  // `query` is a URLSearchParams. It is changed in place, and `changed` is then called.
  constructor(query, changed) {
    Object.assign(this, { query, changed });
    this.#search.value = query.get("search") ?? "";
    this.#search.oninput = () => this.set("search", this.#search.value.trim() || undefined);
    this.#label.oninput = () => this.#label.setCustomValidity("");
    this.#label.onkeydown = (event) => event.key === "Enter" && this.#addLabel();
    this.#draw();
  }

  // Without a value, it removes the condition.
  set(name, value) {
    if (value === undefined) this.query.delete(name);
    else this.query.set(name, value);
    this.#draw();
    this.changed();
  }

  #addLabel() {
    const [, key, value] = this.#label.value.match(/^\s*([^=]+?)\s*=\s*(.*?)\s*$/) ?? [];
    if (!key) {
      this.#label.setCustomValidity("Write a label as key=value.");
      return this.#label.reportValidity();
    }
    this.#label.value = "";
    this.set(`labels.${key}`, value);
  }

  #draw() {
    patch(this.#conditions,
      [...this.query].filter(([name]) => name !== "search" && name !== "state").map((condition) =>
        h("button.tag.condition", { title: "Remove this filter", onclick: () => this.set(condition[0]) },
          conditionText(condition))));
    const states = [[undefined, "All"], ...STATES.map((name) => [`JOB_STATE_${name.toUpperCase()}`, name])];
    patch(this.#states, switcher(states, this.query.get("state") ?? undefined, (value) => this.set("state", value)));
  }
}

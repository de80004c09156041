// A job's memory plan, which the daemon draws.

import { call } from "./api.js";
import { card, h, patch, save } from "./dom.js";

export class Plot {
  #figure = h("div.plan");
  #tools = h("div.tools");
  element = card("Memory plan", this.#tools, this.#figure);
  #request;

  constructor(signal) {
    signal.addEventListener("abort", () => this.#request?.abort());
  }

  // `phase` counts from 1; 0 is the one that takes the most memory.
  async show(job, phase = 0) {
    this.#request?.abort();
    const { signal } = (this.#request = new AbortController());
    const offer = (...buttons) => patch(this.#tools, this.#phaseMenu(job), buttons);
    offer();
    if (!this.#figure.querySelector("svg")) this.#figure.replaceChildren(h("p.empty", null, "Planning…"));
    this.#figure.ariaBusy = "true";
    // Where the weights start makes no difference to the plan, and that file may be gone.
    const body = { ...job.spec, model: { ...job.spec.model, weights: undefined }, resume_from: undefined };
    // Nor do these, and a member may not repeat an admin's.
    for (const field of ["priority", "preemptible", "notify"]) delete body[field];
    try {
      const query = { picture: true, picture_phase: phase };
      const { picture } = await call("jobs:plan", { method: "POST", query, body, signal });
      this.#figure.replaceChildren(new DOMParser().parseFromString(picture, "image/svg+xml").documentElement);
      offer(h("button", { onclick: () => save(new Blob([picture]), `${job.id}-plan.svg`) }, "Save SVG"));
    } catch (error) {
      if (signal.aborted) return;
      this.#figure.replaceChildren(h("p.empty", null, `The job could not be planned again: ${error.message}`));
      offer(h("button", { onclick: () => this.show(job, phase) }, "Try again"));
    }
    this.#figure.ariaBusy = "false";
  }

  #phaseMenu(job) {
    const onchange = (event) => this.show(job, event.target.selectedIndex);
    return job.spec.phases.length > 1 && h("select", { ariaLabel: "Phase", onchange },
      h("option", null, "Largest phase"), job.spec.phases.map((_, index) => h("option", null, `Phase ${index + 1}`)));
  }
}

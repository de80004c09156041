// Examples of masks or boxes, the confusion matrix and the worst mistakes. They are sections of the daemon's report,
// which escapes every name.

import { call, jobPath } from "./api.js";
import { h, patch, save } from "./dom.js";
import { count, stateOf } from "./format.js";

// An evaluation takes a worker, so only one that will be quick starts unasked. An epoch's time includes a validation.
// A segmenter may validate seldom, and then spends most of the time between two validations on training.
function isQuick(job, history) {
  const seconds = history.steps.at(-1)?.elapsed_seconds ?? 0;
  return !["queued", "running"].includes(stateOf(job))
    && (job.validation?.samples ?? job.validation_samples) <= 5000
    && (job.predicts_masks ? seconds > 0 && seconds / history.validations.length <= 900 : seconds / Math.max(job.epoch, 1) <= 60);
}

// The report's head has a style element, which the page's policy forbids even to parse.
function sectionsOf(report) {
  const main = new DOMParser().parseFromString(report.slice(report.indexOf("<main")), "text/html");
  return main.querySelectorAll("section.examples, section.confusion, section.mistakes");
}

export class Evaluation {
  #bar = h("div.card.heading");
  #sections = h("div.stack");
  element = h("div.stack.evaluation", null, this.#bar, this.#sections);
  #job;
  #result;
  #failure;
  #isBusy = false;

  constructor(signal) {
    this.signal = signal;
  }

  show(job, history, checkpoints) {
    this.#job = job;
    this.element.hidden = checkpoints.length === 0 || (job.validation_samples === 0 && !job.validation);
    const isUntried = !this.#result && !this.#failure && !this.#isBusy;
    if (!this.element.hidden && isUntried && isQuick(job, history)) this.#evaluate();
    this.#drawBar();
  }

  #isCurrent() {
    return Boolean(this.#result) && this.#result.step === (this.#job.best_validation?.step ?? this.#result.step);
  }

  async #evaluate() {
    [this.#isBusy, this.#failure] = [true, null];
    this.#drawBar();
    try {
      const options = { method: "POST", body: { report: true }, signal: this.signal };
      this.#result = await call(`${jobPath(this.#job.id)}:evaluate`, options);
      this.#sections.replaceChildren(...sectionsOf(this.#result.report));
    } catch (error) {
      this.#failure = error.message;
    }
    this.#isBusy = false;
    this.#drawBar();
  }

  async #save() {
    if (!this.#isCurrent()) await this.#evaluate();
    if (this.#failure) return;
    save(new Blob([this.#result.report], { type: "text/html" }), `${this.#job.id}-${this.#result.step}-report.html`);
  }

  #status() {
    if (this.#isBusy) return "Evaluating…";
    if (this.#failure) return `The job could not be evaluated: ${this.#failure}`;
    if (!this.#result) return "Evaluate the best checkpoint to see what it gets wrong.";
    const { step, samples, mistakes } = this.#result;
    return [
      `The checkpoint of step ${count(step)}, on ${count(samples)} validation samples.`,
      // A graph's own loss does not tell which samples are wrong.
      mistakes.length === 0 && this.#job.spec.loss?.name !== "model" && " It makes no mistakes.",
      !this.#isCurrent() && " There is a better one now.",
    ];
  }

  #drawBar() {
    patch(this.#bar,
      h("h2", null, "Evaluation"),
      h(this.#failure ? "span.error" : "span.muted", { role: "status" }, this.#status()),
      h("div.tools", null,
        h("button", { disabled: this.#isBusy, onclick: () => this.#evaluate() }, "Evaluate"),
        h("button", { disabled: this.#isBusy, onclick: () => this.#save() }, "Save report")));
  }
}

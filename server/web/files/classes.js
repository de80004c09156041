// The scores of each class, label or target, in a table that sorts and filters.

import { card, h, patch, switcher, table } from "./dom.js";
import { NONE, count, score } from "./format.js";

const LEAST_TO_FILTER = 12;
const names = new Intl.Collator(undefined, { numeric: true });

export class ClassTable {
  #filter = h("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter by name" });
  #choice = h("div");
  #rows = h("div.rows");
  #note = h("p.muted.small");
  element = card("Scores in detail", h("div.tools", null, this.#filter, this.#choice), this.#rows, this.#note);
  #job;
  #drawn;
  #showsBest = true;
  // The index of the column that orders the rows. Without one, they are in the model's order.
  #column;
  #isDescending = false;

  constructor() {
    this.element.classList.add("classes");
    this.#filter.oninput = () => this.#draw();
  }

  // Draws again only when there is another validation to show.
  show(job) {
    this.#job = job;
    const shown = [job.attempt, job.best_validation?.step, job.validation?.step].join();
    if (shown !== this.#drawn) this.#draw();
    this.#drawn = shown;
  }

  #draw() {
    const { best_validation: best, validation: latest } = this.#job;
    const validation = (this.#showsBest && best) || latest;
    const classes = validation?.classes ?? [];
    this.element.hidden = classes.length === 0;
    if (this.element.hidden) return;
    this.#filter.hidden = classes.length < LEAST_TO_FILTER;
    patch(this.#choice, best && latest && best.step !== latest.step
      && switcher([[true, "best"], [false, "latest"]], this.#showsBest, (value) => {
        this.#showsBest = value;
        this.#draw();
      }));

    const scores = [...new Set(classes.flatMap((one) => Object.keys(one.scores)))].sort();
    const wanted = this.#filter.value.trim().toLowerCase();
    const rows = classes
      .filter(({ name }) => name.toLowerCase().includes(wanted))
      .map((one) => [one.name, one.samples, ...scores.map((name) => one.scores[name])]);
    if (this.#column !== undefined) rows.sort((one, other) => this.#compare(one[this.#column], other[this.#column]));
    patch(this.#rows, table(
      ["Name", "Samples", ...scores].map((title, column) => ["th", this.#sorter(title, column)]),
      rows.map(([name, samples, ...values]) =>
        h("tr", null, h("td", null, name), h("td", null, count(samples)),
          values.map((value) => h("td", null, value === undefined ? NONE : score(value)))))));
    const all = classes.length + validation.omitted_classes;
    patch(this.#note, all >= LEAST_TO_FILTER && `Showing ${count(rows.length)} of ${count(all)}. `,
      `Validated at step ${count(validation.step)}.`);
  }

  // A score that is undefined for a class comes last in either direction.
  #compare(one, other) {
    if (one === undefined || other === undefined) return (one === undefined) - (other === undefined);
    return (this.#column === 0 ? names.compare(one, other) : one - other) * (this.#isDescending ? -1 : 1);
  }

  #sorter(title, column) {
    const onclick = () => {
      this.#isDescending = column === this.#column && !this.#isDescending;
      this.#column = column;
      this.#draw();
      this.#rows.firstChild.scrollTop = 0;
    };
    const order = column !== this.#column ? "" : this.#isDescending ? " ↓" : " ↑";
    return h("button.sorter", { onclick, title: `Sort by ${title}` }, title, order);
  }
}

// The table of a comparison: a row for each setting, which is one job or the jobs of its folds.

import { h, patch, swatch, table } from "./dom.js";
import { NONE, number, score, stateOf } from "./format.js";

const texts = new Intl.Collator(undefined, { numeric: true });

const valueText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

// The fields that tell settings apart. One that varies only among a setting's folds is not among them.
const settingFields = ({ fields, settings }) => fields.filter((field) => settings.some((one) => field in one.fields));

// Names a setting by its values, such as "lr=0.001 model.name=resnet18". Empty if the settings differ in none.
export function settingText(comparison, setting, mostFields = Infinity) {
  const fields = settingFields(comparison);
  const lastKey = (field) => field.split(".").pop();
  const short = (field) =>
    /^phases\.|\.(name|\d+)$/.test(field) || fields.filter((one) => lastKey(one) === lastKey(field)).length > 1
      ? field : lastKey(field);
  const brief = (value) =>
    typeof value === "number" && value % 1 ? number(value) : valueText(value).replace(/^\/.*\/(?=.)/, "…/");
  return fields.filter((field) => field in setting.fields).slice(0, mostFields)
    .map((field) => `${short(field)}=${brief(setting.fields[field])}`).join(" ");
}

export function verdict(comparison) {
  const { settings, metric, mode } = comparison;
  const winners = settings.filter(({ rank }) => rank === 1);
  if (winners.length === 0) return "No winner: no setting has a final score.";
  const { job_ids: ids, scores } = winners[0];
  return [
    winners.length > 1 ? "Tied" : "Winner", settings.at(-1).rank ? ": " : " among the ranked: ",
    h("b", null, winners.map((one) => settingText(comparison, one) || one.job_ids.join(", ")).join(" and ")),
    `, with the ${mode === "min" ? "lowest" : "highest"} ${ids.length > 1 ? "mean " : ""}${metric}`,
    ` of ${score(scores[metric].mean)}${ids.length > 1 ? ` over ${ids.length} folds` : ""}.`,
  ];
}

// Numbers come before texts, and a missing value comes last in either direction.
function compareValues(one, other, direction) {
  if (one === undefined || other === undefined) return (one === undefined) - (other === undefined);
  const [isNumber, isOtherNumber] = [typeof one === "number", typeof other === "number"];
  if (isNumber !== isOtherNumber) return isOtherNumber - isNumber;
  return direction * (isNumber ? one - other : texts.compare(valueText(one), valueText(other)));
}

// A column has a `title`, the `value` of a setting to sort by, and may have a `cell` to show instead.
function columnsOf(comparison) {
  const jobs = new Map(comparison.jobs.map((job) => [job.id, job]));
  const jobsOf = (setting) => setting.job_ids.map((id) => jobs.get(id));
  const link = (job, text) =>
    h(`a.name.${stateOf(job)}`, { href: `#/jobs/${encodeURIComponent(job.id)}`, title: `${job.name} ${job.id}` }, text);
  const jobsCell = (setting) => [
    setting.folds > 0
      ? h("span.folds", null, h("span.muted", null, "fold"), jobsOf(setting).map((job) => link(job, String(job.fold))))
      : jobsOf(setting).map((job) => link(job, job.name || job.id)),
    h("div.small.unranked", null, setting.note),
  ];
  const ownersOf = (setting) => [...new Set(jobsOf(setting).map((job) => job.owner))].join(", ");
  const order = (name) => (name === comparison.metric ? 0 : name === "loss" ? 1 : 2);
  const scores = [...new Set(comparison.settings.flatMap((setting) => Object.keys(setting.scores)))]
    .sort((one, other) => order(one) - order(other) || texts.compare(one, other));
  const spreadCell = (spread) =>
    spread && [score(spread.mean), spread.std !== undefined && h("span.muted", null, ` ± ${score(spread.std)}`)];
  return [
    { title: "Rank", kind: ".number.narrow", value: (setting) => setting.rank || undefined },
    { title: "Jobs", kind: ".wrap", value: (setting) => jobsOf(setting)[0].name || setting.job_ids[0], cell: jobsCell },
    new Set(comparison.jobs.map((job) => job.owner)).size > 1 && { title: "Owner", kind: "", value: ownersOf },
    ...settingFields(comparison).map((field) => ({ title: field, kind: ".value", value: (one) => one.fields[field] })),
    ...scores.map((name) => ({
      title: name, kind: ".number",
      value: (setting) => setting.scores[name]?.mean, cell: (setting) => spreadCell(setting.scores[name]),
    })),
  ].filter(Boolean);
}

export class Ranking {
  element = h("div.rows.ranking");
  #shown;
  // The kind and title of the column that orders the rows. Without one, they are best first.
  #column;
  #direction = 1;

  // `colourOf` gives a setting's colour if its curves are drawn, and `toggle` changes whether they are.
  show(comparison, colourOf, toggle) {
    this.#shown = [comparison, colourOf, toggle];
    const columns = columnsOf(comparison);
    const sorting = columns.find(({ kind, title }) => kind + title === this.#column);
    const settings = [...comparison.settings];
    if (sorting) {
      settings.sort((one, other) => compareValues(sorting.value(one), sorting.value(other), this.#direction));
    }
    const cellOf = ({ value, cell }, setting) =>
      value(setting) === undefined ? NONE : cell?.(setting) ?? valueText(value(setting));
    const rowOf = (setting) => {
      const colour = colourOf(setting);
      const ariaLabel = `Draw ${setting.job_ids.join(", ")}`;
      return h(setting.rank === 1 ? "tr.winner" : "tr", null,
        h("td.narrow", null,
          h("input", { type: "checkbox", ariaLabel, checked: Boolean(colour), onchange: () => toggle(setting) }),
          swatch(colour ?? "none")),
        columns.map((column) => h(`td${column.kind}`, null, cellOf(column, setting))));
    };
    patch(this.element,
      table([["th", ""], ...columns.map((column) => [`th${column.kind}`, this.#sorter(column)])], settings.map(rowOf)));
  }

  #sorter({ kind, title }) {
    const isSorting = kind + title === this.#column;
    const onclick = () => {
      this.#direction = isSorting ? -this.#direction : 1;
      this.#column = kind + title;
      this.show(...this.#shown);
    };
    return h("button.sorter", { onclick, title: `Sort by ${title}` },
      title, isSorting && (this.#direction < 0 ? " ↓" : " ↑"));
  }
}

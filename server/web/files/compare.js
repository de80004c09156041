// Several jobs' curves overlaid, and the settings in which they differ.

import { call, historyReader, jobPath, poll } from "./api.js";
import { Chart, SECONDS, STEPS, pointsOf, scorePoints, smoothed } from "./charts.js";
import { card, h, patch, swatch, switcher, table } from "./dom.js";
import {
  NONE, bestOf, bestStepOf, bytes, colourAt, count, jobLink, lossOf, nameOf, number, score, scoreNames, stateBadge,
} from "./format.js";
import { allJobsLink } from "./job.js";

// {a: {b: 1}} gives [["a.b", "1"]]. A list of plain values stays whole.
function settingsOf(value, path = []) {
  const isLeaf = typeof value !== "object" || (Array.isArray(value) && typeof value[0] !== "object");
  if (isLeaf) return [[path.join("."), [value].flat().join(", ")]];
  return Object.entries(value).flatMap(([key, inner]) => settingsOf(inner, [...path, key]));
}

function differences(jobs) {
  const settings = jobs.map((job) => new Map(settingsOf(job.spec)));
  const fields = [...new Set(settings.flatMap((one) => [...one.keys()]))].filter((field) => field !== "name");
  return fields
    .map((field) => [h("code", null, field), settings.map((one) => one.get(field) || NONE)])
    .filter(([, values]) => new Set(values).size > 1);
}

function sideBySide(runs) {
  const jobs = runs.map(({ job }) => job);
  const rows = [
    ["State", jobs.map(stateBadge)],
    ["Step", jobs.map((job) => `${count(job.step)} / ${count(job.total_steps)}`)],
    ["Loss", jobs.map(lossOf)],
    ["Best validation", jobs.map((job) => [bestOf(job), " ", bestStepOf(job)])],
    ["Planned memory", jobs.map((job) => bytes(job.planned_bytes))],
    ...differences(jobs),
  ];
  return table(
    [["th", ""], ...runs.map(({ job, colour }) => ["th.wrap", [swatch(colour), jobLink(job)]])],
    rows.map(([title, values]) =>
      h("tr", null, h("td.muted", null, title), values.map((value) => h("td.wrap", null, value)))));
}

export function showComparison(root, signal, ids) {
  const unvalidated = "None of these has been validated.";
  const charts = {
    loss: new Chart("Training loss, smoothed", signal, { offersLog: true }),
    score: new Chart("Validation score", signal, { format: score, tick: number, empty: unvalidated }),
    validationLoss: new Chart("Validation loss", signal, { offersLog: true, empty: unvalidated }),
    rate: new Chart("Learning rate", signal, { axis: { includeZero: true } }),
  };
  const [heading, details] = [h("div"), h("div")];
  const readers = ids.map(() => historyReader(signal));
  root.append(allJobsLink(), heading, h("div.pair", null, Object.values(charts).map((chart) => chart.element)),
    card("Results, and the settings that differ", null, details));
  document.title = "Comparison · traind";
  let x = STEPS;
  let chosenScore;

  async function read(id, index) {
    try {
      const job = await call(jobPath(id), { signal });
      return { job, ...(await readers[index](job)), colour: colourAt(index) };
    } catch (error) {
      if (error.status !== 404) throw error;
      return null;
    }
  }

  function drawCurves(runs) {
    const label = ({ job }) =>
      runs.some((run) => run.job !== job && nameOf(run.job) === nameOf(job)) ? `${nameOf(job)} ${job.id}` : nameOf(job);
    const overlay = (chart, points, dots) =>
      chart.draw(runs.map((run) => {
        const timeOf = (record) =>
          record.elapsed_seconds ?? run.steps.find(({ step }) => step >= record.step)?.elapsed_seconds ?? 0;
        return { name: label(run), colour: run.colour, dots, points: points(run, x === SECONDS ? timeOf : undefined) };
      }), { x });
    overlay(charts.loss, (run, at) => smoothed(pointsOf(run.steps, "loss", at)));
    const names = [...new Set(runs.flatMap(({ job, validations }) => scoreNames(job, validations)))];
    const name = chosenScore ?? names[0];
    overlay(charts.score, (run, at) => scorePoints(run.validations, name, at), true);
    charts.score.offer(names, name, (value) => {
      chosenScore = value;
      drawCurves(runs);
    });
    overlay(charts.validationLoss, (run, at) => pointsOf(run.validations, "loss", at), true);
    overlay(charts.rate, (run, at) => pointsOf(run.steps, "lr", at));
  }

  const hurry = poll(signal, async () => {
    const found = await Promise.all(ids.map(read));
    const runs = found.filter(Boolean);
    const axes = switcher([[STEPS, "by step"], [SECONDS, "by time"]], x, (value) => {
      x = value;
      hurry();
    });
    patch(heading,
      h("div.title.facts", null, h("h1", null, "Comparison"), h("div.tools", null, axes)),
      ids.map((id, index) => !found[index] && h("p.note.warning", null, `There is no job ${id}.`)));
    patch(details, sideBySide(runs));
    drawCurves(runs);
  });
}

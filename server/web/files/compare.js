// Several jobs ranked, with the settings in which they differ, and their curves overlaid.

import { call, historyReader, jobPath, poll } from "./api.js";
import { Chart, SECONDS, STEPS, pointsOf, scorePoints, smoothed } from "./charts.js";
import { card, h, patch, switcher } from "./dom.js";
import { conditionText } from "./filter.js";
import { colourAt, nameOf, number, score, scoreNames } from "./format.js";
import { allJobsLink } from "./job.js";
import { Ranking, settingText, verdict } from "./ranking.js";

// What is drawn unasked: the best settings, as long as each has a colour of its own and there are few jobs to ask for.
const MOST_SETTINGS = 8;
const MOST_JOBS = 25;
const MOST_FIELDS_IN_LEGEND = 3;

function bestFew(settings) {
  let jobs = 0;
  return settings.slice(0, MOST_SETTINGS).flatMap((setting, index) =>
    (jobs += setting.job_ids.length) <= MOST_JOBS || index === 0 ? setting.job_ids.slice(0, MOST_JOBS) : []);
}

// A run's name in the legends, which the folds of one setting share. It has the fields that differ, after the job's
// own name unless that repeats them, as a grid's names do. Where these do not tell the settings apart, the id does.
function nameRuns(comparison, runs) {
  const leads = runs.filter((run, index) => runs.findIndex(({ setting }) => setting === run.setting) === index);
  const byValues = ({ setting }) => settingText(comparison, setting, MOST_FIELDS_IN_LEGEND);
  const hasOwnNames = new Set(leads.map(({ job }) => job.spec.name)).size > 1
    && leads.every(({ job, setting }) => setting.folds === 0 && !/\w=/.test(job.spec.name?.split(" ").pop()));
  const byName = (run) => `${nameOf(run.job)} ${byValues(run)}`.trim();
  const byId = (run) => `${byName(run)} ${run.job.id}`;
  const isTelling = (naming) => leads.every(naming) && new Set(leads.map(naming)).size === leads.length;
  const naming = (hasOwnNames ? [byName] : [byValues, byName]).find(isTelling) ?? byId;
  for (const run of runs) run.name = naming(leads.find(({ setting }) => setting === run.setting));
}

// `query` is a URLSearchParams for CompareJobs.
export function showComparison(root, signal, query) {
  const unvalidated = "None of these has been validated.";
  const charts = {
    loss: new Chart("Training loss, smoothed", signal, { offersLog: true }),
    score: new Chart("Validation score", signal, { format: score, tick: number, empty: unvalidated }),
    validationLoss: new Chart("Validation loss", signal, { offersLog: true, empty: unvalidated }),
    rate: new Chart("Learning rate", signal, { axis: { includeZero: true } }),
  };
  const [heading, summary, ranking] = [h("div"), h("div"), new Ranking()];
  const results = h("div.stack", { hidden: true },
    card("Best scores, and the settings that differ", null, summary, ranking.element),
    h("div.pair", null, Object.values(charts).map((chart) => chart.element)));
  root.append(allJobsLink(), heading, results);
  document.title = "Comparison · traind";
  const conditions = [...query].filter(([name]) => name !== "ids");
  let ids = query.getAll("ids");
  const missing = [];
  const readers = new Map();
  let x = STEPS;
  // `ticked` has the ids of the jobs to draw, once the user has chosen.
  let comparison, chosenScore, ticked;

  const find = (id) =>
    call(jobPath(id), { signal }).catch((error) => {
      if (error.status !== 404) throw error;
    });

  // The daemon refuses an id that it does not know, and the other jobs are still worth showing.
  async function compare() {
    if (query.has("ids") && ids.length === 0) return { jobs: [], settings: [], fields: [], warnings: [] };
    try {
      return await call("jobs:compare", { query: [...conditions, ...ids.map((id) => ["ids", id])], signal });
    } catch (error) {
      const found = error.status === 404 ? await Promise.all(ids.map(find)) : [];
      if (found.every(Boolean)) throw error;
      missing.push(...ids.filter((_, index) => !found[index]));
      ids = ids.filter((id) => !missing.includes(id));
      return compare();
    }
  }

  const drawnIds = () => ticked ?? new Set(bestFew(comparison.settings));

  // Colours go by the jobs' ids, so that they stay as the ranks change.
  function drawnSettings() {
    const drawn = drawnIds();
    return comparison.settings.filter((setting) => setting.job_ids.some((id) => drawn.has(id)))
      .sort((one, other) => one.job_ids[0].localeCompare(other.job_ids[0]));
  }

  function toggle(setting) {
    ticked = drawnIds();
    const wasDrawn = setting.job_ids.some((id) => ticked.has(id));
    for (const id of setting.job_ids.slice(0, MOST_JOBS)) ticked[wasDrawn ? "delete" : "add"](id);
    drawRanking();
    hurry();
  }

  function drawRanking() {
    const drawn = drawnSettings();
    ranking.show(comparison, (setting) => (drawn.includes(setting) ? colourAt(drawn.indexOf(setting)) : null), toggle);
    patch(summary, h("p.winner", null, verdict(comparison)),
      comparison.warnings.map((warning) => h("p.note.warning", null, warning)));
  }

  async function readRuns() {
    const drawn = drawnSettings();
    const read = async (setting, id) => {
      const job = await find(id);
      if (!readers.has(id)) readers.set(id, historyReader(signal));
      return job && { job, setting, colour: colourAt(drawn.indexOf(setting)), ...(await readers.get(id)(job)) };
    };
    const runs = comparison.settings.filter((setting) => drawn.includes(setting))
      .flatMap((setting) => setting.job_ids.slice(0, MOST_JOBS).map((id) => read(setting, id)));
    return (await Promise.all(runs)).filter(Boolean);
  }

  function drawCurves(runs) {
    const overlay = (chart, points, dots) =>
      chart.draw(runs.map((run) => {
        const timeOf = (record) =>
          record.elapsed_seconds ?? run.steps.find(({ step }) => step >= record.step)?.elapsed_seconds ?? 0;
        return { name: run.name, colour: run.colour, dots, points: points(run, x === SECONDS ? timeOf : undefined) };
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

  function drawHeading(...notes) {
    const axes = switcher([[STEPS, "by step"], [SECONDS, "by time"]], x, (value) => {
      x = value;
      hurry();
    });
    patch(heading,
      h("div.title.facts", null, h("h1", null, "Comparison"),
        conditions.map((condition) => h("span.tag", null, conditionText(condition))), h("div.tools", null, axes)),
      missing.map((id) => h("p.note.warning", null, `There is no job ${id}.`)), notes);
  }

  const hurry = poll(signal, async () => {
    try {
      comparison = await compare();
    } catch (error) {
      if (error.status !== 400) throw error;
      results.hidden = true;
      return drawHeading(h("p.note.error", { role: "alert" }, error.message));
    }
    results.hidden = comparison.jobs.length === 0;
    drawHeading(results.hidden && h("p.card.empty", null, "No job matches."));
    if (results.hidden) return;
    drawRanking();
    const runs = await readRuns();
    nameRuns(comparison, runs);
    drawCurves(runs);
  });
}

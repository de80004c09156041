// One job: its state, curves, scores, mistakes, memory plan, checkpoints and log.

import { identify, mayChange, mayStartWorkers } from "./account.js";
import { call, historyReader, jobPath, poll, request } from "./api.js";
import { Chart, pointsOf, scorePoints, smoothed } from "./charts.js";
import { ClassTable } from "./classes.js";
import { bar, card, h, patch, save, table } from "./dom.js";
import { Evaluation } from "./evaluation.js";
import {
  ago, bestOf, bestStepOf, bytes, colourAt, count, duration, headline, labelsOf, lossOf, modelOf, nameOf, number,
  preemptionsOf, score, scoreNames, stateBadge, stateOf,
} from "./format.js";
import { Log } from "./log.js";
import { Plot } from "./plot.js";
import { Predictor } from "./predict.js";

const ACTIONS = [
  { verb: "pause", title: "Pause", busy: "Pausing…", from: ["queued", "running"] },
  { verb: "resume", title: "Resume", busy: "Resuming…", from: ["paused", "failed"] },
  { verb: "cancel", title: "Cancel", busy: "Cancelling…", from: ["queued", "running", "paused"] },
];

const BEST = "The checkpoint that export, evaluate and predict use by default";

export const allJobsLink = () => h("a.back", { href: "#/" }, "← All jobs");

function figures(job, history) {
  const figure = (title, value, note) =>
    h("div", null, h("dt", null, title), h("dd", null, value), h("dd.muted.small", null, note));
  const isRunning = stateOf(job) === "running";
  const phases = job.spec.phases.length;
  const taken = job.memory?.max_cached_bytes;
  return h("dl.figures", null,
    figure("Step", `${count(job.step)} / ${count(job.total_steps)}`,
      job.epoch > 0 && [`epoch ${job.epoch}`, phases > 1 && `, phase ${job.phase} of ${phases}`]),
    figure("Time", duration(history.steps.at(-1)?.elapsed_seconds ?? 0),
      isRunning && job.eta_seconds > 0 && `${duration(job.eta_seconds)} left`),
    figure("Loss", lossOf(job), job.samples_per_second > 0 && `${job.samples_per_second.toFixed(1)} samples/s`),
    figure("Best validation", bestOf(job), bestStepOf(job)),
    figure("Planned memory", bytes(job.planned_bytes), taken > 0 && `${bytes(taken)} cached at most`));
}

class Curves {
  #chosenScore;

  constructor(signal) {
    this.loss = new Chart("Loss", signal, { offersLog: true });
    this.scores = new Chart("Validation", signal, { format: score, tick: number });
    this.rate = new Chart("Learning rate", signal, { axis: { includeZero: true } });
    this.memory = new Chart("Memory", signal, { format: bytes, axis: { includeZero: true, labelsKMG2: true } });
    this.element = h("div.pair", null, [this.loss, this.scores, this.rate, this.memory].map((chart) => chart.element));
  }

  draw(job, { steps, validations }) {
    const starts = steps.filter((step, index) => step.phase > 0 && step.phase !== steps[index - 1]?.phase);
    const marks = job.spec.phases.length > 1 ? starts.map(({ step, phase }) => [step - 0.5, `phase ${phase}`]) : [];
    const losses = pointsOf(steps, "loss");
    const validationLoss = { points: pointsOf(validations, "loss"), colour: colourAt(1), dots: true };
    this.loss.draw([
      { points: losses, colour: "rgba(76, 127, 224, 0.3)", width: 1 },
      { name: "training, smoothed", points: smoothed(losses), colour: colourAt(0) },
      { name: "validation", ...validationLoss },
    ], { marks });

    this.scores.empty = job.validation_samples === 0 ? "This job has no validation set."
      : job.validation ? "This job's only score is its loss." : "Not validated yet.";
    this.#drawScores(scoreNames(job, validations).map((name, index) =>
      ({ name, points: scorePoints(validations, name), colour: colourAt(index + 1), dots: true })), marks);

    this.rate.draw([{ name: "rate", points: pointsOf(steps, "lr"), colour: colourAt(4) }], { marks });

    const counted = steps.filter((step) => step.cached_bytes > 0);
    const planned = counted.map(({ step }) => [step, Number(job.planned_bytes)]);
    this.memory.empty = steps.length ? "Its memory was not recorded." : "No steps yet.";
    this.memory.draw([
      { name: "allocated", points: pointsOf(counted, "allocated_bytes"), colour: colourAt(0), fill: true },
      { name: "cached", points: pointsOf(counted, "cached_bytes"), colour: colourAt(2) },
      { name: "planned", points: planned, colour: "#8a93a3", dashes: true, width: 1.25 },
    ], { marks });
  }

  // Scores from 0 to 1 share an axis. Others may have any unit, and are shown one at a time.
  #drawScores(series, marks) {
    const isShared = series.every(({ points }) => points.every(([, value]) => value >= 0 && value <= 1));
    const chosen = this.#chosenScore ?? series[0]?.name;
    this.scores.draw(series.filter(({ name }) => isShared || name === chosen), { marks });
    this.scores.offer(isShared ? [] : series.map(({ name }) => name), chosen, (name) => {
      this.#chosenScore = name;
      this.#drawScores(series, marks);
    });
  }
}

function checkpointTable(job, checkpoints, download) {
  if (checkpoints.length === 0) return h("p.empty", null, "There are no checkpoints.");
  const columns = [["th.number", "Step"], ["th.number", "Validation"], ["th.number", "Size"], ["th", "Saved"], ["th", ""]];
  return table(columns, checkpoints.toReversed().map((checkpoint) =>
    h("tr", { title: checkpoint.path },
      h("td.number", null,
        checkpoint.step === job.best_validation?.step && h("span.state.succeeded.best", { title: BEST }, "best"),
        count(checkpoint.step)),
      h("td.number", null, headline(job, checkpoint.validation)),
      h("td.number", null, bytes(checkpoint.bytes)),
      h("td.muted", null, ago(checkpoint.create_time)),
      h("td.number", null, download(checkpoint.step)))));
}

// Without the empty lists and maps that the JSON mapping spells out.
const asJobFile = (spec) =>
  JSON.stringify(spec, (_, value) => (typeof value === "object" && !Object.keys(value).length ? undefined : value), 2);

export function showJob(root, signal, id) {
  const summary = h("div");
  const saved = h("div.checkpoints");
  const jobFile = h("pre");
  const [curves, plot, log] = [new Curves(signal), new Plot(signal), new Log(id, signal)];
  const [classes, evaluation, predictor] = [new ClassTable(), new Evaluation(signal), new Predictor(id, signal)];
  const readHistory = historyReader(signal);
  const busy = new Set();
  let job, history, checkpoints, failure;

  // A button that is disabled while its work runs, and whose failure shows under the job's name.
  function button(selector, key, title, busyTitle, work) {
    const onclick = async () => {
      busy.add(key);
      failure = null;
      draw();
      await work().catch((error) => (failure = error.message));
      busy.delete(key);
      hurry();
    };
    return h(selector, { disabled: busy.has(key), onclick }, busy.has(key) ? busyTitle : title);
  }

  const actionButton = ({ verb, title, busy: busyTitle }) =>
    button(`button.${verb}`, verb, title, busyTitle, async () => {
      if (verb === "cancel" && !confirm(`Cancel ${nameOf(job)}? It cannot be resumed. Its checkpoints stay.`)) return;
      await call(`${jobPath(id)}:${verb}`, { method: "POST" });
    });

  const downloadButton = (step) =>
    button("button.quiet", step, "Download weights", "Downloading…", async () => {
      const response = await request(`${jobPath(id)}/weights`, { query: { checkpoint: String(step) } });
      save(await response.blob(), `${id}-${step}.safetensors`);
    });

  function draw() {
    const state = stateOf(job);
    patch(summary,
      h("div.title", null,
        h("h1", null, nameOf(job)), stateBadge(job),
        h("div.tools", null, ACTIONS.filter(({ from }) => mayChange(job) && from.includes(state)).map(actionButton))),
      h("p.muted.facts", null,
        [job.id, modelOf(job), job.device, preemptionsOf(job)].filter(Boolean).join(" · "),
        " · submitted ", ago(job.create_time), " by ", h("bdi", null, job.owner),
        labelsOf(job, "Compare the jobs with this label", (key, value) => {
          location.hash = `#/compare?${new URLSearchParams({ [`labels.${key}`]: value })}`;
        })),
      h("div", null,
        failure && h("p.note.error", { role: "alert" }, failure),
        job.reason && h(state === "failed" ? "p.note.error" : "p.note", null, job.reason),
        job.warnings.map((warning) => h("p.note.warning", null, warning))),
      h(`section.card.${state}`, null, figures(job, history), bar([{ share: job.step / Math.max(job.total_steps, 1) }])));
    patch(saved, checkpointTable(job, checkpoints, downloadButton));
    classes.show(job);
    if (mayChange(job)) evaluation.show(job, history, checkpoints);
    if (mayStartWorkers()) predictor.show(job);
    patch(jobFile, asJobFile(job.spec));
  }

  const hurry = poll(signal, async () => {
    await identify(signal);
    const fresh = await call(jobPath(id), { signal }).catch((error) => {
      if (error.status !== 404) throw error;
    });
    if (!fresh) return root.replaceChildren(allJobsLink(), h("p.card.empty", null, `There is no job ${id}.`));
    const [drawn, isFirst] = [history, !job];
    [history, { checkpoints }] = await Promise.all([readHistory(fresh), call(`${jobPath(id)}/checkpoints`, { signal })]);
    job = fresh;
    if (isFirst) {
      document.title = `${nameOf(job)} · traind`;
      root.replaceChildren(allJobsLink(), summary, curves.element,
        h("div.pair", null, classes.element, predictor.element),
        ...[mayChange(job) && evaluation.element, mayStartWorkers() && plot.element].filter(Boolean),
        h("div.pair", null, card("Checkpoints", null, saved), card("Log", null, log.element)),
        h("details.card", null, h("summary", null, "The job file, with every default"), jobFile));
      if (mayStartWorkers()) plot.show(job);
    }
    draw();
    if (history !== drawn) curves.draw(job, history);
    log.follow(["succeeded", "failed", "cancelled"].includes(stateOf(job)));
  });
}

// How numbers and jobs read.

import { h } from "./dom.js";

export const NONE = "–";

export const count = (value) => Number(value).toLocaleString("en-US");

export const percent = (share) => `${(100 * share).toFixed(1)}%`;

// Four significant digits.
export function number(value) {
  const rounded = Number(Number(value).toPrecision(4));
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e6) ? rounded.toExponential() : String(rounded);
}

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${Number((value / 1024 ** power).toFixed(1))} ${units[power]}`;
}

export function duration(seconds) {
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
}

export function ago(timestamp) {
  const date = new Date(timestamp);
  const minutes = Math.floor((Date.now() - date) / 60_000);
  const text = minutes < 1 ? "just now"
    : minutes < 60 ? `${minutes} min ago`
    : minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h ago`
    : date.toLocaleDateString();
  return h("time", { title: date.toLocaleString() }, text);
}

export const stateOf = (job) => job.state.replace("JOB_STATE_", "").toLowerCase();

export const stateBadge = (job) => h(`span.state.${stateOf(job)}`, null, stateOf(job));

export const modelOf = (job) => job.spec.model.name || job.spec.model.onnx?.split("/").pop();

export const nameOf = (job) => job.spec.name || modelOf(job);

export const jobLink = (job) => h("a.name", { href: `#/jobs/${encodeURIComponent(job.id)}` }, nameOf(job));

// Each label is a button, which calls `choose` with its key and value.
export const labelsOf = (job, title, choose) =>
  Object.entries(job.spec.labels ?? {}).sort().map(([key, value]) =>
    h("button.tag", { title, onclick: () => choose(key, value) }, `${key}=${value}`));

export const preemptionsOf = ({ preemptions }) =>
  preemptions > 0 && `preempted ${preemptions === 1 ? "once" : `${count(preemptions)} times`}`;

export const lossOf = (job) => (job.step > 0 ? number(job.loss) : NONE);

// As the report and trainctl write a score.
export function score(value) {
  const size = Math.abs(value);
  return size === 0 || (size >= 1e-3 && size < 1e6) ? Number(value).toFixed(4) : Number(value).toExponential(3);
}

// The names of the scores that any of the validations has: the job's metric, and then the others.
export const scoreNames = (job, validations) =>
  [...new Set(validations.flatMap(({ scores }) => Object.keys(scores)))]
    .filter((name) => name !== "loss")
    .sort((one, other) => (other === metricOf(job)) - (one === metricOf(job)) || one.localeCompare(other));

const metricOf = (job) => job.spec.validation?.metric;

// The job's own metric, which chooses its best checkpoint.
export function headline(job, validation) {
  if (!validation) return NONE;
  const value = validation.scores[metricOf(job)];
  return value === undefined ? `loss ${score(validation.loss)}` : `${metricOf(job)} ${score(value)}`;
}

export const bestOf = (job) => headline(job, job.best_validation);

export const bestStepOf = (job) => job.best_validation && `at step ${count(job.best_validation.step)}`;

const COLOURS = ["#4c7fe0", "#e8872b", "#2fa99a", "#d9588f", "#8f6be0", "#7fa83a", "#c9a227", "#3aa7d9"];

export const colourAt = (index) => COLOURS[index % COLOURS.length];

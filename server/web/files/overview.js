// The devices and the list of jobs.

import { call, poll } from "./api.js";
import { bar, card, h, patch, swatch, table } from "./dom.js";
import { Filter } from "./filter.js";
import {
  ago, bestOf, bestStepOf, bytes, colourAt, count, duration, jobLink, labelsOf, lossOf, modelOf, nameOf,
  preemptionsOf, stateBadge, stateOf,
} from "./format.js";

const COLUMNS = [
  ["th", ""], ["th", "Job"], ["th", "Owner"], ["th", "State"], ["th", "Progress"], ["th.number", "Loss"],
  ["th.number", "Best validation"], ["th.number", "Planned memory"], ["th.number", "Submitted"],
];

// These outlive the view, so that Back returns to the same list.
const query = new URLSearchParams();
let pageTokens = [];
const chosen = new Set();

function softwareOf(gpu) {
  if (!gpu) return [];
  return [
    `driver ${gpu.driver}`,
    ...gpu.libraries.map(({ name, version, problem }) => `${name} ${problem ? "not used" : version}`),
    ...gpu.disabled.map((feature) => `${feature} disabled`),
  ];
}

function deviceCard(device, running) {
  const jobs = running.filter((job) => device.job_ids.includes(job.id));
  const parts = jobs.map((job, index) => ({ job, amount: Number(job.planned_bytes), colour: colourAt(index) }));
  const rest = device.reserved_bytes - parts.reduce((sum, part) => sum + part.amount, 0);
  if (rest > 0) parts.push({ amount: rest, colour: "var(--faint)" });
  return card(device.name,
    h("span.muted", null, `${bytes(device.reserved_bytes)} of ${bytes(device.capacity_bytes)} reserved`),
    bar(parts.map(({ amount, colour }) => ({ share: amount / device.capacity_bytes, colour, title: bytes(amount) }))),
    h("div.legend", null,
      parts.map(({ job, amount, colour }) =>
        h("span", null, swatch(colour), job ? jobLink(job) : "other work", h("b", null, bytes(amount)))),
      parts.length === 0 && h("span", null, "Idle")),
    h("p.muted.small", null, [device.description, ...softwareOf(device.gpu)].join(" · ")),
    device.warnings.map((warning) => h("p.note.warning", null, warning)));
}

function progressNote(job) {
  if (stateOf(job) === "queued" && job.queue_position) return ` · number ${job.queue_position} in the queue`;
  return stateOf(job) === "running" && job.eta_seconds > 0 && ` · ${duration(job.eta_seconds)} left`;
}

function jobRow(job, toggle, filter) {
  const byLabel = (key, value) => filter.set(`labels.${key}`, value);
  const labels = labelsOf(job, "Show only the jobs with this label", byLabel);
  const byOwner = { title: "Show only this owner's jobs", onclick: () => filter.set("owner", job.owner) };
  const box = { type: "checkbox", ariaLabel: `Compare ${nameOf(job)}`, checked: chosen.has(job.id) };
  return h("tr", null,
    h("td.narrow", null, h("input", { ...box, onchange: () => toggle(job.id) })),
    h("td.wrap", null, jobLink(job), labels,
      h("div.muted.small", null, [job.id, modelOf(job), preemptionsOf(job)].filter(Boolean).join(" · "))),
    h("td", null, h("button.owner.clip", byOwner, job.owner)),
    h("td", null, stateBadge(job), h("div.muted.small.clip", { title: job.reason }, job.reason)),
    h(`td.progress.${stateOf(job)}`, null,
      bar([{ share: job.step / Math.max(job.total_steps, 1) }]),
      h("div.muted.small", null, `${count(job.step)} / ${count(job.total_steps)}`, progressNote(job))),
    h("td.number", null, lossOf(job)),
    h("td.number", null, bestOf(job), h("div.muted.small", null, bestStepOf(job))),
    h("td.number", null, bytes(job.planned_bytes)),
    h("td.number.muted", null, ago(job.create_time)));
}

const nothingListed = () =>
  query.size > 0 || pageTokens.length > 0
    ? h("p.empty", null, pageTokens.length > 0 ? "There are no older jobs." : "No job matches.")
    : h("p.empty", null, "There are no jobs yet. Start one with ", h("code", null, "trainctl submit job.json"), ".");

export function showOverview(root, signal) {
  const devices = h("div.devices");
  const [tools, list] = [h("div.tools"), h("div")];
  const filter = new Filter(query, () => {
    pageTokens = [];
    hurry();
  });
  root.append(devices, card("Jobs", tools, filter.element, list));
  let page;

  const ask = (change) => (value) => {
    change(value);
    hurry();
  };
  const toggle = (id) => {
    if (!chosen.delete(id)) chosen.add(id);
    drawList();
  };
  const compare = () => {
    location.hash = chosen.size > 0 ? `#/compare/${[...chosen]}` : `#/compare?${query}`;
    chosen.clear();
  };

  function drawList() {
    const next = page.next_page_token;
    const comparing = {
      disabled: chosen.size === 1 || (chosen.size === 0 && page.jobs.length === 0),
      title: "Compare the ticked jobs, or else all that match", onclick: compare,
    };
    patch(tools, h("button", comparing, `Compare ${chosen.size || "all"}`));
    patch(list,
      page.jobs.length ? table(COLUMNS, page.jobs.map((job) => jobRow(job, toggle, filter))) : nothingListed(),
      (next || pageTokens.length > 0) && h("div.tools.pages", null,
        h("button", { disabled: !pageTokens.length, onclick: ask(() => pageTokens.pop()) }, "Newer"),
        h("button", { disabled: !next, onclick: ask(() => pageTokens.includes(next) || pageTokens.push(next)) },
          "Older")));
  }

  const hurry = poll(signal, async () => {
    const paging = [["page_size", 50], ["page_token", pageTokens.at(-1) ?? ""]];
    const [listed, running, found] = await Promise.all([
      call("jobs", { query: [...query, ...paging], signal }),
      call("jobs", { query: { state: "JOB_STATE_RUNNING" }, signal }),
      call("devices", { signal }),
    ]);
    page = listed;
    patch(devices, found.devices.map((device) => deviceCard(device, running.jobs)));
    drawList();
  });
}

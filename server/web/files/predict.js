// Predicts the photos or scans that are dropped anywhere on a job's page, or chosen with a button.

import { call, jobPath } from "./api.js";
import { bar, card, h, save, swatch } from "./dom.js";
import { count, number, percent } from "./format.js";

const MOST_PHOTOS = 20;
const MOST_ROWS = 5;
const PREVIEW_PIXELS = 240;
const TABLE_ENDINGS = [".csv", ".tsv", ".tab"];

// A canvas needs no URL, so the page's policy need not allow one. It stays empty for a format that the browser lacks.
function preview(file) {
  const canvas = h("canvas", { width: PREVIEW_PIXELS, height: PREVIEW_PIXELS });
  createImageBitmap(file).then((image) => {
    const scale = PREVIEW_PIXELS / Math.max(image.width, image.height);
    const [width, height] = [image.width * scale, image.height * scale];
    canvas.getContext("2d").drawImage(image, (PREVIEW_PIXELS - width) / 2, (PREVIEW_PIXELS - height) / 2, width, height);
    image.close();
  }, () => {});
  return canvas;
}

function answerOf({ error, label, labels, probabilities, values, outputs }, classes) {
  if (error) return h("p.error", null, error);
  const row = (name, ...cells) => h("div.row", null, h("span", { title: name }, name), cells);
  const own = Object.entries(outputs).sort(([one], [other]) => one.localeCompare(other));
  if (own.length) {
    return own.map(([name, { shape, values: numbers }]) => row(name, h("b", null,
      numbers.length <= MOST_ROWS ? numbers.map((one) => number(Number(one))).join(", ") : `${shape.join(" × ")} numbers`)));
  }
  if (values.length) {
    const shown = values.slice(0, 4 * MOST_ROWS);
    return [
      shown.map((value, index) => row(classes[index], h("b", null, number(value)))),
      shown.length < values.length && h("p.muted.small", null, `and ${count(values.length - shown.length)} more`),
    ];
  }
  const likeliest = probabilities.map((share, index) => [classes[index], share]).sort((one, other) => other[1] - one[1]);
  return [
    h("p.verdict", null, label || labels.join(", ") || "No label"),
    likeliest.slice(0, MOST_ROWS).map(([name, share]) => row(name, bar([{ share }]), h("b", null, percent(share)))),
  ];
}

// A file's first sample has the index 0, and a photo has no other.
function labelAnswers({ classes, predictions }, chosen) {
  const firsts = predictions.filter(({ index }) => index === 0);
  const isTable = ({ name }) => TABLE_ENDINGS.some((ending) => name.toLowerCase().endsWith(ending));
  const files = firsts.length < chosen.length ? chosen.filter((file) => !isTable(file)) : chosen;
  return firsts.map((prediction, place) =>
    h("div.answer", null, preview(files[place]),
      h("div", null, h("p.muted.small", null, files[place].name), answerOf(prediction, classes))));
}

const keyOf = (legend) => h("ul.key", null, legend.map(({ name, color }) => h("li", null, swatch(color), name)));
const failure = (path, error) => h("div.overlay", null, h("p.muted.small", null, path), h("p.error", null, error));

// Each prediction without an error has the next mask and the next overlay.
function maskAnswers({ predictions, masks, overlays, legend }) {
  const answers = predictions.map(({ path, error, mask }) => {
    if (error) return failure(path, error);
    const { data } = masks.shift();
    const onclick = () => save(new Blob([Uint8Array.from(atob(data), (byte) => byte.charCodeAt(0))]), mask);
    return h("div.overlay", null,
      h("img", { alt: `The mask of ${path}`, src: `data:image/png;base64,${overlays.shift().data}` }),
      h("p.muted.small", null, h("span", null, path), h("button", { onclick }, "Save mask")));
  });
  return [keyOf(legend), ...answers];
}

// Such as "12 x RBC, 1 x WBC", with the commonest class first.
function countsOf(boxes) {
  const counts = new Map();
  for (const { label } of boxes) counts.set(label, (counts.get(label) ?? 0) + 1);
  return [...counts].sort((one, other) => other[1] - one[1]).map(([label, many]) => `${count(many)} x ${label}`).join(", ");
}

// Each prediction without an error has the next overlay. The key has only the classes that were found.
function boxAnswers({ predictions, overlays, legend }) {
  const found = new Set(predictions.flatMap(({ boxes }) => boxes.map(({ label }) => label)));
  return [keyOf(legend.filter(({ name }) => found.has(name))), ...predictions.map(({ path, error, boxes }) => {
    if (error) return failure(path, error);
    return h("div.overlay", null,
      h("img", { alt: `The boxes of ${path}`, src: `data:image/png;base64,${overlays.shift().data}` }),
      h("p.muted.small", null, h("span", null, path), h("span", null, countsOf(boxes) || "No boxes")));
  })];
}

export class Predictor {
  #input = h("input", { type: "file", multiple: true, hidden: true });
  #status = h("p.empty", { role: "status" }, "Drop a photo anywhere on this page.");
  #answers = h("div.answers");
  #button = h("button", { onclick: () => this.#input.click() }, "Choose photos");
  element = card("Predict", this.#button, this.#input, this.#answers, this.#status);
  #request;
  #answersOf = labelAnswers;

  constructor(id, signal) {
    this.path = `${jobPath(id)}:predict`;
    this.element.classList.add("predictor");
    this.element.hidden = true;
    signal.addEventListener("abort", () => this.#request?.abort());
    this.#input.onchange = () => {
      this.#predict([...this.#input.files]);
      this.#input.value = ""; // Or the same photo could not be chosen again.
    };
    const onDrag = (event) => {
      if (this.element.hidden || !event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      this.element.classList.toggle("target", event.type === "dragover");
      if (event.type === "drop") this.#predict([...event.dataTransfer.files]);
    };
    for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, onDrag, { signal });
  }

  show(job) {
    this.#answersOf = job.predicts_masks ? maskAnswers : job.predicts_boxes ? boxAnswers : labelAnswers;
    this.element.hidden = !job.predicts_masks && !job.input_extensions.includes(".jpg");
    if (job.predicts_masks && !this.#request) {
      this.#button.textContent = "Choose files";
      this.#say("empty", "Drop a file anywhere on this page to see its mask.");
    }
    // A table among the photos gives them their further inputs.
    const tables = job.input_names.length > 1 ? TABLE_ENDINGS : [];
    this.#input.accept = [...job.input_extensions, ...tables].join();
  }

  #say(selector, text) {
    Object.assign(this.#status, { className: selector, textContent: text });
  }

  async #predict(chosen) {
    const files = chosen.slice(0, MOST_PHOTOS);
    if (files.length === 0) return;
    this.#request?.abort();
    const { signal } = (this.#request = new AbortController());
    const body = new FormData();
    for (const file of files) body.append("file", file);
    this.#answers.replaceChildren();
    this.#say("empty", "Predicting…");
    this.element.scrollIntoView({ block: "nearest" });
    try {
      const overlay = this.#answersOf !== labelAnswers;
      const answer = await call(this.path, { method: "POST", query: { overlay }, body, signal });
      this.#answers.replaceChildren(...this.#answersOf(answer, files));
      const rest = chosen.length > files.length ? ` These are the first ${files.length}; trainctl predict takes more.` : "";
      this.#say("muted small", `By the checkpoint of step ${count(answer.step)}.${rest}`);
    } catch (error) {
      if (!signal.aborted) this.#say("note error", error.message);
    }
  }
}

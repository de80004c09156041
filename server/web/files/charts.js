// Line charts on dygraphs. It writes its legends as markup, so it is given numbers only and the legend is drawn here.

import { card, h, patch, swatch, switcher } from "./dom.js";
import { count, duration, number } from "./format.js";

// Even a hidden legend of its own sets inline styles, which the page's policy forbids.
Dygraph.PLUGINS = Dygraph.PLUGINS.filter((plugin) => plugin !== Dygraph.Plugins.Legend);

export const STEPS = { format: (step) => `step ${count(step)}`, tick: (step) => (step % 1 ? "" : count(step)) };
export const SECONDS = { format: duration, tick: (seconds) => `${count(seconds)} s` };

// The [x, y] pairs of one field of steps or validations.
export const pointsOf = (records, field, x = (record) => record.step) =>
  records.map((record) => [x(record), Number(record[field])]).filter(([, y]) => Number.isFinite(y));

export const scorePoints = (validations, name, x) =>
  pointsOf(validations.map(({ step, scores }) => ({ step, value: scores[name] })), "value", x);

// An exponential moving average, corrected for its start, whose reach grows with the number of points.
export function smoothed(points) {
  const decay = 1 - 1 / Math.max(points.length / 50, 1);
  let sum = 0;
  let weight = 0;
  return points.map(([x, y]) => [x, (sum = sum * decay + y) / (weight = weight * decay + 1)]);
}

function rowsOf(series) {
  const rows = new Map();
  series.forEach(({ points }, index) => {
    for (const [x, y] of points) {
      if (!rows.has(x)) rows.set(x, [x, ...series.map(() => null)]);
      rows.get(x)[index + 1] = y;
    }
  });
  return [...rows.values()].sort((one, other) => one[0] - other[0]);
}

export class Chart {
  #legend = h("div.legend");
  #plot = h("div.plot");
  #notice = h("p.empty");
  #tools = h("div");
  #graph;
  #content;
  #pointer;
  #isLogarithmic = false;

  // `format` and `tick` write a value in the legend and on the axis. `empty` shows while there are no points.
  constructor(title, signal, { format = number, tick = format, empty = "No steps yet.", offersLog, axis } = {}) {
    Object.assign(this, { format, tick, empty, offersLog, axis });
    this.element = card(title, this.#tools, this.#legend, h("div.frame", null, this.#plot, this.#notice));
    signal.addEventListener("abort", () => this.#graph?.destroy());
  }

  // A series has `points` and a `colour`, and may have a `name` for the legend, `dots`, `dashes`, `fill` or a `width`.
  // Each of `marks` is an x with the title of what begins there.
  draw(series, { x = STEPS, marks = [] } = {}) {
    series = series.filter(({ points }) => points.length > 0);
    this.#content = { series, x, marks };
    this.#notice.textContent = series.length ? "" : this.empty;
    this.#plot.classList.toggle("blank", !series.length);
    this.#drawLegend();
    if (!series.length) return;

    const options = { ...this.#options(series, x), file: rowsOf(series) };
    if (this.#graph) this.#graph.updateOptions(options);
    else this.#graph = new Dygraph(this.#plot, options.file, { ...this.#lastingOptions(), ...options });
    if (!this.offersLog) return;
    patch(this.#tools, switcher([[false, "linear"], [true, "log"]], this.#isLogarithmic, (value) => {
      this.#isLogarithmic = value;
      this.draw(series, { x, marks });
    }));
  }

  // Shows a button for each of `names` beside the title, if there are several.
  offer(names, chosen, choose) {
    patch(this.#tools, names.length > 1 && switcher(names.map((name) => [name, name]), chosen, choose, "div.switcher.verbatim"));
  }

  #lastingOptions() {
    const point = (x) => {
      this.#pointer = x;
      this.#drawLegend();
    };
    return {
      resizable: "passive",
      connectSeparatedPoints: true,
      axisLineColor: "rgba(128, 136, 150, 0.5)",
      gridLineColor: "rgba(128, 136, 150, 0.45)",
      axisLabelFontSize: 11,
      xRangePad: 6,
      fillAlpha: 0.12,
      highlightCallback: (_event, x) => point(x),
      unhighlightCallback: () => point(undefined),
      underlayCallback: (context, area, graph) => this.#drawMarks(context, area, graph),
    };
  }

  #options(series, x) {
    const style = ({ points, colour, dots, dashes, fill, width = 1.75 }) => ({
      color: colour,
      strokeWidth: width,
      strokePattern: dashes ? [5, 4] : null,
      fillGraph: Boolean(fill),
      drawPoints: Boolean(dots) && points.length <= 60,
      pointSize: 2.5,
    });
    return {
      labels: ["x", ...series.map((_, index) => `y${index}`)],
      series: Object.fromEntries(series.map((one, index) => [`y${index}`, style(one)])),
      axes: {
        x: { axisLabelFormatter: x.tick, drawGrid: false, axisLabelWidth: 80 },
        y: {
          axisLabelFormatter: (value) => this.tick(value),
          axisLabelWidth: 56,
          logscale: this.#isLogarithmic,
          ...this.axis,
        },
      },
    };
  }

  #drawMarks(context, area, graph) {
    context.save();
    context.font = "11px system-ui, sans-serif";
    this.#content.marks.forEach(([x, title], index, marks) => {
      const left = index ? graph.toDomXCoord(x) : area.x;
      const right = index + 1 < marks.length ? graph.toDomXCoord(marks[index + 1][0]) : area.x + area.w;
      context.fillStyle = "rgba(128, 136, 150, 0.1)";
      if (index % 2) context.fillRect(left, area.y, right - left, area.h);
      context.fillStyle = "rgb(128, 136, 150)";
      if (context.measureText(title).width + 10 < right - left) context.fillText(title, left + 6, area.y + 13);
    });
    context.restore();
  }

  // Shows the values under the pointer, or else the latest. Series of the same name share an entry, with their mean.
  #drawLegend() {
    const { series, x } = this.#content;
    const pointer = this.#pointer ?? Infinity;
    patch(this.#legend,
      [...new Set(series.map(({ name }) => name))].filter(Boolean).map((name) => {
        const named = series.filter((one) => one.name === name);
        const points = named.map((one) => one.points.findLast(([at]) => at <= pointer)).filter(Boolean);
        const mean = points.reduce((sum, [, y]) => sum + y, 0) / points.length;
        return h("span", { title: named.length > 1 ? `The mean of ${points.length} curves` : "" },
          swatch(named[0].colour), name, points.length > 0 && h("b", null, this.format(mean)));
      }),
      pointer < Infinity && h("span.pointer", null, x.format(pointer)));
  }
}

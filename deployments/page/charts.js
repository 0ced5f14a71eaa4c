// Small SVG charts. A series is { origin, label, points: [[x, y], ...], kind: "dots" | "area" | "bars" | "faint" }.

import { byId, shape } from "./dom.js";

const MARGIN = { left: 36, right: 8, top: 6, bottom: 22 };
const MAX_BAR_PX = 14;
const LABEL_PX = 14;
const TICK_PX = 44; // the least room for a label of the x axis

const latest = new Map(); // by chart, for drawing it again at another size
const resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => draw(target)));

export function plot(id, series, options = {}) {
  const svg = byId(id);
  if (!latest.has(svg)) resizes.observe(svg);
  latest.set(svg, { series: series.filter(({ points }) => points.length), ...options });
  draw(svg);
}

function draw(svg) {
  const { series, empty = "Send a prompt", xUnit = "", yUnit = "", xRange, yMax = 0, whole } = latest.get(svg);
  const { width, height } = svg.getBoundingClientRect();
  if (!series.length) {
    svg.replaceChildren(shape("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, empty));
    return;
  }
  const points = series.flatMap((each) => each.points);
  const extreme = (pick, axis) => points.reduce((best, point) => pick(best, point[axis]), points[0][axis]);
  const [left, right] = xRange ?? [extreme(Math.min, 0), Math.max(extreme(Math.max, 0), extreme(Math.min, 0) + 1)];
  const highest = Math.max(yMax, extreme(Math.max, 1)) || 1;
  const yStep = Math.max(niceStep(highest / 4), whole ? 1 : 0);
  const top = Math.ceil(highest / yStep) * yStep;
  const x = (value) => MARGIN.left + ((value - left) / (right - left)) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => height - MARGIN.bottom - (value / top) * (height - MARGIN.top - MARGIN.bottom);
  const xStep = Math.max(niceStep(((right - left) * TICK_PX) / Math.max(width - MARGIN.left - MARGIN.right, TICK_PX)), 1);
  svg.replaceChildren(
    ...ticks(0, top, yStep).flatMap((value) => [
      shape("line", { class: "grid", x1: x(left), x2: x(right), y1: y(value), y2: y(value) }),
      shape("text", { x: MARGIN.left - 7, y: y(value) + 4, "text-anchor": "end" }, value + yUnit),
    ]),
    ...ticks(left, right, xStep).map((value) =>
      shape("text", { x: x(value), y: height - 5, "text-anchor": "middle" }, value + xUnit),
    ),
    ...series.map((each) => shape("g", { "data-origin": each.origin }, ...marks(each, x, y))),
    ...labels(series, x, y),
  );
}

// Each label stands over the end of its line. One that would cover a higher label goes under its line instead.
function labels(series, x, y) {
  const ends = series.filter(({ label }) => label).map((each) => ({ ...each, end: each.points.at(-1) }));
  let free = -Infinity;
  return ends.sort((a, b) => b.end[1] - a.end[1]).map(({ label, origin, end: [at, value] }) => {
    const baseline = y(value) - 7 >= free ? y(value) - 7 : Math.max(y(value) + LABEL_PX, free);
    free = baseline + LABEL_PX;
    return shape("text", { class: "key", "data-origin": origin, x: x(at), y: baseline }, label);
  });
}

function marks({ kind, points }, x, y) {
  if (kind === "bars" || kind === "faint") {
    const width = Math.min(0.8 * (x(1) - x(0)), MAX_BAR_PX);
    const bars = points.map(([at, value]) => `M${x(at) - width / 2},${y(0)}V${y(value)}h${width}V${y(0)}z`);
    return [shape("path", { class: kind === "faint" ? "bar faint" : "bar", d: bars.join("") })];
  }
  const path = `M${points.map(([at, value]) => `${x(at)},${y(value)}`).join("L")}`;
  const line = shape("path", { class: "line", d: path });
  if (kind === "area") return [shape("path", { class: "area", d: `${path}V${y(0)}H${x(points[0][0])}z` }), line];
  const dot = ([at, value]) =>
    shape("circle", { class: "dot", cx: x(at), cy: y(value), r: 2.5 }, shape("title", {}, `${at}: ${value.toFixed(1)}`));
  return [line, ...points.map(dot)];
}

function niceStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].find((factor) => factor * power >= least) * power;
}

function ticks(from, to, step) {
  const values = [];
  for (let index = Math.ceil(from / step); index <= to / step + 1e-9; index++) {
    values.push(Number((index * step).toPrecision(6)));
  }
  return values;
}

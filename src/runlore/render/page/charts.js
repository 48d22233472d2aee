"use strict";
// Draws the charts from the data in the page. Text from a log arrives escaped, and is never set as HTML here.
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const root = document.documentElement;
// `zoom` is in the axis's units. Runs go by their keys, which last while a live page changes: `picked` is the
// one whose finding was clicked, and `pointed` the one under the pointer.
const view = { zoom: null, smoothing: 40, log: false, epochs: false, hidden: new Set(), pinned: new Set(), picked: null, pointed: null };
// With more runs than there are pens, only the best and the pinned ones get theirs.
const PENS = 32, BEST_OF_MANY = 8, GREY = "#8a929c";
let data, charts = [];

const keyOf = (run) => data.runs[run].key;
const isShown = (run) => !view.hidden.has(keyOf(run));
const isLit = (run) => isShown(run) && (view.pinned.has(keyOf(run)) || [view.picked, view.pointed].includes(keyOf(run)));
const hasPen = (run) => data.runs.length <= PENS || data.runs[run].rank < BEST_OF_MANY || isLit(run);
const shownRuns = () => [...data.runs.keys()].filter(isShown);
const runOf = (item) => Number(item.name.split(" ")[1]);
const themed = (colour) => (root.classList.contains("dark") && data.dark[colour]) || colour;
const cssColour = (name) => getComputedStyle(root).getPropertyValue(name).trim();
const brief = (value) => (value && (Math.abs(value) >= 1e5 || Math.abs(value) < 1e-3) ? value.toExponential(1) : String(Number(value.toPrecision(3))));

// Along straight lines between knots, from their column `from` to the other.
function along(knots, value, from) {
  const next = knots.findIndex((knot, place) => place && (knot[from] >= value || place === knots.length - 1));
  const [before, after] = [knots[next - 1], knots[next]];
  return before[1 - from] + ((value - before[from]) * (after[1 - from] - before[1 - from])) / (after[from] - before[from]);
}

const onAxis = (run, step) => (view.epochs ? along(data.runs[run].epochs, step, 0) : step);
const stepAt = (run, place) => (view.epochs ? along(data.runs[run].epochs, place, 1) : place);
// Only a chart with a forecast or a plan in it reaches past the last step.
const wholeAxis = (chart) => [0, 1.005 * (Math.max(0, ...shownRuns().map((run) => onAxis(run, Math.max(data.runs[run].end, chart.planned, 1)))) || 1)];

// A centred mean whose window shrinks towards the ends, so that it neither lags nor hides a steep start.
// Taken twice, since once leaves a box around each spike.
const smoothed = (values) => averaged(averaged(values));

function averaged(values) {
  const reach = Math.max(1, Math.round((view.smoothing / 100) ** 2 * 0.09 * values.length));
  const sums = [0];
  for (const value of values) sums.push(sums.at(-1) + value);
  return values.map((_, place) => {
    const first = place - Math.min(reach, place >> 1);
    const last = Math.min(place + (place - first), values.length - 1);
    return (sums[last + 1] - sums[first]) / (last + 1 - first);
  });
}

function isOutlier({ meta: { limits } }, y) {
  const slack = limits ? 1e-4 * Math.max(...limits.map(Math.abs)) : 0;
  return Boolean(limits) && y !== null && (y < limits[0] - slack || y > limits[1] + slack);
}

// What is drawn, and the logged rows that a smoothed line stands in for.
function tracesOf(chart) {
  const traces = [], undrawn = [], anyLit = data.several && shownRuns().some(isLit);
  for (const given of chart.traces) {
    const { role, run, noisy } = given.meta;
    if (!isShown(run) || (role === "smooth" && !(view.smoothing && (noisy || view.smoothing > 40)))) continue;
    const trace = { ...given, x: given.x.map((step) => onAxis(run, step)), line: { ...given.line, color: themed(given.line.color) } };
    if (given.marker) trace.marker = { ...given.marker, color: trace.line.color };
    if (!given.hoverinfo) trace.hovertemplate = data.several ? "%{fullData.name}: %{y:.4~g}<extra></extra>" : "%{y:.4~g}";
    if (view.smoothing && (role === "smooth" || (role === "stacked" && given.y.length >= 30))) trace.y = smoothed(given.y);
    trace.opacity = anyLit && !isLit(run) ? 0.18 : (given.opacity ?? 1);
    if (role === "smooth") {
      const raw = traces.pop();
      // Smoothing leaves outliers out, so a close look needs the rows themselves.
      const isWanted = !data.several || isLit(run) || (view.log && raw.y.some((y) => isOutlier(raw, y)));
      (isWanted ? traces : undrawn).push({ ...raw, opacity: 0.3 * trace.opacity, line: { ...raw.line, width: 1, dash: "solid" } });
      if (!data.several) trace.name = `${trace.name}, smoothed`;
    }
    traces.push(trace);
  }
  return { traces, undrawn };
}

// Runs without a pen become one grey trace, since Plotly's cost goes by the number of traces.
function merged(traces) {
  const rest = traces.filter((trace) => !hasPen(trace.meta.run));
  if (!rest.length) return traces;
  const joined = (values) => rest.flatMap((trace) => [...values(trace), null]);
  const grey = {
    type: "scatter", mode: "lines", name: "other runs", opacity: 0.3, line: { color: GREY, width: 1, simplify: false },
    x: joined((trace) => trace.x), y: joined((trace) => trace.y), text: joined((trace) => trace.x.map(() => trace.name)),
    customdata: joined((trace) => trace.x.map(() => trace.meta.run)), hovertemplate: "%{text}: %{y:.4~g}<extra></extra>",
  };
  return [grey, ...traces.filter((trace) => hasPen(trace.meta.run))];
}

function pointsIn(traces, [from, to]) {
  const points = [];
  for (const trace of traces) {
    trace.x.forEach((x, place) => {
      const y = trace.y[place];
      if (y !== null && (trace.x[place + 1] ?? x) >= from && (trace.x[place - 1] ?? x) <= to) points.push({ x, y, trace });
    });
  }
  return points;
}

// Round values for a log axis: powers of ten, or 1, 2 and 5 times them, or even steps, as its span allows.
function logTicks(low, high) {
  const between = (first, last, stride) => Array.from({ length: Math.max(0, Math.floor((last - first) / stride) + 1) }, (_, place) => first + place * stride);
  if (high - low > 2.2) return between(Math.ceil(low), high, Math.ceil((high - low) / 5)).map((power) => 10 ** power);
  if (high - low > 1) return between(Math.floor(low), high, 1).flatMap((power) => [1, 2, 5].map((times) => times * 10 ** power));
  const rough = (10 ** high - 10 ** low) / 6, unit = 10 ** Math.floor(Math.log10(rough));
  const stride = unit * [1, 2, 5, 10].find((times) => times * unit >= rough);
  return between(Math.ceil(10 ** low / stride) * stride, 10 ** high, stride);
}

// The range of what is in view. Outliers are cut off and marked, unless the reader has asked for a close look.
function verticalOf({ traces, undrawn }, range) {
  if (traces.some((trace) => trace.stackgroup)) return { axis: { type: "linear", autorange: true }, outliers: [], remark: view.log && "linear, since its parts add up" };
  const points = pointsIn(traces, range);
  const log = view.log && points.some(({ y }) => y > 0) && !points.some(({ y }) => y < 0);
  const remark = view.log && !log && points.length > 0 && `linear, since ${points.some(({ y }) => y < 0) ? "it goes below" : "it is"} 0`;
  const isClose = (trace) => log || (view.zoom && (!data.several || keyOf(trace.meta.run) === view.picked));
  const scaled = (y) => (log ? Math.log10(Math.max(y, 0)) : y);
  const calm = points.filter(({ y, trace }) => isClose(trace) || !isOutlier(trace, y));
  const inside = (calm.length ? calm : points).map(({ y }) => scaled(y)).filter(Number.isFinite);
  if (!inside.length) return { axis: { type: "linear", range: [0, 1], showticklabels: false }, outliers: [], remark };
  const high = inside.reduce((a, b) => Math.max(a, b));
  const low = Math.max(inside.reduce((a, b) => Math.min(a, b)), log ? high - 12 : -Infinity);
  const far = [...points, ...pointsIn(undrawn, range).filter(({ y, trace }) => isOutlier(trace, y))]
    .filter(({ y, trace }) => trace.meta.role !== "smooth" && (scaled(y) > high || scaled(y) < low));
  const pad = (far.length ? 0.12 : 0.06) * (high - low) || (log ? 0.1 : 0.1 * Math.abs(high)) || 1;
  const outliers = [[(y) => y > high, high + pad / 2, 1], [(y) => y < low, low - pad / 2, -1]].flatMap(([test, edge, way]) => {
    const beyond = far.filter(({ y }) => test(scaled(y))).sort((a, b) => way * (b.y - a.y));
    // The furthest at each place across, since more would only hide each other.
    const marked = [...new Map(beyond.map((point) => [Math.round((100 * (point.x - range[0])) / (range[1] - range[0])), point]).reverse()).values()];
    return !beyond.length ? [] : [{
      type: "scatter", mode: "markers+text", name: "off the scale", cliponaxis: true,
      x: marked.map(({ x }) => x), y: marked.map(() => (log ? 10 ** edge : edge)),
      hovertext: marked.map(({ y, trace }) => (data.several ? `${trace.name}: ${brief(y)}` : brief(y))), hovertemplate: data.several ? "%{hovertext}<extra></extra>" : "%{hovertext}",
      marker: { symbol: way > 0 ? "triangle-up" : "triangle-down", size: 8, color: marked.map(({ trace }) => (data.several ? (hasPen(trace.meta.run) ? trace.line.color : GREY) : cssColour("--ink"))) },
      worst: { x: beyond[0].x, y: edge, text: `${way > 0 ? "up" : "down"} to ${brief(beyond[0].y)}`, way },
    }];
  });
  const size = log ? 10 ** high : Math.max(Math.abs(low), Math.abs(high));
  const tickformat = (size && size < 1e-3) || size >= 1e7 || (log && low < -4) ? ".3~e" : ",.4~g";
  const ticks = log ? { tickmode: "array", tickvals: logTicks(low - pad, high + pad) } : {};
  return { axis: { tickformat, labelalias: { "0e+0  ": "0  " }, type: log ? "log" : "linear", range: [low - pad, high + pad], ...ticks }, outliers, remark };
}

function placed(shape, [from, to]) {
  const [x0, x1] = [shape.x0, shape.x1].map((step) => onAxis(runOf(shape), step));
  // A band needs its outline only while it is too narrow to see.
  const isWide = shape.type === "rect" && x1 - x0 > 0.01 * (to - from);
  return { ...shape, x0, x1, line: isWide ? { width: 0 } : shape.line };
}

// The furthest outliers' values, and one label for all that is not finite, so that none is set over another.
function notesOf(chart, outliers, [from, to]) {
  const within = (x) => Math.min(Math.max(x, from), to), side = (x) => (x > from + 0.6 * (to - from) ? "right" : "left");
  const note = (x, text, more) => ({ x: within(x), text, xanchor: side(x), showarrow: false, font: { size: 11 }, bgcolor: cssColour("--card"), ...more });
  const notes = outliers.map(({ worst: { x, y, text, way } }) => note(x, text, { y, yshift: -13 * way, xshift: side(x) === "left" ? 4 : -4 }));
  const gaps = chart.gaps.filter(({ run }) => isShown(run));
  if (!gaps.length || onAxis(gaps[0].run, gaps[0].step) < from || onAxis(gaps[0].run, gaps[0].step) > to) return notes;
  const names = gaps.map(({ name }) => name).filter(Boolean), words = [...new Set(gaps.map(({ word }) => word))].join(" or ");
  const who = names.length > 2 ? `${names[0]} and ${names.length - 1} more` : names.join(" and ");
  return [...notes, note(onAxis(gaps[0].run, gaps[0].step), who ? `${who}: ${words}` : words, { y: !who ? 0.5 : outliers.length ? 0.68 : 0.84, yref: "y domain", ...(who ? {} : { xanchor: "center" }) })];
}

function draw(chart) {
  const range = view.zoom ?? wholeAxis(chart);
  const lines = tracesOf(chart);
  const { axis, outliers, remark } = verticalOf(lines, range);
  // Among several runs, only the lit ones' findings are shaded.
  const shows = (item) => isShown(runOf(item)) && (!data.several || isLit(runOf(item)) || (!item.name.startsWith("finding") && hasPen(runOf(item))));
  const [ink, quiet, grid, card, rule] = ["--ink", "--quiet", "--grid", "--card", "--rule"].map(cssColour);
  const ruled = { gridcolor: grid, zeroline: false, exponentformat: "e", tickfont: { size: 11 } };
  const layout = {
    margin: { l: 60, r: 14, t: chart === charts[0] ? 22 : 10, b: 40 },
    paper_bgcolor: card, plot_bgcolor: card, showlegend: false,
    font: { color: quiet, family: getComputedStyle(document.body).fontFamily },
    hovermode: data.several ? "closest" : "x unified",
    hoverlabel: { bgcolor: card, bordercolor: rule, font: { color: ink }, namelength: -1 },
    // On a touch screen a drag has to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      ...ruled, range: [...range], showgrid: false, showline: true, linecolor: rule, ticks: "outside", tickcolor: rule,
      exponentformat: view.epochs ? "none" : "B", hoverformat: view.epochs ? ".4~r" : ",d", spikethickness: 1, spikecolor: quiet,
      title: { text: view.epochs ? "epoch" : data.unit, font: { size: 11 }, standoff: 4 },
    },
    yaxis: { ...ruled, ...axis, fixedrange: true, nticks: 6, ticksuffix: "  ", automargin: true },
    shapes: chart.shapes.filter(shows).map((shape) => placed(shape, range)),
    annotations: [...chart.annotations.map((note) => ({ ...note, x: onAxis(0, note.x) })), ...notesOf(chart, outliers, range)],
  };
  chart.element.parentElement.querySelector(".remark").textContent = remark || "";
  const isFirst = !chart.element.on;
  Plotly.react(chart.element, [...merged(lines.traces), ...outliers], layout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
  chart.stale = false;
  if (!isFirst) return;
  const tell = (what, detail) => chart.element.dispatchEvent(new CustomEvent(what, { bubbles: true, detail }));
  chart.element.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change && "xaxis.range[1]" in change) tell("chartzoom", [change["xaxis.range[0]"], change["xaxis.range[1]"]]);
  });
  chart.element.on("plotly_doubleclick", () => tell("chartreset"));
  chart.element.on("plotly_click", ({ points: [point] }) => tell("chartclick", point.data.meta?.run ?? point.customdata));
}

// What is on the screen is drawn at once, and what is near it a moment later, so that a click is answered quickly.
const distanceOf = ({ element }) => {
  const { top, bottom, width } = element.getBoundingClientRect();
  return width && element.checkVisibility?.() !== false ? Math.max(0, top - innerHeight, -bottom) : Infinity;
};
let later;

function drawStale() {
  clearTimeout(later);
  const start = performance.now(), near = charts.filter((chart) => chart.stale && distanceOf(chart) < 1500);
  for (const chart of near.sort((a, b) => distanceOf(a) - distanceOf(b))) {
    if (distanceOf(chart) && performance.now() - start > 150) {
      later = setTimeout(drawStale, 30);
      return;
    }
    draw(chart);
  }
}

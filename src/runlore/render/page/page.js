"use strict";
// Draws the charts from the data in the page. Text from a log arrives escaped, and is never set as HTML here.
(() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const one = (selector) => document.querySelector(selector);
  const all = (selector) => [...document.querySelectorAll(selector)];
  const root = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  // `zoom` is in the axis's units. `picked` is the run whose finding was clicked, `pointed` the one under the pointer.
  const view = { zoom: null, smoothing: 40, log: false, epochs: false, hidden: new Set(), picked: null, pointed: null };
  const charts = data.charts.map((chart, place) => ({ ...chart, element: one(`#chart-${place}`), stale: true }));

  const scale = (run) => (view.epochs ? 1 / data.runs[run].stepsPerEpoch : 1);
  // Only a chart with a forecast or a plan in it reaches past the last step.
  const wholeAxis = (chart) => [0, 1.005 * Math.max(chart.planned * scale(0), ...data.runs.map((run, place) => Math.max(run.end, 1) * scale(place)))];
  const spotlit = () => view.pointed ?? view.picked;
  const runOf = (item) => Number(item.name.split(" ")[1]);
  const themed = (colour) => (root.classList.contains("dark") && data.dark[colour]) || colour;
  const cssColour = (name) => getComputedStyle(root).getPropertyValue(name).trim();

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

  function tracesOf(chart) {
    const traces = [];
    for (const given of chart.traces) {
      const { role, run, noisy } = given.meta;
      if (view.hidden.has(run) || (role === "smooth" && !(view.smoothing && (noisy || view.smoothing > 40)))) continue;
      const trace = { ...given, x: given.x.map((step) => step * scale(run)), line: { ...given.line, color: themed(given.line.color) } };
      if (given.marker) trace.marker = { ...given.marker, color: trace.line.color };
      if (!given.hoverinfo) trace.hovertemplate = data.several ? "%{fullData.name}: %{y:.4~g}<extra></extra>" : "%{y:.4~g}";
      if (view.smoothing && (role === "smooth" || (role === "stacked" && given.y.length >= 30))) trace.y = smoothed(given.y);
      trace.opacity = data.several && spotlit() !== null && spotlit() !== run ? 0.14 : (given.opacity ?? 1);
      if (role === "smooth") {
        const raw = traces.pop();
        const faint = { opacity: 0.3, line: { ...raw.line, width: 1, dash: "solid" } };
        if (!data.several || spotlit() === run) traces.push({ ...raw, ...faint });
        if (!data.several) trace.name = `${trace.name}, smoothed`;
      }
      traces.push(trace);
    }
    return traces;
  }

  // The range of what is in view. Outliers are cut off and marked, unless the reader has asked for a close look.
  function verticalOf(chart, traces, [from, to]) {
    if (traces.some((trace) => trace.stackgroup)) return { axis: { type: "linear", autorange: true }, outliers: [] };
    const points = traces.flatMap((trace) =>
      trace.x.map((x, place) => [x, trace.y[place]]).filter(([, y], place) =>
        y !== null && (trace.x[place + 1] ?? trace.x[place]) >= from && (trace.x[place - 1] ?? trace.x[place]) <= to));
    const log = view.log && points.some(([, y]) => y > 0) && !points.some(([, y]) => y < 0);
    const [floor, ceiling] = chart.limits && !log && !view.zoom ? chart.limits : [-Infinity, Infinity];
    const slack = 1e-4 * Math.max(Math.abs(floor), Math.abs(ceiling));
    const isInside = ([, y]) => y >= floor - slack && y <= ceiling + slack;
    const inside = points.filter(isInside).map(([, y]) => (log ? Math.log10(y) : y)).filter(Number.isFinite);
    if (!inside.length) return { axis: { type: "linear", range: [0, 1], showticklabels: false }, outliers: [] };
    let low = inside.reduce((a, b) => Math.min(a, b));
    const high = inside.reduce((a, b) => Math.max(a, b));
    if (log) low = Math.max(low, high - 8);
    const outside = points.filter((point) => !isInside(point));
    const pad = (outside.length ? 0.12 : 0.06) * (high - low) || 0.1 * Math.abs(high) || 1;
    const outliers = [[(y) => y > high, high + pad / 2, "up"], [(y) => y < low, low - pad / 2, "down"]].flatMap(([test, edge, way]) => {
      const beyond = outside.filter(([, y]) => test(y));
      const worst = beyond.reduce((a, b) => (Math.abs(b[1] - edge) > Math.abs(a[1] - edge) ? b : a), beyond[0]);
      return !beyond.length ? [] : [{
        type: "scatter", mode: "markers+text", name: "off the scale", cliponaxis: false,
        x: beyond.map(([x]) => x), y: beyond.map(() => edge), customdata: beyond.map(([, y]) => y),
        text: beyond.map((point) => (point === worst ? ` ${brief(point[1])} ` : "")),
        textposition: worst[0] > from + 0.85 * (to - from) ? "middle left" : "middle right", textfont: { size: 11 },
        marker: { symbol: `triangle-${way}`, size: 8, color: cssColour("--ink") }, hovertemplate: "%{customdata:.4~g}",
      }];
    });
    const ticks = log && high - low > 1.2 ? { dtick: Math.ceil((high - low) / 5) } : {};
    const size = log ? 10 ** high : Math.max(Math.abs(low), Math.abs(high));
    const tickformat = (size && size < 1e-3) || size >= 1e7 ? ".3~e" : ",.4~g";
    return { axis: { tickformat, labelalias: { "0e+0  ": "0  " }, type: log ? "log" : "linear", range: [low - pad, high + pad], minorloglabels: "complete", ...ticks }, outliers };
  }

  function brief(value) {
    const size = Math.abs(value);
    return size >= 1e5 || size < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
  }

  function placed(shape, [from, to]) {
    const [x0, x1] = [shape.x0, shape.x1].map((step) => step * scale(runOf(shape)));
    // A band needs its outline only while it is too narrow to see.
    const isWide = shape.type === "rect" && x1 - x0 > 0.01 * (to - from);
    return { ...shape, x0, x1, line: isWide ? { width: 0 } : shape.line };
  }

  function draw(chart) {
    const range = view.zoom ?? wholeAxis(chart);
    const traces = tracesOf(chart);
    const { axis, outliers } = verticalOf(chart, traces, range);
    // Among several runs, only the spotlit one's findings are shaded.
    const shows = (item) => !view.hidden.has(runOf(item)) && (!data.several || !item.name.startsWith("finding") || spotlit() === runOf(item));
    const [ink, quiet, grid, card, rule] = ["--ink", "--quiet", "--grid", "--card", "--rule"].map(cssColour);
    const lines = { gridcolor: grid, zeroline: false, exponentformat: "e", tickfont: { size: 11 } };
    const layout = {
      margin: { l: 60, r: 14, t: chart === charts[0] ? 22 : 10, b: 40 },
      paper_bgcolor: card, plot_bgcolor: card, showlegend: false,
      font: { color: quiet, family: getComputedStyle(document.body).fontFamily },
      hovermode: data.several ? "closest" : "x unified",
      hoverlabel: { bgcolor: card, bordercolor: rule, font: { color: ink }, namelength: -1 },
      // On a touch screen a drag has to scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      xaxis: {
        ...lines, range: [...range], showgrid: false, showline: true, linecolor: rule, ticks: "outside", tickcolor: rule,
        exponentformat: "B", hoverformat: view.epochs ? ".3f" : ",d", spikethickness: 1, spikecolor: quiet,
        title: { text: view.epochs ? "epoch" : data.unit, font: { size: 11 }, standoff: 4 },
      },
      yaxis: { ...lines, ...axis, fixedrange: true, nticks: 6, ticksuffix: "  ", automargin: true },
      shapes: chart.shapes.filter(shows).map((shape) => placed(shape, range)),
      annotations: chart.annotations.filter(shows).map((note) => ({ ...note, x: note.x * scale(runOf(note)) })),
    };
    const isFirst = !chart.element.on;
    Plotly.react(chart.element, [...traces, ...outliers], layout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
    chart.stale = false;
    if (!isFirst) return;
    chart.element.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change && "xaxis.range[1]" in change) update({ zoom: [change["xaxis.range[0]"], change["xaxis.range[1]"]] });
    });
    chart.element.on("plotly_doubleclick", resetZoom);
  }

  // Charts out of sight are drawn when they come into it, which keeps a slider quick on a page of dozens.
  const sight = new IntersectionObserver((changes) => {
    for (const change of changes) {
      const chart = charts.find(({ element }) => element === change.target);
      chart.inSight = change.isIntersecting;
      if (chart.inSight && chart.stale) draw(chart);
    }
  }, { rootMargin: "1500px" });

  function update(changes = {}) {
    Object.assign(view, changes);
    if (one("#reset")) one("#reset").disabled = !view.zoom;
    for (const chart of charts) {
      chart.stale = true;
      if (chart.inSight) draw(chart);
    }
  }

  function resetZoom() {
    update({ zoom: null, picked: null });
  }

  function zoomByKey(element, event) {
    const move = { "+": [0, 0.6], "=": [0, 0.6], "-": [0, 1 / 0.6], ArrowLeft: [-0.25, 1], ArrowRight: [0.25, 1], Escape: [0, Infinity] }[event.key];
    if (!move || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    const [, end] = wholeAxis(charts.find((chart) => chart.element === element));
    const [from, to] = view.zoom ?? [0, end];
    const width = Math.max((to - from) * move[1], end * 1e-7);
    const start = Math.min(Math.max((from + to - width) / 2 + move[0] * width, 0), end - width);
    update({ zoom: width < end * 0.999 ? [start, start + width] : null });
  }

  function showEvidence(button) {
    const [run, place, from, to] = ["run", "chart", "from", "to"].map((name) => Number(button.dataset[name]));
    if (!charts[place]) return;
    const { element } = charts[place];
    element.closest("details")?.setAttribute("open", "");
    update({ zoom: [from * scale(run), to * scale(run)], picked: run });
    element.focus({ preventScroll: true });
    element.parentElement.scrollIntoView({ block: "nearest" });
  }

  async function copy(button) {
    try {
      await navigator.clipboard.writeText(button.dataset.copy);
    } catch {
      // A page that is opened from a mail has no clipboard API.
      const area = Object.assign(document.createElement("textarea"), { value: button.dataset.copy });
      button.after(area);
      area.select();
      if (!document.execCommand("copy")) return;
      area.remove();
    }
    button.parentElement.querySelector("[role=status]").textContent = "Copied.";
  }

  function sortBy(heading) {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = one("#runs tbody");
    body.append(...[...body.rows].sort((...rows) => {
      const cells = rows.map((row) => row.cells[heading.cellIndex]);
      if (!cells.some((cell) => "key" in cell.dataset)) return sign * cells[0].textContent.localeCompare(cells[1].textContent, "en", { numeric: true });
      const [first, second] = cells.map((cell) => parseFloat(cell.dataset.key));
      // What has no value goes last, whichever way the rest run.
      return Number.isNaN(first) - Number.isNaN(second) || sign * (first - second) || 0;
    }));
  }

  function setDark(dark) {
    root.classList.toggle("dark", dark);
    one("#theme").textContent = dark ? "Light" : "Dark";
    update();
  }

  const listen = (selector, event, handle) => all(selector).forEach((element) => element.addEventListener(event, (fired) => handle(element, fired)));
  listen("#theme", "click", () => setDark(!root.classList.contains("dark")));
  listen("#smoothing", "input", (slider) => update({ smoothing: Number(slider.value) }));
  listen("#log", "change", (box) => update({ log: box.checked }));
  listen("#axis", "change", (select) => {
    const before = scale(0);
    view.epochs = select.value === "epoch";
    update({ zoom: view.zoom?.map((x) => (x / before) * scale(0)) ?? null });
  });
  listen("#reset", "click", resetZoom);
  listen(".chart", "keydown", zoomByKey);
  listen("td .zoom", "click", showEvidence);
  listen(".finding", "click", (card, event) => {
    const isReading = event.target.closest(".finding details") || (!event.target.closest(".zoom") && String(getSelection()));
    if (!isReading) showEvidence(card.querySelector(".zoom"));
  });
  listen("[data-copy]", "click", copy);
  listen("#runs thead th", "click", sortBy);
  listen("#runs tbody tr", "change", (row, event) => {
    view.hidden[event.target.checked ? "delete" : "add"](Number(row.dataset.run));
    update();
  });
  for (const event of ["mouseenter", "focusin"]) listen("#runs tbody tr", event, (row) => update({ pointed: Number(row.dataset.run) }));
  for (const event of ["mouseleave", "focusout"]) listen("#runs tbody", event, () => update({ pointed: null }));
  prefersDark.addEventListener("change", () => setDark(prefersDark.matches));
  addEventListener("beforeprint", () => charts.filter((chart) => chart.stale && chart.element.offsetWidth).forEach(draw));

  setDark(prefersDark.matches);
  for (const chart of charts) sight.observe(chart.element);
})();

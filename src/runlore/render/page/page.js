"use strict";
// What the reader can do. All state is in `view`, and the controls and the charts both follow it.
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const runAt = (element) => Number(element.closest("[data-run]").dataset.run);
// The column that the table is sorted by, and the finding whose evidence is shown.
let sorted = null, evidence = null;
// The zoom before the axis was last changed, and what that became.
let converted = null;

function update(changes = {}) {
  Object.assign(view, changes);
  showState();
  for (const chart of charts) chart.stale = true;
  drawStale();
}

function showState() {
  for (const [id, property, value] of [["reset", "disabled", !(view.zoom || evidence)], ["smoothing", "value", view.smoothing], ["log", "checked", view.log], ["axis", "value", view.epochs ? "epoch" : "step"]]) {
    if (one(`#${id}`)) one(`#${id}`)[property] = value;
  }
  for (const { element, title } of charts) {
    const caption = element.parentElement.querySelector(".evidence");
    caption.hidden = evidence?.title !== title;
    caption.textContent = evidence?.text ?? "";
  }
  if (!data.several || !charts.length) return;
  data.runs.forEach(({ key }, run) => {
    const [box, pin, entry] = ["show", "pin", "key"].map((part) => document.getElementById(`${part}-${key}`));
    box.checked = isShown(run);
    box.parentElement.classList.toggle("grey", !hasPen(run));
    // What is only pointed at stays out, or the charts would move under the pointer.
    entry.hidden = !hasPen(run) || (data.runs.length > PENS && key === view.pointed && entry.hidden && !view.pinned.has(key) && key !== view.picked);
    entry.classList.toggle("off", !isShown(run));
    for (const button of [pin, entry]) button.setAttribute("aria-pressed", view.pinned.has(key));
  });
  const rest = all("#legend button[hidden]").length;
  Object.assign(one("#rest"), { hidden: !rest, textContent: `and ${rest} more in grey: pin one to see it` });
}

// Says so where a table goes on out of sight, since a phone shows no scroll bar.
function showOverflow() {
  for (const box of all("#summary .scroll, #details > section > .scroll, details[open] > .scroll")) {
    const ways = [
      box.scrollLeft + box.clientWidth < box.scrollWidth - 1 && "columns →",
      box.scrollTop + box.clientHeight < box.scrollHeight - 1 && "rows ↓",
    ].filter(Boolean);
    if (!box.nextElementSibling?.matches(".more")) box.after(Object.assign(document.createElement("p"), { className: "more" }));
    const overflows = box.scrollWidth > box.clientWidth + 1 || box.scrollHeight > box.clientHeight + 1;
    Object.assign(box.nextElementSibling, { hidden: !overflows, textContent: ways.length ? `Scroll for more ${ways.join(" and ")}` : "End of the table" });
  }
}

function resetZoom() {
  evidence = null;
  update({ zoom: null, picked: null });
}

function zoomByKey(element, event) {
  const move = { "+": [0, 0.6], "=": [0, 0.6], "-": [0, 1 / 0.6], ArrowLeft: [-0.25, 1], ArrowRight: [0.25, 1] }[event.key];
  if (!move || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const [, end] = wholeAxis(charts.find((chart) => chart.element === element));
  const [from, to] = view.zoom ?? [0, end];
  const width = Math.max((to - from) * move[1], end * 1e-7);
  const start = Math.min(Math.max((from + to - width) / 2 + move[0] * width, 0), end - width);
  update({ zoom: width < end * 0.999 ? [start, start + width] : null });
}

// Runs differ in their steps to an epoch, so the new range holds what each had in view; or the lit ones, if any.
function changeAxis(epochs) {
  const before = view.zoom, runs = shownRuns().some(isLit) ? shownRuns().filter(isLit) : shownRuns();
  const spans = before ? runs.map((run) => [run, ...before.map((place) => stepAt(run, place))]) : [];
  view.epochs = epochs;
  const ends = spans.filter(([run, from]) => !data.several || from < data.runs[run].end)
    .flatMap(([run, ...steps]) => steps.map((step) => onAxis(run, data.several ? Math.min(step, data.runs[run].end) : step)));
  const zoom = before && converted?.after === before ? converted.before : ends.length ? [Math.min(...ends), Math.max(...ends)] : null;
  converted = { before, after: zoom };
  update({ zoom });
}

function showEvidence(button) {
  const [run, place, from, to] = ["run", "chart", "from", "to"].map((name) => Number(button.dataset[name]));
  if (!charts[place]) return;
  const { element, title } = charts[place];
  element.closest("details")?.setAttribute("open", "");
  evidence = { title, text: `${button.textContent}: ${button.dataset.message}` };
  view.hidden.delete(keyOf(run));
  Object.assign(view, { zoom: [onAxis(run, from), onAxis(run, to)], picked: keyOf(run) });
  showState();
  element.focus({ preventScroll: true });
  element.parentElement.scrollIntoView({ block: "nearest" });
  update();
}

function togglePin(run) {
  if (!view.pinned.delete(keyOf(run))) view.pinned.add(keyOf(run));
  view.hidden.delete(keyOf(run));
  update({ pointed: null });
}

function explain(run) {
  const details = document.getElementById(`run-${keyOf(run)}`);
  details.open = true;
  details.scrollIntoView();
  details.querySelector("summary").focus({ preventScroll: true });
}

// Only once the pointer rests, so that crossing a table redraws nothing.
let resting;
function point(key) {
  clearTimeout(resting);
  if (key !== view.pointed) resting = setTimeout(() => update({ pointed: key }), 120);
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

function sortTable() {
  const heading = sorted && all("#runs thead th").find(({ textContent }) => textContent === sorted.by);
  if (!heading) return;
  const { sign } = sorted;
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

// Reads the data, at the start and whenever a live page has changed.
function load() {
  data = JSON.parse(one("#data").textContent);
  charts = data.charts.map((chart, place) => ({ ...chart, element: one(`#chart-${place}`), title: one(`#chart-${place}`).getAttribute("aria-label"), stale: true }));
  if (view.epochs && !one("#axis")) Object.assign(view, { epochs: false, zoom: null });
  sortTable();
  showOverflow();
}

const listen = (selector, event, handle) => document.addEventListener(event, (fired) => {
  const element = fired.target.closest?.(selector);
  if (element) handle(element, fired);
}, true);
listen("#theme", "click", () => setDark(!root.classList.contains("dark")));
listen("#smoothing", "input", (slider) => update({ smoothing: Number(slider.value) }));
listen("#log", "change", (box) => update({ log: box.checked }));
listen("#axis", "change", (select) => changeAxis(select.value === "epoch"));
listen("#reset", "click", resetZoom);
listen(".chart", "keydown", zoomByKey);
listen(".chart", "chartzoom", (element, { detail }) => (element.focus({ preventScroll: true }), update({ zoom: detail })));
listen(".chart", "chartreset", resetZoom);
listen(".chart", "chartclick", (_, { detail }) => data.several && Number.isInteger(detail) && togglePin(detail));
listen(".finding", "click", (card, event) => {
  const isReading = event.target.closest(".finding details") || (!event.target.closest(".zoom") && String(getSelection()));
  if (!isReading) showEvidence(card.querySelector(".zoom"));
});
listen("[data-copy]", "click", copy);
listen("#runs thead th", "click", (heading) => {
  sorted = { by: heading.textContent, sign: heading.getAttribute("aria-sort") === "ascending" ? -1 : 1 };
  sortTable();
});
listen("#runs tbody input", "change", (box) => {
  view.hidden[box.checked ? "delete" : "add"](keyOf(runAt(box)));
  update({ pointed: null });
});
listen("#runs tbody tr", "click", (row, { target }) => {
  if (target.closest(".zoom")) showEvidence(target.closest(".zoom"));
  else if (!target.closest("input, .pin") && !String(getSelection())) explain(runAt(row));
});
listen(".pin", "click", (button) => (clearTimeout(resting), togglePin(runAt(button))));
listen(".back", "click", (button) => document.getElementById(`open-${keyOf(runAt(button))}`).focus());
listen("body", "pointermove", (_, { target, pointerType }) => {
  const row = pointerType === "mouse" && target.closest("#runs tbody tr, #legend button");
  point(row ? keyOf(runAt(row)) : null);
});
for (const event of ["scroll", "toggle"]) addEventListener(event, ({ target }) => (target === document || showOverflow(), drawStale()), true);
addEventListener("resize", () => (showOverflow(), drawStale()));
addEventListener("keydown", ({ key }) => key === "Escape" && (view.zoom || evidence) && resetZoom());
// After Back, a browser may have put old values into the controls.
addEventListener("pageshow", () => setTimeout(showState));
addEventListener("beforeprint", () => charts.filter((chart) => chart.stale && chart.element.offsetWidth).forEach(draw));
prefersDark.addEventListener("change", () => setDark(prefersDark.matches));

load();
setDark(prefersDark.matches);

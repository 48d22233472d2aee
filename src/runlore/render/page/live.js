"use strict";
// Asks the server for news, and swaps the parts of the page that changed. The view stays as it is.
const badge = one("#live"), sent = new Map();
let version = badge.dataset.version, isPressed = false;

function swap(html) {
  const news = new DOMParser().parseFromString(html, "text/html");
  const open = all("details[open][id]").map(({ id }) => id), focused = document.activeElement?.id;
  const { scrollTop, scrollLeft } = one("#table") ?? {};
  for (const { id, innerHTML, childNodes } of news.querySelectorAll(".part")) {
    if (sent.get(id) === innerHTML) continue;
    sent.set(id, innerHTML);
    all(`#${id} .js-plotly-plot`).forEach((chart) => Plotly.purge(chart));
    one(`#${id}`).replaceChildren(...childNodes);
  }
  for (const id of open) document.getElementById(id)?.setAttribute("open", "");
  document.title = `${one(".name").textContent} · runlore`;
  load();
  one("#table")?.scrollTo(scrollLeft ?? 0, scrollTop ?? 0);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  update();
}

async function ask() {
  try {
    const reply = await fetch(`news?since=${version}`), html = await reply.text();
    if (!reply.ok) throw new Error(reply.statusText);
    // Not in the middle of a drag or a click, nor while the reader has text selected.
    if (html && !isPressed && !String(getSelection())) {
      swap(html);
      version = reply.headers.get("X-Version");
    }
    Object.assign(badge, { className: "good", textContent: html && String(getSelection()) ? "Paused" : "Live" });
  } catch {
    Object.assign(badge, { className: "error", textContent: "Not updating" });
  }
  setTimeout(ask, 700);
}

for (const event of ["pointerdown", "pointerup", "pointercancel", "blur"]) addEventListener(event, () => (isPressed = event === "pointerdown"), event !== "blur");
ask();

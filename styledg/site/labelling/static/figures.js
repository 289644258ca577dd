// The panel of figures. It is dimmed while it is behind the answers.

import { byId, call, element } from "./common.js";

let running = false;
let wanted = false;

export async function showFigures() {
  wanted = true;
  if (running) return;
  running = true;
  document.body.classList.add("stale");
  let found;
  while (wanted) {
    wanted = false;
    found = await call("figures").catch(() => null); // The next action reports the cause.
  }
  running = false;
  if (!found) return;
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  const heading = found.classes.length ? [row("th", ["Class", "Random", "Found"])] : [];
  byId("figures").replaceChildren(...found.figures.map((cells) => row("td", cells)));
  byId("by-class").replaceChildren(...heading, ...found.classes.map((cells) => row("td", cells)));
  for (const part of ["headline", "advice", "basis"]) byId(part).textContent = found[part] ?? "";
  document.body.classList.remove("stale");
}

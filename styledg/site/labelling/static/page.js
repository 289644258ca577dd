// The labelling page. Names only ever enter it through textContent, so they stay text.

import { zoomable } from "./zoom.js";

const CLASS_KEYS = "1234567890abcdeghijklmnpqrstvwy"; // f, o, u, x and z have other uses
const FIGURES_EVERY = 10; // answers; figures that moved with each one would give the predictions away

const byId = (id) => document.getElementById(id);
const history = JSON.parse(sessionStorage.getItem(location.pathname) ?? "[]"); // this tab's answered units
const loading = new Map(); // by a picture's number
let task;
let shown; // the unit on the screen
let busy = false;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

async function call(address, posted) {
  const options = posted && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(posted) };
  const response = await fetch(address, options).catch(() => null);
  if (!response || response.status === 403) {
    throw new Error("label.py has stopped. Your earlier answers are saved: start it again, and open the address that it prints.");
  }
  const content = await response.json().catch(() => ({}));
  if (!response.ok) {
    throw Object.assign(new Error(content.error ?? `label.py failed (${response.status}).`), { status: response.status });
  }
  return content;
}

function report(error) {
  byId("problem").textContent = error?.message ?? "";
  byId("problem").hidden = !error;
}

// One action at a time, so that a key always answers the picture that is on the screen.
async function alone(action) {
  if (busy) return;
  busy = true;
  document.body.setAttribute("aria-busy", "true");
  try {
    await action();
    report(null);
  } catch (error) {
    report(error);
    if (error.status === 409) await call("state").then(show).catch(report);
  } finally {
    busy = false;
    document.body.setAttribute("aria-busy", "false");
  }
}

function load(number) {
  if (!loading.has(number)) {
    const image = new Image();
    image.alt = "The picture to label";
    image.src = `picture/${number}`;
    image.addEventListener("error", () => { image.alt = "This picture can no longer be read."; });
    loading.set(number, image.decode().catch(() => {}).then(() => image));
  }
  return loading.get(number);
}

async function show(state) {
  const [current, next] = state.upcoming;
  const numbers = current?.pictures ?? [];
  const images = await Promise.all(numbers.map(load));
  numbers.forEach((number) => loading.delete(number));
  const contents = current ? images.map(zoomable) : [element("p", "Every image has its answer. Press f to finish.")];
  byId("pictures").style.setProperty("--columns", Math.min(4, Math.ceil(Math.sqrt(contents.length))));
  byId("pictures").replaceChildren(...contents);
  byId("count").textContent = `${state.answered} of ${task.total} ${task.unit} labelled`;
  byId("undo").disabled = !history.length;
  sessionStorage.setItem(location.pathname, JSON.stringify(history));
  shown = current?.unit;
  next?.pictures.forEach(load);
  if (state.answered % FIGURES_EVERY === 0 || !current) showFigures();
}

async function showFigures() {
  const found = await call("figures").catch(report);
  if (!found) return;
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  const heading = found.classes.length ? [row("th", ["Class", "Random", "Found"])] : [];
  byId("figures").replaceChildren(...found.figures.map((cells) => row("td", cells)));
  byId("by-class").replaceChildren(...heading, ...found.classes.map((cells) => row("td", cells)));
  for (const part of ["headline", "advice", "basis"]) byId(part).textContent = found[part] ?? "";
}

function answer(choice, words) {
  if (shown === undefined) return;
  alone(async () => {
    const state = await call("answer", { unit: shown, ...choice });
    history.push(shown);
    byId("saved").textContent = `Saved: ${words}`;
    await show(state);
  });
}

function undo() {
  if (!history.length) return;
  alone(async () => {
    const state = await call("undo", { unit: history.at(-1) });
    history.pop();
    byId("saved").textContent = "Your last answer is taken back";
    await show(state);
  });
}

function ask(id) {
  if (busy) return;
  byId("other-name").value = "";
  byId(id).showModal();
}

function finish() {
  alone(async () => {
    const { said } = await call("finish", {});
    byId("written").replaceChildren(...said.map((line) => element("p", line)));
    byId("done-dialog").showModal();
  });
}

function classRow({ name, examples }, number) {
  const key = CLASS_KEYS[number];
  const button = element("button", ...(key ? [element("kbd", key), " "] : []), name);
  button.addEventListener("click", () => answer({ class: number }, name));
  const strip = element("div");
  strip.className = "examples";
  for (let index = 0; index < examples; index += 1) {
    const image = new Image();
    image.loading = "lazy";
    image.alt = `A training image of ${name}`;
    image.src = `example/${number}/${index}`;
    image.addEventListener("click", () => {
      byId("example").src = image.src;
      byId("example-dialog").showModal();
    });
    strip.append(image);
  }
  const row = element("div", button, strip);
  row.className = "class";
  return row;
}

const zoom = () => document.querySelectorAll(".frame").forEach((frame) => frame.zoomOneStep());
const cannotTell = () => answer({ cannot_tell: true }, "cannot tell");
const anotherClass = () => ask("other-dialog");
const askToFinish = () => ask("finish-dialog");
const ACTIONS = { x: cannotTell, "?": cannotTell, o: anotherClass, u: undo, backspace: undo, z: zoom, f: askToFinish };

document.addEventListener("keydown", (event) => {
  // A held key would label images that nobody has looked at.
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const key = event.key.toLowerCase();
  const number = key.length === 1 ? CLASS_KEYS.indexOf(key) : -1;
  if (Object.hasOwn(ACTIONS, key)) {
    event.preventDefault();
    ACTIONS[key]();
  } else if (number >= 0 && number < task?.classes.length) {
    answer({ class: number }, task.classes[number].name);
  }
});
byId("cannot-tell").addEventListener("click", cannotTell);
byId("other").addEventListener("click", anotherClass);
byId("undo").addEventListener("click", undo);
byId("zoom").addEventListener("click", zoom);
byId("finish").addEventListener("click", askToFinish);
byId("other-dialog").addEventListener("submit", (event) => {
  const name = byId("other-name").value;
  if (event.submitter.value === "save") answer({ other: name }, name || "another class");
});
byId("finish-dialog").addEventListener("submit", (event) => {
  if (event.submitter.value === "finish") finish();
});

alone(async () => {
  task = await call("task");
  byId("classes").replaceChildren(...task.classes.map(classRow));
  byId("class-names").replaceChildren(...task.classes.map(({ name }) => new Option(name)));
  const state = await call("state");
  await show(state);
  if (state.answered % FIGURES_EVERY) showFigures();
});

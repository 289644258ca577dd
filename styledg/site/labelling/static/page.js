// The labelling page: which pictures are on the screen, and what an answer does to them.

import { showClasses } from "./classes.js";
import { byId, call, element, onClick } from "./common.js";
import { showFigures } from "./figures.js";
import { zoomable } from "./zoom.js";

const RETRY = 1500; // milliseconds, while the file is faulty or held open

const history = JSON.parse(sessionStorage.getItem(location.pathname) ?? "[]"); // this tab's answers, for undo
const loading = new Map(); // by a picture's number
let task;
let classByKey;
let state;
let answers = new Map(); // by a picture's number
let shown = []; // the pictures that an answer is for
let busy = false;
let retry;
let doubted; // the name of another class, which the server has asked about

function report(message) {
  byId("problem").textContent = message ?? "";
  byId("problem").hidden = !message;
}

// One action at a time, so that a key always answers the pictures that are on the screen.
async function alone(action) {
  if (busy) return;
  busy = true;
  clearTimeout(retry);
  document.body.setAttribute("aria-busy", "true");
  let mending;
  try {
    await action();
    report(state.notice);
    mending = state.notice;
  } catch (error) {
    if (error.status === 409) await next().catch(() => {});
    report(error.message);
    mending = error.status === 503;
  }
  if (mending) retry = setTimeout(lookAgain, RETRY);
  busy = false;
  document.body.setAttribute("aria-busy", "false");
}

// Whether the file has been mended. The pictures stay as they are, and no key is missed meanwhile.
async function lookAgain() {
  if (!shown.length) return alone(next);
  const problem = await call("state").then(({ notice }) => notice, (error) => error.message);
  report(problem);
  clearTimeout(retry);
  if (problem) retry = setTimeout(lookAgain, RETRY);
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

function about(numbers, group) {
  const [first] = numbers;
  const parts = [];
  if (numbers.length > 1) parts.push(`Your answer is for all ${numbers.length} images. Open one to answer it alone.`);
  if (numbers.length === 1 && group.length > 1 && group.includes(first)) {
    parts.push(`Image ${group.indexOf(first) + 1} of ${group.length}. Your answer is for this one. The arrow keys go on.`);
  }
  if (task.reasons[first]) parts.push(`Marked: ${task.reasons[first]}.`);
  if (answers.has(first)) parts.push(`Your answer was ${answers.get(first)}. Another one replaces it.`);
  return parts.join(" ");
}

async function show(numbers) {
  const frames = (await Promise.all(numbers.map(load))).map((image) => zoomable(image, numbers.length === 1));
  numbers.forEach((number) => loading.delete(number));
  if (numbers.length > 1) {
    frames.forEach((frame, index) => frame.append(onClick(element("button", "Open"), () => open(numbers[index]))));
  }
  const [group = []] = state.upcoming;
  const contents = frames.length ? frames : [element("p", "Every image has its answer. Now finish.")];
  byId("pictures").style.setProperty("--columns", Math.min(4, Math.ceil(Math.sqrt(contents.length))));
  byId("pictures").replaceChildren(...contents);
  byId("about").textContent = about(numbers, group);
  byId("back").hidden = String(numbers) === String(group);
  shown = numbers;
}

// With what the file holds now. Without `numbers`, it shows the pictures whose turn it is.
async function next(numbers) {
  state = await call("state");
  answers = new Map(state.answers);
  byId("count").textContent = `${state.done} of ${state.total} ${task.counted}`;
  byId("undo").disabled = !history.length;
  await show(numbers ?? state.upcoming[0] ?? []);
  state.upcoming[1]?.forEach(load);
  showFigures();
}

async function post(pictures, given, sure) {
  const saved = await call("answer", { pictures, answer: given, sure });
  byId("search").clear?.();
  return saved.answer;
}

async function give(given, sure = false) {
  const pictures = shown.map((number) => [number, answers.get(number) ?? null]);
  const saved = await post(pictures, given, sure);
  shown = [];
  byId("other-dialog").close();
  history.push({ pictures, saved });
  sessionStorage.setItem(location.pathname, JSON.stringify(history));
  byId("saved").textContent = `Saved: ${saved}`;
  await next();
}

function answer(given) {
  if (shown.length) alone(() => give(given));
}

function undo() {
  if (!history.length) return;
  alone(async () => {
    const { pictures, saved } = history.at(-1);
    try {
      for (const was of new Set(pictures.map(([, earlier]) => earlier))) {
        await post(pictures.filter(([, earlier]) => earlier === was).map(([number]) => [number, saved]), was, true);
      }
    } catch (error) {
      if (error.status === 409) history.pop(); // That answer is no longer this tab's to take back.
      throw error;
    }
    history.pop();
    sessionStorage.setItem(location.pathname, JSON.stringify(history));
    byId("saved").textContent = "Your last answer is taken back";
    await next(pictures.map(([number]) => number));
  });
}

const open = (number) => alone(() => show([number]));
const back = () => alone(next);

function step(by) {
  const [group = []] = state.upcoming;
  if (group.length > 1) open(group.at((shown.length > 1 ? 0 : group.indexOf(shown[0]) + by) % group.length));
}

function listAnswers() {
  alone(async () => {
    await next();
    const buttons = [...answers].reverse().map(([number, given]) => {
      const image = Object.assign(new Image(), { loading: "lazy", alt: "", src: `picture/${number}` });
      return onClick(element("button", image, given), () => {
        byId("answers-dialog").close();
        open(number);
      });
    });
    byId("answer-list").replaceChildren(...buttons);
    byId("answers-dialog").showModal();
  });
}

function anotherClass() {
  if (busy || !shown.length) return;
  doubted = undefined;
  byId("other-name").value = "";
  byId("near-miss").textContent = "";
  byId("other-dialog").showModal();
}

function saveAnotherClass() {
  const name = byId("other-name").value;
  alone(() => give(`other: ${name}`, name === doubted).catch((error) => {
    if (error.status !== 422) {
      byId("other-dialog").close();
      throw error;
    }
    doubted = name;
    byId("near-miss").textContent = error.message;
  }));
}

function finish() {
  alone(async () => {
    const { said } = await call("finish", {});
    showFigures();
    byId("written").replaceChildren(...said.map((line) => element("p", line)));
    byId("done-dialog").showModal();
  });
}

const zoom = () => document.querySelectorAll(".frame").forEach((frame) => frame.zoomOneStep());
const cannotTell = () => answer("cannot tell");
const askToFinish = () => byId("finish-dialog").showModal();
const LETTERS = { x: cannotTell, o: anotherClass, u: undo, backspace: undo, a: listAnswers, z: zoom, f: askToFinish };
const ALWAYS = { "?": cannotTell, escape: back, arrowleft: () => step(-1), arrowright: () => step(1) };

document.addEventListener("keydown", (event) => {
  if (event.repeat && [" ", "Enter"].includes(event.key)) event.preventDefault(); // They press the button in focus.
  // A held key would label images that nobody has looked at.
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const key = event.key.toLowerCase();
  const actions = classByKey ? { ...LETTERS, ...ALWAYS } : ALWAYS;
  if (Object.hasOwn(actions, key) && !byId("search").value) {
    event.preventDefault();
    actions[key]();
  } else if (classByKey?.has(key)) {
    answer(classByKey.get(key));
  } else if (!classByKey && key.length === 1) {
    byId("search").focus();
  }
});
const BUTTONS = { "cannot-tell": cannotTell, other: anotherClass, undo, answers: listAnswers, zoom, finish: askToFinish, back };
for (const [id, action] of Object.entries(BUTTONS)) onClick(byId(id), action);
byId("other-dialog").addEventListener("submit", (event) => {
  if (event.submitter.value !== "save") return;
  event.preventDefault();
  saveAnotherClass();
});
byId("finish-dialog").addEventListener("submit", (event) => {
  if (event.submitter.value === "finish") finish();
});
window.addEventListener("focus", showFigures); // The file may have been edited meanwhile.

alone(async () => {
  task = await call("task");
  classByKey = showClasses(task.classes, answer);
  await next();
});

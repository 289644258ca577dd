// The list of classes. Each has a digit as its key, or else all of them are found by a search.

import { byId, element, onClick } from "./common.js";

const DIGITS = [..."1234567890"];

// Where names hold digits, a key must be its class's own. Returns null if keys cannot serve.
function keysFor(names) {
  const own = names.map((name) => name.replace(/\D/g, ""));
  if (names.length > DIGITS.length) return null;
  if (own.every((digits) => !digits)) return DIGITS.slice(0, names.length);
  return own.every((digits) => digits.length === 1) && new Set(own).size === names.length ? own : null;
}

function exampleStrip({ name, examples }, number) {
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
  return strip;
}

function startSearch(names, rows, answer) {
  const box = byId("search");
  const plain = (text) => text.toLowerCase().replace(/[_\s]+/g, " ").trim();
  const fits = (name) => plain(name).includes(plain(box.value));
  const filter = () => rows.forEach((row, number) => { row.hidden = !fits(names[number]); });
  box.hidden = false;
  document.body.classList.add("searching");
  box.addEventListener("input", filter);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !plain(box.value)) return;
    const exact = names.filter((name) => plain(name) === plain(box.value));
    const found = exact.length ? exact : names.filter(fits);
    if (found.length === 1) answer(found[0]);
  });
  box.clear = () => {
    box.value = "";
    filter();
  };
}

// Returns each key's class, or null if there is a search.
export function showClasses(classes, answer) {
  const names = classes.map(({ name }) => name);
  const keys = keysFor(names);
  const rows = classes.map((one, number) => {
    const button = element("button", ...(keys ? [element("kbd", keys[number]), " "] : []), one.name);
    const row = element("div", onClick(button, () => answer(one.name)), exampleStrip(one, number));
    row.className = "class";
    return row;
  });
  byId("classes").replaceChildren(...rows);
  byId("class-names").replaceChildren(...names.map((name) => new Option(name)));
  if (!keys) startSearch(names, rows, answer);
  return keys && new Map(keys.map((key, number) => [key, names[number]]));
}

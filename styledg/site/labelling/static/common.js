// What the page's parts share. Names only ever enter the page through textContent, so they stay text.

export const byId = (id) => document.getElementById(id);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// The second click of a double click, or Enter after a click, would answer an image that nobody has looked at.
export function onClick(button, action) {
  button.addEventListener("click", (event) => {
    button.blur();
    if (event.detail < 2) action();
  });
  return button;
}

export async function call(address, posted) {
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

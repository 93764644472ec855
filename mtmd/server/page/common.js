// What both views need: elements, and requests with the key.

export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing from a file or a model is ever markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function tell(place, text) {
  place.textContent = text;
  place.hidden = !text;
}

export const hasKey = () => sessionStorage.getItem("key") !== null;

let asking = null;

function askForKey() {
  const dialog = byId("key-dialog");
  asking ??= new Promise((resolve, reject) => {
    tell(byId("key-error"), hasKey() ? "That key was refused. Check it, and try again." : "");
    dialog.returnValue = "closed";
    dialog.querySelector("form").onsubmit = () => {
      // A header holds bytes, and the server compares UTF-8.
      sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())));
      resolve();
    };
    dialog.oncancel = () => reject(new Error("This server needs its API key. Reload the page to enter it."));
    dialog.showModal();
    byId("key").select();
  }).finally(() => (asking = null));
  return asking;
}

export function refusal({ message, code }) {
  const advice = {
    body_too_large: "Remove a file, or start a new chat.",
    context_length_exceeded: "Remove a file, choose fewer pages, or start a new chat.",
    too_many_media: "Remove a file, choose fewer pages, or start a new chat.",
    invalid_media: "Correct that, or choose another file.",
  };
  const sentence = message.replace(/^[a-z](?=[a-z]* )(?![^:]*\.\w+:)/, (letter) => letter.toUpperCase()); // but no file's name
  return new Error(`${sentence}. ${advice[code] ?? ""}`);
}

export const unreachable = () => new Error("The server cannot be reached. Check that mtmd serve is running, and try again.");

export async function request(path, { body, signal } = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : unreachable();
  });
  if (response.status === 401) {
    if (key === sessionStorage.getItem("key")) await askForKey();
    return request(path, { body, signal });
  }
  if (response.ok) return response;
  const fallback = { error: { message: `the server answered ${response.status}; try again` } };
  throw refusal((await response.json().catch(() => fallback)).error);
}

export function jsonWithin(limit, content) {
  const body = JSON.stringify(content);
  if (body.length > limit) throw tooLarge(limit);
  return body;
}

export const tooLarge = (limit) =>
  refusal({ message: `that is more than the ${Math.floor(limit * 0.75e-6)} MB of files that this server takes`, code: "body_too_large" });

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("That file cannot be read. Choose it again."));
    reader.readAsDataURL(blob);
  });
}

export function onPicked(button, input, take) {
  button.onclick = () => input.click();
  input.onchange = () => {
    take([...input.files]);
    input.value = "";
  };
}

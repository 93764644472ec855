// Shows the views that the server's models allow, and gives dropped files to the one in front.

import { setUpAsk } from "./ask.js";
import { byId, request, tell } from "./common.js";
import { setUpSearch } from "./search.js";

const views = {};
let front = null;

function show(name) {
  front = views[name];
  for (const other of Object.keys(views)) {
    byId(other).hidden = other !== name;
    byId(`${other}-tab`).setAttribute("aria-pressed", other === name);
  }
  byId("about").textContent = front.about;
  front.focus();
}

function askAbout(file) {
  show("ask");
  views.ask.take([file]);
}

function takeFiles(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  front?.take([...transfer.files]);
}

addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
addEventListener("paste", (event) => takeFiles(event, event.clipboardData));

try {
  const { chat, search, max_body_bytes: limit } = await (await request("/v1/abilities")).json();
  if (chat) views.ask = setUpAsk(chat, limit);
  if (search) views.search = setUpSearch(search, limit, chat?.takes.length ? askAbout : null);
  for (const name of Object.keys(views)) byId(`${name}-tab`).onclick = () => show(name);
  document.querySelector("nav").hidden = !(chat && search);
  if (chat || search) show(search ? "search" : "ask");
  else tell(byId("notice"), "This server only gives embeddings to programs. Start it with -m to chat, or with --index to search.");
} catch (error) {
  tell(byId("notice"), error.message);
}

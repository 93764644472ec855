// The chat. The server keeps no state, so every turn sends the whole conversation.

import { byId, dataUrl, element, jsonWithin, onPicked, refusal, request, tell, tooLarge, unreachable } from "./common.js";

const KINDS = {
  picture: ["a picture", "image/*,.heic,.heif"],
  pdf: ["a PDF", ".pdf"],
  video: ["a clip", "video/*,.mkv,.ts,.mts"],
  sound: ["a recording", "audio/*"],
};
const [log, prompt, hint, problem] = ["messages", "prompt", "ask-hint", "ask-error"].map(byId);

let history = [];
let attachments = [];
let running = null;
const warned = new Set();

export function setUpAsk({ model, takes }, limit) {
  const kinds = new Intl.ListFormat("en", { type: "disjunction" }).format(takes.map((kind) => KINDS[kind][0]));
  hint.textContent = kinds ? `Drop, paste or add ${kinds}, and ask about it.` : "Ask a question.";
  byId("attach").hidden = !kinds;
  byId("files").accept = takes.map((kind) => KINDS[kind][1]).join();

  function take(files) {
    tell(problem, "");
    for (const file of files) {
      if (!kinds) tell(problem, "This model reads text only. Start the server with one that sees.");
      else if (file.size * 4 / 3 > limit) tell(problem, `${file.name}: ${tooLarge(limit).message}`);
      else attachments.push(attachment(file));
    }
    showAttachments();
    prompt.focus();
  }

  onPicked(byId("attach"), byId("files"), take);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (!running && (prompt.value.trim() || attachments.length)) send(limit);
  };
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  byId("stop").onclick = () => running?.abort();
  byId("ask").addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
  byId("new-chat").onclick = () => {
    running?.abort();
    history = [];
    warned.clear();
    log.replaceChildren(hint);
    take([]);
  };
  return { about: model, take, focus: () => prompt.focus() };
}

function attachment(file) {
  const hasPages = /\.(pdf|tiff?)$/i.test(file.name);
  const pages = element("input", { placeholder: "All pages", ariaLabel: `Pages of ${file.name}, such as 1-3`, hidden: !hasPages });
  return { file, pages, url: file.type.startsWith("image/") ? URL.createObjectURL(file) : null };
}

const pictureOf = ({ url }) => (url ? [element("img", { src: url, alt: "", onerror: (event) => event.target.remove() })] : []);

function showAttachments() {
  const chip = (item) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${item.file.name}` }, "×");
    remove.onclick = () => {
      attachments = attachments.filter((other) => other !== item);
      showAttachments();
      prompt.focus();
    };
    return element("li", {}, ...pictureOf(item), item.file.name, item.pages, remove);
  };
  byId("attachments").replaceChildren(...attachments.map(chip));
}

async function partOf({ file, pages }) {
  return { type: "file", file: { filename: file.name, file_data: await dataUrl(file), pages: pages.value.trim() || null } };
}

async function send(limit) {
  const [text, sent, earlier] = [prompt.value, attachments, history];
  const names = sent.flatMap((item) => [...pictureOf(item), element("span", { className: "quiet" }, item.file.name)]);
  const question = element("div", { className: "message user" }, ...names, element("p", {}, text));
  const reply = new Reply();
  hint.remove();
  log.append(question, reply.view);
  log.scrollTop = log.scrollHeight;
  setComposer("", [], new AbortController());
  const { signal } = running;
  let asked, failure;
  try {
    asked = { role: "user", content: [...(await Promise.all(sent.map(partOf))), { type: "text", text }] };
    const options = { stream: true, stream_options: { include_usage: true }, return_progress: true };
    const body = jsonWithin(limit, { messages: [...earlier, asked], ...options });
    for await (const chunk of chunks(await request("/v1/chat/completions", { body, signal }))) reply.add(chunk);
  } catch (error) {
    if (!signal.aborted) failure = error instanceof TypeError ? unreachable() : error;
  }
  reply.end();
  if (!failure && (reply.text || !signal.aborted)) {
    earlier.push(asked, { role: "assistant", content: reply.text });
    return setComposer(prompt.value, attachments, null);
  }
  question.remove();
  reply.view.remove();
  setComposer([text, prompt.value].filter(Boolean).join("\n"), [...sent, ...attachments], null);
  tell(problem, failure?.message ?? "");
}

function setComposer(text, files, controller) {
  [attachments, running] = [files, controller];
  if (prompt.value !== text) prompt.value = text;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) prompt.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  tell(problem, "");
  showAttachments();
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw unreachable();
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
}

class Reply {
  text = "";
  #started = performance.now();
  #bar = element("progress", { ariaLabel: "Progress" });
  #thoughts = element("p", { className: "quiet" });
  #words = element("p");
  #warnings = element("ul", { className: "quiet" });
  #status = element("p", { className: "quiet status" }, "Sending…");
  #counts = "Stopped";
  #isCutShort = false;
  view = element("div", { className: "message assistant", ariaBusy: "true" }, this.#thoughts, this.#words, this.#bar, this.#warnings, this.#status);

  add({ choices: [choice], tower_progress: share, warnings = [], usage }) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
    if (share < 1) {
      this.#bar.value = share;
      this.#status.textContent = `Looking… ${Math.round(share * 100)}%`;
    } else if (share === 1) {
      this.#bar.removeAttribute("value");
      this.#status.textContent = "Reading…";
    }
    for (const warning of warnings.filter((each) => !warned.has(each))) {
      warned.add(warning);
      this.#warnings.append(element("li", {}, warning));
    }
    const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
    if (content || reasoning) {
      this.#bar.remove();
      this.#status.textContent = "";
      this.#thoughts.textContent += reasoning;
      this.#words.textContent = this.text += content;
    }
    this.#isCutShort ||= choice?.finish_reason === "length";
    if (usage) this.#counts = `${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out`;
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }

  end() {
    const seconds = ((performance.now() - this.#started) / 1000).toFixed(1);
    this.#bar.remove();
    this.#status.textContent = `${this.#counts} · ${seconds} s${this.#isCutShort ? " · cut short by the token limit" : ""}`;
    this.view.ariaBusy = "false";
    this.#status.scrollIntoView({ block: "nearest" });
  }
}

// The grid of hits, and the viewer that one opens in.

import { byId, dataUrl, element, hasKey, jsonWithin, onPicked, request, tell, tooLarge } from "./common.js";

const SCREEN = 24;
const MOST_HITS = 960;
const LARGEST_DOWNLOAD = 256e6;
const [grid, viewer, problem, status, note] = ["hits", "viewer", "search-error", "search-status", "viewer-note"].map(byId);

let searching = new AbortController();
let bodyLimit, askAbout;

export function setUpSearch({ items, text }, limit, onAsk) {
  [bodyLimit, askAbout] = [limit, onAsk];
  byId("query").hidden = byId("find").hidden = !text;
  byId("ask-about").hidden = !askAbout;
  status.textContent = `${text ? "Type a sentence, or drop" : "Drop"} or paste a picture.`;

  async function take([file]) {
    try {
      if (file.size * 4 / 3 > limit) throw tooLarge(limit);
      search({ image: await dataUrl(file) }, `like ${file.name}`);
    } catch (error) {
      tell(problem, error.message);
    }
  }

  onPicked(byId("by-picture"), byId("query-file"), take);
  byId("finder").onsubmit = (event) => {
    event.preventDefault();
    const sentence = byId("query").value.trim();
    if (sentence) search({ text: sentence }, `for “${sentence}”`);
  };
  return { about: `${items.toLocaleString("en")} items`, take, focus: () => byId(text ? "query" : "by-picture").focus() };
}

async function search(query, title, shown = 0) {
  const { signal } = shown ? searching : renewed();
  const [k, started] = [shown + SCREEN, performance.now()];
  tell(problem, "");
  status.textContent = "Searching…";
  byId("more").hidden = true;
  try {
    const { hits } = await (await request("/v1/search", { body: jsonWithin(bodyLimit, { ...query, k }), signal })).json();
    if (!shown) grid.replaceChildren();
    grid.append(...hits.slice(shown).map((hit) => tile(hit, signal)));
    if (shown) grid.children[shown]?.firstChild.focus();
    status.textContent = `The best ${hits.length} ${title} · ${((performance.now() - started) / 1000).toFixed(2)} s`;
    byId("more").hidden = hits.length < k || k >= MOST_HITS;
    byId("more").onclick = () => search(query, title, k);
  } catch (error) {
    if (signal.aborted) return;
    status.textContent = "";
    tell(problem, error.message);
  }
}

function renewed() {
  searching.abort();
  return (searching = new AbortController());
}

const clock = (seconds) => new Date(seconds * 1000).toISOString().slice(11, 19).replace(/^00:0?/, "");
const shortName = ({ name }) => name.split(/[\\/]/).pop();
const moment = ({ seconds }) => (seconds === undefined ? "" : ` at ${clock(seconds)}`);

// An <img> cannot send the key, so pictures are fetched.
async function pictureOf({ id, seconds }, side, signal) {
  const query = new URLSearchParams({ side, ...(seconds !== undefined && { seconds }) });
  return (await request(`/v1/items/${id}/picture?${query}`, { signal })).blob();
}

function urlOf(blob, signal) {
  const url = URL.createObjectURL(blob);
  signal.addEventListener("abort", () => URL.revokeObjectURL(url));
  return url;
}

function tile(hit, signal) {
  const frame = element("span", { className: "frame quiet" });
  pictureOf(hit, 400, signal).then(
    (blob) => frame.append(element("img", { src: urlOf(blob, signal), alt: "" })),
    () => frame.append("Cannot be shown"),
  );
  const details = [`${hit.score.toFixed(3)}${moment(hit)}`, hit.snippet].filter(Boolean).join(" · ");
  const parts = [frame, element("span", {}, shortName(hit)), element("span", { className: "quiet" }, details)];
  return element("li", {}, element("button", { type: "button", title: hit.name, onclick: () => open(hit) }, ...parts));
}

async function open(hit) {
  const viewing = new AbortController();
  const { signal } = viewing;
  const picture = pictureOf(hit, 2048, signal);
  const fail = (error) => signal.aborted || tell(note, error.message);
  byId("viewer-media").replaceChildren();
  byId("viewer-name").textContent = hit.name + moment(hit);
  tell(note, hit.snippet ?? "");
  viewer.onclose = () => {
    if (viewer.open) return; // the event may come after the next hit has opened
    viewing.abort();
    byId("viewer-media").replaceChildren();
  };
  byId("find-similar").onclick = () => {
    viewer.close();
    search({ like: hit.id, seconds: hit.seconds }, `like ${shortName(hit)}${moment(hit)}`);
    byId("by-picture").focus();
  };
  byId("ask-about").onclick = () =>
    picture.then((blob) => {
      viewer.close();
      askAbout(new File([blob], shortName(hit) + moment(hit), { type: blob.type }));
    }, fail);
  viewer.showModal();
  try {
    const still = element("img", { src: urlOf(await picture, signal), alt: hit.name });
    byId("viewer-media").replaceChildren(still);
    if (hit.kind === "video") await play(hit, still, signal);
  } catch (error) {
    fail(error);
  }
}

// The still stays until the browser proves that it can play the file.
async function play({ id, seconds = 0 }, still, signal) {
  let source = `/v1/items/${id}/video`;
  if (hasKey()) {
    const response = await request(source, { signal });
    if (response.headers.get("Content-Length") > LARGEST_DOWNLOAD) {
      await response.body.cancel();
      throw new Error("This video is too large to play here. Open its file at this time.");
    }
    source = urlOf(await response.blob(), signal);
  }
  const video = element("video", { controls: true, playsInline: true, src: `${source}#t=${seconds}` });
  const cannotPlay = () => signal.aborted || tell(note, "This browser cannot play the video. Open its file at this time.");
  video.onloadedmetadata = () => (video.videoWidth ? still.replaceWith(video) : cannotPlay());
  video.onerror = cannotPlay;
}

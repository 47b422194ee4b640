// Keeps the page up to date. The key lives in its field alone, and paths are relative so that a proxy may add a prefix.

import { offerImages, startChat } from "./chat.js";
import { byId, element, reconcile } from "./dom.js";
import { modelCard } from "./models.js";
import { addScrape } from "./rates.js";

const REFRESH_MS = 1000;
const PATIENCE_MS = 10_000;

async function ask(path, options) {
  // A header is a string of bytes, and the server expects them to be UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(byId("key").value));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

function showConnection(word, tone, notice) {
  Object.assign(byId("connection"), { textContent: word, className: `badge ${tone}` });
  Object.assign(byId("notice"), { textContent: notice, hidden: !notice });
  byId("models").classList.toggle("stale", Boolean(notice));
}

async function refresh() {
  try {
    const options = { signal: AbortSignal.timeout(PATIENCE_MS) };
    const { models } = await (await ask("cluster", options)).json();
    addScrape(await (await ask("metrics", options)).text());
    reconcile(byId("models"), models.map(modelCard));
    const talkers = models.filter(({ task }) => (task ?? "generate") === "generate");
    reconcile(byId("model"), talkers.map(({ name }) => Object.assign(element("option", "", name), { value: name })));
    offerImages(talkers.filter((model) => model.takes_images).map(({ name }) => name));
    showConnection("live", "good", "");
  } catch (error) {
    if (error.status !== 401) showConnection("offline", "bad", `No news from the server: ${error.message}`);
    else if (byId("key").value) showConnection("locked", "wary", "That is not this server's API key.");
    else showConnection("locked", "wary", "This server has an API key. Enter it above.");
  }
  setTimeout(refresh, REFRESH_MS);
}

startChat(ask);
refresh();

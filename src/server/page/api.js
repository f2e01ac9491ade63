// The server's routes. Addresses are relative, so the page also works below a proxy's path.
import { byId } from "./dom.js";
import { loadKey, saveKey } from "./store.js";

let key = loadKey();
let asking; // the open dialog's promise, which all refused requests share

// False if the dialog is dismissed.
function askForKey() {
  const dialog = byId("key");
  const form = dialog.querySelector("form");
  return (asking ??= new Promise((resolve) => {
    byId("key-refused").hidden = !key;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const isGiven = dialog.returnValue === "given";
      if (isGiven) saveKey((key = form.elements.key.value.trim()), form.elements.remember.checked);
      form.elements.key.value = "";
      asking = undefined;
      resolve(isGiven);
    };
    dialog.showModal();
  }));
}

// A header is made of bytes, and the server compares them with the key's UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function send(path, options = {}) {
  const headers = key ? { Authorization: `Bearer ${asBytes(key)}` } : {};
  try {
    return await fetch(path, { ...options, headers });
  } catch {
    throw new Error("The server cannot be reached.");
  }
}

async function request(path, options) {
  let response = await send(path, options);
  while (response.status === 401 && (await askForKey())) response = await send(path, options);
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs an API key.");
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error?.message ?? error ?? `The server answered with status ${response.status}.`);
}

const purposes = new Map(); // by a model's name and date: whether it chats

// One that cannot be described is offered, so that choosing it tells why.
async function canChat({ id, created }) {
  const key = `${id} ${created}`;
  if (!purposes.has(key)) {
    const shown = await request("api/show", { method: "POST", body: JSON.stringify({ model: id }) })
      .then((response) => response.json())
      .catch(() => ({}));
    purposes.set(key, shown.capabilities?.includes("completion") ?? true);
  }
  return purposes.get(key);
}

export async function listModels() {
  const { data } = await (await request("v1/models")).json();
  const chats = await Promise.all(data.map(canChat));
  return data.filter((_, index) => chats[index]).map((model) => model.id);
}

// Yields a reply's events. Ollama's dialect is the one whose last event has the server's timings.
export async function* chat(body, signal) {
  const response = await request("api/chat", {
    method: "POST",
    body: JSON.stringify(body),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const event of lines.filter(Boolean).map((line) => JSON.parse(line))) {
      if (event.error) throw new Error(event.error);
      yield event;
      if (event.done) return;
    }
  }
}

// Requests over all models, and the share in use of the fullest cache. Never asks for the key.
export async function readLoad() {
  const response = await send("metrics");
  if (!response.ok) throw new Error(response.status === 401 ? "Needs the API key" : "Unavailable");
  const lines = (await response.text()).split("\n");
  const values = (name) =>
    lines
      .filter((line) => line.startsWith(`vllm:${name}{`))
      .map((line) => Number(line.split(" ").at(-1)));
  const total = (name) => values(name).reduce((sum, value) => sum + value, 0);
  return {
    running: total("num_requests_running"),
    waiting: total("num_requests_waiting"),
    cache: Math.max(0, ...values("kv_cache_usage_perc")),
  };
}

// The page's state, and what each control does to it.
import { chat, listModels, readLoad } from "./api.js";
import { byId, element, quietButton } from "./dom.js";
import { preferModel, preferredModel, requestFor, setUpSettings } from "./settings.js";
import * as store from "./store.js";
import { scrollToEnd, showMessages } from "./transcript.js";

const LOAD_INTERVAL_MS = 2000;
const NO_MODELS =
  "The server has no models to chat with. Get one with “lathe pull NAME”, or name one after “lathe serve”.";
const prompt = byId("prompt");
const picker = byId("model");

let conversations = new Map(); // by id: all that have a message
let current = store.newConversation();
const streams = new Map(); // by a conversation's id: the AbortController of its unfinished reply

/* ---- Showing the state ---- */

function notify(text, { isError = true, action } = {}) {
  const notice = byId("notice");
  notice.hidden = !text;
  notice.classList.toggle("error", isError);
  notice.replaceChildren(element("span", {}, [text]), action ?? "");
}

const titleOf = ({ messages }) =>
  Array.from(messages[0].content.trim().slice(0, 200)).slice(0, 80).join("");

function showList() {
  const newestFirst = [...conversations.values()].sort((a, b) => b.changed - a.changed);
  const items = newestFirst.map((conversation) => {
    const title = titleOf(conversation);
    const ariaCurrent = conversation === current ? "true" : null;
    return element("li", {}, [
      element(
        "button",
        { className: "title", dir: "auto", ariaCurrent, onclick: () => open(conversation) },
        [title],
      ),
      quietButton("×", () => remove(conversation), {
        ariaLabel: `Delete ${title}`,
        title: "Delete",
      }),
    ]);
  });
  byId("conversations").replaceChildren(...items);
}

function showCurrent() {
  const isStreaming = streams.has(current.id);
  showMessages(current.messages, isStreaming, regenerate);
  if (document.activeElement === byId(isStreaming ? "send" : "stop")) prompt.focus();
  byId("send").hidden = isStreaming;
  byId("stop").hidden = !isStreaming;
}

let frame;
function showCurrentSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(showCurrent);
}

function showDrawer(isOpen) {
  byId("menu").ariaExpanded = String(isOpen);
  (isOpen ? byId("new") : prompt).focus();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

/* ---- Conversations ---- */

function keep(conversation) {
  conversations.set(conversation.id, conversation);
  if (!store.saveConversation(conversation))
    notify("This conversation is not saved: the browser’s storage is full or turned off.");
  if (conversation === current) history.replaceState(null, "", `#${current.id}`);
  showList();
}

function forget(conversation) {
  conversations.delete(conversation.id);
  store.deleteConversation(conversation);
  showList();
}

function open(conversation) {
  current = conversation;
  history.replaceState(null, "", current.messages.length ? `#${current.id}` : location.pathname);
  pickModel(current.model);
  notify("");
  showList();
  showCurrent();
  scrollToEnd();
  showDrawer(false);
}

function remove(conversation) {
  streams.get(conversation.id)?.abort();
  forget(conversation);
  open(conversation === current ? store.newConversation() : current);
  const undo = quietButton("Undo", () => (open(conversation), keep(conversation)));
  notify("The conversation was deleted.", { isError: false, action: undo });
}

// Another tab has changed what is stored. A reply that is streaming here wins.
function followStorage() {
  const streaming = [...conversations.values()].filter(({ id }) => streams.has(id));
  const stored = store.loadConversations().conversations;
  const isSame = (saved) => saved.changed === conversations.get(saved.id)?.changed;
  const merged = [
    ...stored.map((saved) => (isSame(saved) ? conversations.get(saved.id) : saved)),
    ...streaming,
  ];
  conversations = new Map(merged.map((conversation) => [conversation.id, conversation]));
  current = conversations.get(current.id) ?? current;
  showList();
  showCurrent();
}

/* ---- Replies ---- */

async function receive(reply, request, signal) {
  for await (const event of chat(request, signal)) {
    reply.content += event.message.content;
    reply.reasoning += event.message.thinking ?? "";
    showCurrentSoon();
    if (!event.done) continue;
    reply.ending = event.done_reason;
    reply.usage = {
      tokens: event.eval_count,
      seconds: event.eval_duration / 1e9,
      promptTokens: event.prompt_eval_count,
      cachedTokens: event.prompt_eval_cached_count,
    };
  }
}

// Makes `turns` and a reply to them the current conversation. If the request fails before any
// text, the conversation goes back to what it was, and the result is false.
async function answer(turns) {
  const conversation = current;
  const before = conversation.messages;
  const model = picker.value;
  const reply = { role: "assistant", content: "", reasoning: "", model, ending: "stopped" };
  const stream = new AbortController();
  streams.set(conversation.id, stream);
  Object.assign(conversation, { model, changed: Date.now(), messages: [...turns, reply] });
  notify("");
  keep(conversation);
  showCurrent();
  scrollToEnd();
  try {
    await receive(reply, requestFor(model, turns), stream.signal);
  } catch (problem) {
    if (!stream.signal.aborted) Object.assign(reply, { ending: "failed", error: problem.message });
  }
  streams.delete(conversation.id);
  const isRefused = reply.error && !reply.content && !reply.reasoning;
  if (isRefused) {
    conversation.messages = before;
    notify(reply.error);
  }
  conversation.changed = Date.now();
  if (conversations.has(conversation.id))
    (conversation.messages.length ? keep : forget)(conversation);
  showCurrent();
  showLoad();
  byId("spoken").textContent = reply.content;
  return !isRefused;
}

async function send() {
  if (!picker.value) await refreshModels();
  const content = prompt.value;
  if (!picker.value || !content.trim() || streams.has(current.id)) return;
  prompt.value = "";
  fitPrompt();
  if (await answer([...current.messages, { role: "user", content }])) return;
  prompt.value = [content, prompt.value].filter(Boolean).join("\n");
  fitPrompt();
}

function regenerate() {
  prompt.focus();
  if (!streams.has(current.id)) answer(current.messages.slice(0, -1));
}

const stop = () => streams.get(current.id)?.abort();

/* ---- The server ---- */

const modelNames = () => Array.from(picker.options, (option) => option.value);

function pickModel(wanted) {
  const names = modelNames();
  picker.value = [wanted, preferredModel()].find((name) => names.includes(name)) ?? names[0];
}

async function refreshModels() {
  try {
    const names = await listModels();
    if (!names.length) notify(NO_MODELS);
    if (String(names) === String(modelNames())) return;
    const wanted = picker.value || current.model;
    picker.replaceChildren(...names.map((name) => new Option(name, name)));
    pickModel(wanted);
    showLoad();
  } catch (problem) {
    notify(problem.message, {
      action: quietButton("Try again", () => (notify(""), refreshModels())),
    });
  }
}

async function showLoad() {
  const load = await readLoad().catch((problem) => ({ problem }));
  byId("requests").textContent =
    load.problem?.message ?? `Server: ${load.running} running, ${load.waiting} waiting`;
  byId("cache").hidden = Boolean(load.problem);
  if (load.problem) return;
  byId("cache").querySelector("meter").value = load.cache;
  byId("cache").querySelector("span").textContent =
    `${Math.round(100 * load.cache)}% of cache in use`;
}

async function watchLoad() {
  if (!document.hidden) await showLoad();
  setTimeout(watchLoad, LOAD_INTERVAL_MS);
}

/* ---- Controls ---- */

function onPromptKey(event) {
  // Enter also confirms a word in an input method; Safari marks that only by the code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
}

function onPageKey(event) {
  if (document.querySelector("dialog[open]") || event.isComposing) return;
  if (event.key === "Escape") {
    if (byId("menu").ariaExpanded === "true") showDrawer(false);
    else stop();
  } else if ((event.ctrlKey || event.metaKey) && event.shiftKey && event.code === "KeyO") {
    event.preventDefault();
    open(store.newConversation());
  }
}

function start() {
  setUpSettings();
  prompt.onkeydown = onPromptKey;
  prompt.oninput = fitPrompt;
  picker.onchange = () => preferModel(picker.value);
  byId("composer").onsubmit = (event) => (event.preventDefault(), send());
  byId("stop").onclick = stop;
  byId("new").onclick = () => open(store.newConversation());
  byId("menu").onclick = () => showDrawer(true);
  byId("shade").onclick = () => showDrawer(false);
  addEventListener("keydown", onPageKey);
  addEventListener("storage", followStorage);
  addEventListener("focus", () => picker.value && refreshModels());
  addEventListener("pagehide", () =>
    conversations.forEach((each) => streams.has(each.id) && keep(each)),
  );

  const { conversations: stored, unread } = store.loadConversations();
  conversations = new Map(stored.map((conversation) => [conversation.id, conversation]));
  open(conversations.get(location.hash.slice(1)) ?? current);
  if (unread)
    notify(
      `Stored conversations that this version cannot read: ${unread}. They are left as they are.`,
    );
  refreshModels();
  watchLoad();
}

start();

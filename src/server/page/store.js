// What the browser keeps. Each conversation has a key of its own, so two tabs do not undo each other.
//
//   lathe.conversation.ID  {version, id, model, changed, messages: [{role, content, ...}]}
//   lathe.settings         {version, model, fields: {NAME: text}}
//
// A reply also has `model`, `reasoning`, `ending` and perhaps `error` and `usage`.

const VERSION = 1;
const CONVERSATION = "lathe.conversation.";
const SETTINGS = "lathe.settings";
const API_KEY = "lathe.key";

// Browsers throw when storage is full or forbidden. The page then works without it.
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

function read(key) {
  const record = attempt(() => JSON.parse(localStorage.getItem(key)));
  return record?.version === VERSION ? record : undefined;
}

function write(key, record) {
  const text = JSON.stringify({ version: VERSION, ...record });
  return attempt(() => (localStorage.setItem(key, text), true)) ?? false;
}

function isConversation(record) {
  const isMessage = (message) => typeof message?.content === "string";
  return (
    Array.isArray(record?.messages) && record.messages.length && record.messages.every(isMessage)
  );
}

// `unread` counts those that are damaged or of another version. They are left as they are.
export function loadConversations() {
  const keys = (attempt(() => Object.keys(localStorage)) ?? []).filter((key) =>
    key.startsWith(CONVERSATION),
  );
  const conversations = keys.map(read).filter(isConversation);
  return { conversations, unread: keys.length - conversations.length };
}

export function newConversation() {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, changed: Date.now(), messages: [] };
}

// False if there was no room.
export const saveConversation = (conversation) =>
  write(CONVERSATION + conversation.id, conversation);
export const deleteConversation = ({ id }) =>
  attempt(() => localStorage.removeItem(CONVERSATION + id));

export const loadSettings = () => ({ fields: {}, ...read(SETTINGS) });
export const saveSettings = (settings) => write(SETTINGS, settings);

export const loadKey = () =>
  attempt(() => sessionStorage.getItem(API_KEY) ?? localStorage.getItem(API_KEY));

export function saveKey(key, beyondThisTab) {
  attempt(() => {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(API_KEY);
    (beyondThisTab ? localStorage : sessionStorage).setItem(API_KEY, key);
  });
}

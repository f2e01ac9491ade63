// The settings dialog, and what its fields add to a request.
import { byId } from "./dom.js";
import { loadSettings, saveSettings } from "./store.js";

let settings = loadSettings();
const form = byId("settings").querySelector("form");
const applyTheme = () => (document.documentElement.dataset.theme = settings.fields.theme ?? "");

export function setUpSettings() {
  applyTheme();
  // Or else this tab's next save would undo another's.
  addEventListener("storage", () => ((settings = loadSettings()), applyTheme()));
  byId("open-settings").onclick = () => {
    for (const field of form.querySelectorAll("[name]"))
      field.value = settings.fields[field.name] ?? "";
    byId("settings").showModal();
  };
  form.onsubmit = () => {
    settings.fields = Object.fromEntries(new FormData(form));
    saveSettings(settings);
    applyTheme();
  };
}

export const preferredModel = () => settings.model;

export function preferModel(model) {
  settings.model = model;
  saveSettings(settings);
}

// The body of a request to /api/chat.
export function requestFor(model, history) {
  const { system, think } = settings.fields;
  const messages = history.map(({ role, content }) => ({ role, content }));
  if (system?.trim()) messages.unshift({ role: "system", content: system });
  const options = {};
  for (const { name } of form.querySelectorAll("[type=number]"))
    if (settings.fields[name]) options[name] = Number(settings.fields[name]);
  return { model, messages, options, think: think || undefined };
}

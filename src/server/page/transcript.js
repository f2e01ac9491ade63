// The messages on screen.
import { byId, copyButton, element, quietButton } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const ENDINGS = { stopped: "Stopped", length: "Cut off at the token limit" };
const views = new WeakMap(); // of each message: {article, update}
const scroller = byId("scroller");

function describe({ model, ending, usage }) {
  const facts = [ENDINGS[ending], model];
  if (usage) {
    const { tokens, seconds, promptTokens, cachedTokens } = usage;
    facts.push(tokens === 1 ? "1 token" : `${tokens} tokens`);
    // The clock starts at the first token.
    if (tokens > 1 && seconds > 0) facts.push(`${((tokens - 1) / seconds).toFixed(1)} tokens/s`);
    facts.push(
      `${Math.floor((100 * cachedTokens) / promptTokens)}% of ${promptTokens} prompt tokens cached`,
    );
  }
  return facts.filter(Boolean).join(" · ");
}

function questionView(message) {
  return {
    article: element("article", { className: "user", dir: "auto", ariaLabel: "You" }, [
      message.content,
    ]),
  };
}

function replyView(reply, regenerate) {
  const [reasoning, answer] = [0, 1].map(() => element("div", { className: "markdown" }));
  const summary = element("summary");
  const fold = element("details", {}, [summary, reasoning]);
  const error = element("p", { className: "error" });
  const again = quietButton("Regenerate", regenerate);
  const facts = element("span");
  const about = element("div", { className: "about" }, [
    copyButton(() => reply.content, answer),
    again,
    facts,
  ]);
  const article = element("article", { className: "assistant", ariaLabel: "Reply" }, [
    fold,
    answer,
    error,
    about,
  ]);
  let wasThinking = false;

  function update(isLast, isStreaming) {
    // The reasoning shows while it is all there is. Between those two moments the reader decides.
    const isThinking = isStreaming && Boolean(reply.reasoning) && !reply.content;
    if (isThinking !== wasThinking) fold.open = wasThinking = isThinking;
    fold.hidden = !reply.reasoning;
    summary.textContent = isThinking ? "Reasoning…" : "Reasoning";
    showMarkdown(reasoning, reply.reasoning ?? "");
    showMarkdown(answer, reply.content);
    error.textContent = reply.error ?? "";
    error.hidden = !reply.error;
    facts.textContent = describe(reply);
    again.hidden = !isLast;
    about.hidden = isStreaming;
    article.ariaBusy = String(isStreaming);
  }
  return { article, update };
}

export const scrollToEnd = () => (scroller.scrollTop = scroller.scrollHeight);

// Follows a growing reply, unless the reader has scrolled up.
export function showMessages(messages, isStreaming, regenerate) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  const list = byId("messages");
  messages.forEach((message, index) => {
    if (!views.has(message))
      views.set(
        message,
        message.role === "user" ? questionView(message) : replyView(message, regenerate),
      );
    const { article, update } = views.get(message);
    const isPlaced = list.children[index] === article;
    // Only the last two turns can have changed since they were placed.
    const isLast = index === messages.length - 1;
    if (!isPlaced || index >= messages.length - 3) update?.(isLast, isLast && isStreaming);
    if (!isPlaced) list.insertBefore(article, list.children[index] ?? null);
  });
  while (list.children.length > messages.length) list.lastChild.remove();
  byId("welcome").hidden = messages.length > 0;
  if (wasAtEnd) scrollToEnd();
}

// Markdown's blocks, built straight into elements. Any prefix of a text renders, as a stream needs.
import { copyButton, element } from "./dom.js";
import { highlight } from "./highlight.js";
import { renderInline } from "./inline.js";

const FENCE = /^([ \t]*)(`{3,}(?![^`]*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?: |$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^([ \t]*)([-+*]|\d{1,9}[.)])(?: {1,4}|\t|$)/;
const DEEPEST = 12; // quotes and lists within each other; beyond it their marks stay text
const WIDEST_TABLE = 64;

const isBlank = (line) => line.trim() === "";
const columnAfter = (column, character) => column + (character === "\t" ? 4 - (column % 4) : 1);
const widthOf = (text) => [...text].reduce(columnAfter, 0);
const indentOf = (line) => widthOf(/^[ \t]*/.exec(line)[0]);
const isRule = (line) => /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));

// Tabs beyond those columns stay, as code needs them.
function dedent(line, columns) {
  let [at, column] = [0, 0];
  while (column < columns && /[ \t]/.test(line.charAt(at))) column = columnAfter(column, line[at++]);
  return " ".repeat(Math.max(column - columns, 0)) + line.slice(at);
}

function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

// Each reader gives nothing unless its kind of block starts at lines[at]. Otherwise it gives the
// line after the block, and a function that builds it.

function readFence(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (line) => line.startsWith(fence) && line === fence[0].repeat(line.length);
  const end = endOf(lines, at + 1, (line) => !closes(line.trim()));
  const build = () => {
    const text = lines
      .slice(at + 1, end)
      .map((line) => dedent(line, widthOf(indent)))
      .join("\n");
    const code = element("code", {}, highlight(text, language));
    return element("div", { className: "code" }, [
      element("div", {}, [element("span", {}, [language]), copyButton(() => text, code)]),
      element("pre", { tabIndex: 0 }, [code]),
    ]);
  };
  return { end: end + 1, build };
}

function readHeading(lines, at) {
  const [start, hashes] = HEADING.exec(lines[at]) ?? [];
  if (!hashes) return;
  const text = lines[at].slice(start.length).trim().replace(/ #+$/, "");
  return { end: at + 1, build: () => element(`h${hashes.length}`, {}, renderInline(text)) };
}

function readRule(lines, at) {
  if (isRule(lines[at])) return { end: at + 1, build: () => element("hr") };
}

function readQuote(lines, at, depth) {
  if (depth >= DEEPEST || !QUOTE.test(lines[at])) return;
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { end, build: () => element("blockquote", {}, buildBlocks(inner, depth + 1)) };
}

// Two columns of indentation keep a line in its item, as models often give no more under "1.".
function readItem(lines, at) {
  const [start, indent] = ITEM.exec(lines[at]);
  const continues = (line, index) => !isBlank(lines[index - 1]) && !startsBlock(line);
  const belongs = (line, index) =>
    isBlank(line) || indentOf(line) >= widthOf(indent) + 2 || continues(line, index);
  const end = endOf(lines, at + 1, belongs);
  const rest = lines.slice(at + 1, end).map((line) => dedent(line, widthOf(start)));
  return { end, inner: [lines[at].slice(start.length), ...rest] };
}

function readList(lines, at, depth) {
  const markerOf = (line) => (isRule(line) ? undefined : ITEM.exec(line)?.[2]);
  const marker = markerOf(lines[at]);
  if (depth >= DEEPEST || !marker) return;
  const items = [];
  let end = at;
  while (end < lines.length && markerOf(lines[end])?.at(-1) === marker.at(-1)) {
    items.push(readItem(lines, end));
    end = items.at(-1).end;
  }
  const build = () => {
    const built = items.map(({ inner }) => element("li", {}, buildBlocks(inner, depth + 1)));
    const start = parseInt(marker);
    return Number.isNaN(start) ? element("ul", {}, built) : element("ol", { start }, built);
  };
  return { end, build };
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const rules = cellsOf(lines[at + 1]);
  const fits = rules.length === cellsOf(lines[at]).length && rules.length <= WIDEST_TABLE;
  return fits && rules.every((rule) => /^:?-+:?$/.test(rule));
}

function readTable(lines, at) {
  if (!startsTable(lines, at)) return;
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const alignmentOf = (rule) => (!rule.endsWith(":") ? "" : rule[0] === ":" ? "center" : "right");
  const alignments = cellsOf(lines[at + 1]).map(alignmentOf);
  const row = (tag, line) => {
    const cell = (text, i) => element(tag, { className: alignments[i] ?? "" }, renderInline(text));
    return element("tr", {}, cellsOf(line).map(cell));
  };
  const build = () => {
    const head = element("thead", {}, [row("th", lines[at])]);
    const body = element(
      "tbody",
      {},
      lines.slice(at + 2, end).map((line) => row("td", line)),
    );
    return element("div", { className: "table" }, [element("table", {}, [head, body])]);
  };
  return { end, build };
}

function startsBlock(line) {
  return isRule(line) || [FENCE, HEADING, QUOTE, ITEM].some((pattern) => pattern.test(line));
}

function readParagraph(lines, at) {
  const belongs = (line, index) =>
    !isBlank(line) && !startsBlock(line) && !startsTable(lines, index);
  const end = endOf(lines, at + 1, belongs);
  const text = lines
    .slice(at, end)
    .map((line) => line.trim())
    .join("\n");
  return { end, build: () => element("p", { dir: "auto" }, renderInline(text)) };
}

const READERS = [readFence, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function readBlocks(lines, depth) {
  const blocks = [];
  for (let at = 0; (at = endOf(lines, at, isBlank)) < lines.length; ) {
    let block;
    for (const read of READERS) block ??= read(lines, at, depth);
    blocks.push({ source: lines.slice(at, block.end).join("\n"), build: block.build });
    at = block.end;
  }
  return blocks;
}

function buildBlocks(lines, depth) {
  return readBlocks(lines, depth).map((block) => block.build());
}

const sources = new WeakMap(); // of each top-level block's element

// Leaves the blocks that have not changed, so a selection in them survives while a reply grows.
export function showMarkdown(container, text) {
  let shown = container.firstChild;
  for (const { source, build } of readBlocks(text.split(/\r\n?|\n/), 0)) {
    if (shown && sources.get(shown) === source) {
      shown = shown.nextSibling;
      continue;
    }
    const built = build();
    sources.set(built, source);
    container.insertBefore(built, shown);
  }
  while (shown?.nextSibling) shown.nextSibling.remove();
  shown?.remove();
}

// Markdown within a line: code, emphasis and links. HTML stays text, and an image becomes a link.
import { element } from "./dom.js";

// Each repeat that can fail late has a bound, which keeps the time linear on any text.
const MARKUP = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@\[-`{-~])/,
    /(?<ticks>`+)/,
    /(?<marks>\*+|_+|~+)/,
    /!?\[(?<label>[^\[\]]{1,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()`]|\([^\s<>()]{0,200}\)){0,2000}(?:[\w\/=#%-]|\([^\s<>()]{0,200}\)))/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const MOST_OPENERS = 16; // also bounds how deep emphasis nests
const LONGEST_MARKS = 3;

function link(href, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return source;
  return element(
    "a",
    { href, title: href, target: "_blank", rel: "noopener noreferrer" },
    children,
  );
}

// The span that `ticks` open just before `start`, and where it ends; nothing if it is not closed.
function readCode(text, ticks, start) {
  const runs = /`+/g;
  runs.lastIndex = start;
  for (let run; (run = runs.exec(text)); ) {
    if (run[0] !== ticks) continue;
    let code = text.slice(start, run.index).replaceAll("\n", " ");
    if (code.startsWith(" ") && code.endsWith(" ") && code.trim()) code = code.slice(1, -1);
    return { node: element("code", {}, [code]), end: runs.lastIndex };
  }
}

// CommonMark's flanking rules, by which `2 * 3` and `snake_case_name` hold no emphasis.
function classifyMarks(marks, before = " ", after = " ") {
  const isSpace = (character) => /\s/.test(character);
  const isSign = (character) => /[\p{P}\p{S}]/u.test(character);
  const leansOn = (inner, outer) =>
    !isSpace(inner) && (!isSign(inner) || isSpace(outer) || isSign(outer));
  let [opens, closes] = [leansOn(after, before), leansOn(before, after)];
  if (marks[0] === "_" && opens && closes) [opens, closes] = [isSign(before), isSign(after)];
  const isUsable = marks[0] === "~" ? marks.length === 2 : marks.length <= LONGEST_MARKS;
  return { opens: opens && isUsable, closes: closes && isUsable, marks, left: marks.length };
}

function canPair(opener, closer) {
  const eitherDoesBoth = opener.closes || closer.opens;
  const oneAndTwo = opener.marks.length + closer.marks.length === 3;
  return opener.marks[0] === closer.marks[0] && !(eitherDoesBoth && oneAndTwo);
}

// `nodes` holds each opener's unused marks as text, at the opener's `place`.
function addMarks(nodes, openers, run) {
  const mark = run.marks[0];
  while (run.closes && run.left) {
    const index = openers.findLastIndex((opener) => canPair(opener, run));
    if (index < 0) break;
    const opener = openers[index];
    const used = Math.min(opener.left, run.left, 2);
    opener.left -= used;
    run.left -= used;
    const tag = mark === "~" ? "s" : used === 2 ? "strong" : "em";
    nodes.push(element(tag, {}, nodes.splice(opener.place + 1)));
    nodes[opener.place] = mark.repeat(opener.left);
    openers.length = opener.left ? index + 1 : index;
  }
  if (run.opens && run.left) openers.push({ ...run, place: nodes.length });
  if (openers.length > MOST_OPENERS) openers.shift();
  nodes.push(mark.repeat(run.left));
}

// The text, as strings and elements.
export function renderInline(text, isInLink = false) {
  const nodes = [];
  const openers = [];
  for (let done = 0; ; ) {
    MARKUP.lastIndex = done;
    const found = MARKUP.exec(text);
    nodes.push(text.slice(done, found?.index));
    if (!found) return nodes.filter(Boolean);
    done = MARKUP.lastIndex;
    const { escaped, ticks, marks, label, target, bracketed, bare } = found.groups;
    if (marks) {
      addMarks(nodes, openers, classifyMarks(marks, text[found.index - 1], text[done]));
    } else if (ticks) {
      const code = readCode(text, ticks, done);
      nodes.push(code?.node ?? ticks);
      done = code?.end ?? done;
    } else if (escaped || isInLink) {
      nodes.push(escaped ?? found[0]);
    } else {
      const href = target ?? bracketed ?? bare;
      nodes.push(link(href, label ? renderInline(label, true) : [href], found[0]));
    }
  }
}

// Colours comments, strings, numbers and keywords, by rules that the common languages share.
import { element } from "./dom.js";

const LONGEST_COLOURED = 50_000;
const KEYWORDS = new Set(
  `and as async await bool break case catch char class const continue def default defer do done
  double elif else enum esac except export extends false False fi final finally float fn for from
  func function if impl import in int interface lambda let long match mut namespace new nil None
  not null NULL or package pass private pub public raise return self sizeof static struct switch
  then this throw trait true True try type typedef unsigned use using var void while with
  yield`.split(/\s+/),
);
const HASH_COMMENTS = /^(python|py|bash|sh|shell|zsh|ruby|rb|perl|r|yaml|yml|toml|make(file)?)$/;
const SLASH_COMMENTS =
  /^(c|h|cpp|c\+\+|cuda|cs|csharp|go|java|javascript|jsx?|jsonc?|kotlin|php|rust|rs|swift|tsx?|typescript)$/;

function tokenPattern(comment) {
  const string = /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|(?<![\w&<])'(?:\\.|[^'\\\n])*'?/;
  const kinds = { comment, string, number: /\d[\w.]*/, keyword: /\w+/ };
  const groups = Object.entries(kinds).map(([kind, pattern]) => `(?<${kind}>${pattern.source})`);
  return new RegExp(groups.join("|"), "g");
}

const PATTERNS = [
  [HASH_COMMENTS, tokenPattern(/(?<!\S)#.*/)],
  [SLASH_COMMENTS, tokenPattern(/\/\/.*|\/\*[^]*?(?:\*\/|$)/)],
];

// The code, as strings and spans.
export function highlight(code, language) {
  const pattern = PATTERNS.find(([names]) => names.test(language.toLowerCase()))?.[1];
  if (!pattern || code.length > LONGEST_COLOURED) return [code];
  const pieces = [];
  let done = 0;
  for (const { 0: token, index, groups } of code.matchAll(pattern)) {
    const className = Object.keys(groups).find((kind) => groups[kind]);
    if (className === "keyword" && !KEYWORDS.has(token)) continue;
    pieces.push(code.slice(done, index), element("span", { className }, [token]));
    done = index + token.length;
  }
  return [...pieces, code.slice(done)];
}

"""Prints src/text/tokenizer/character_tables.c from what `tokenizers` does to each character."""

import itertools

from tokenizers import normalizers, pre_tokenizers

HEAD = """\
/* Characters as `tokenizers` treats them. Written by tools/make_character_tables.py. */
#include "base/common.h"
#include "text/tokenizer/characters.h"

// clang-format off"""
CODES = [code for code in range(0x110000) if not 0xD800 <= code < 0xE000]
CHARACTERS = [chr(code) for code in CODES]


def rewritten(normalizer: normalizers.Normalizer, texts: list[str]) -> list[str]:
    """Many texts in each call, between marks that no normaliser changes or makes."""
    results: list[str] = []
    for at in range(0, len(texts), 4096):
        results += normalizer.normalize_str("|x".join(texts[at : at + 4096])).split("|x")
    return results


def bert_step(step: str) -> list[str]:
    steps = ["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"]
    return rewritten(normalizers.BertNormalizer(**{s: s == step for s in steps}), CHARACTERS)


def traits() -> list[int]:
    """The bits are in the order of characters.h."""
    split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    pieces = [len(split(f"a{character}a")) for character in CHARACTERS]
    # Any mark lets those of the highest class and the lowest change places.
    marked = [f"\u0345{character}\u0334" for character in CHARACTERS]
    bits = [
        [count == 2 for count in pieces],
        [count == 3 for count in pieces],
        [text == "" for text in bert_step("clean_text")],
        [len(text) == 3 for text in bert_step("handle_chinese_chars")],
        [text == "" for text in bert_step("strip_accents")],
        [a != b for a, b in zip(marked, rewritten(normalizers.NFD(), marked), strict=True)],
    ]
    return [sum(bit << i for i, bit in enumerate(row)) for row in zip(*bits, strict=True)]


def case_runs() -> list[list[int]]:
    """Each is [first, last, stride, offset]."""
    runs: list[list[int]] = []
    for code, lower in zip(CODES, bert_step("lowercase"), strict=True):
        offset = ord(lower[0]) - code
        if offset == 0:
            continue
        first, last, stride, old_offset = runs[-1] if runs else (0, 0, 0, 0)
        if offset == old_offset and code - last in ([1, 2] if first == last else [stride]):
            runs[-1] = [first, code, code - last, offset]
        else:
            runs.append([code, code, 1, offset])
    return runs


def table(kind: str, name: str, entries: list[str], per_line: int) -> list[str]:
    rows = [" ".join(entries[at : at + per_line]) for at in range(0, len(entries), per_line)]
    count = f"const size_t {name}_COUNT = COUNT_OF({name}S);"
    return [f"const {kind} {name}S[] = {{", *(f"    {row}" for row in rows), "};", count]


def source() -> str:
    groups = itertools.groupby(zip(CODES, traits(), strict=True), key=lambda pair: pair[1])
    starts = [f"0x{next(group)[0] << 8 | bits:07x}," for bits, group in groups]
    cases = [f"{{0x{a:x}, 0x{b:x}, {stride}, {offset}}}," for a, b, stride, offset in case_runs()]
    lines = [*table("uint32_t", "TRAIT_RUN", starts, 8), *table("case_run", "CASE_RUN", cases, 3)]
    return "\n".join([HEAD, *lines, "// clang-format on", ""])


if __name__ == "__main__":
    print(source(), end="")

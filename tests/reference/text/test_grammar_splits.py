"""Literal text is offered in the tokenizer's own tokens, with `tokenizers` as the judge of those."""

import json
import random

import pytest
import tokenizers
from grammar_schemas import WRITTEN, closed, string
from grammars import Builder, Vocabulary

WORDS = [
    *("positive", "negative", "neutral", "very negative", "category", "get_weather"),
    *("get_time", "Antidisestablishmentarianism", "New York City", "en-GB", "très bien", "x86_64"),
]


@pytest.fixture(scope="module")
def smol(real_model):
    """The vocabulary, and the reference's way to split a text."""
    reference = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    return Vocabulary(real_model), lambda text: reference.encode(text, add_special_tokens=False).ids


def ways(matcher):
    """Every list of tokens that the masks allow."""
    found = {()} if matcher.may_end() else set()
    for token in set(matcher.allowed(whole=True).tolist()) - set(matcher.vocabulary.stops):
        assert matcher.accept(token)
        found |= {(token, *rest) for rest in ways(matcher)}
        matcher.roll_back(1)
    return found


def offered(matcher):
    return {matcher.vocabulary.texts[token] for token in matcher.allowed(whole=True)}


def test_each_choice_has_one_spelling_and_it_is_the_tokenizer_s(smol):
    vocabulary, split = smol
    builder = Builder()
    names = vocabulary.compile(builder, builder.choice(*map(builder.text, WORDS)))
    for matcher in (vocabulary.regex("|".join(WORDS)), names):
        assert ways(matcher) == {tuple(split(word)) for word in WORDS}
    for schema in ({"enum": WORDS}, string(pattern=f"^({'|'.join(WORDS)})$")):
        quoted = {tuple(split(f'"{word}"')) for word in WORDS}
        assert ways(vocabulary.schema(schema)) == quoted
    cases = ["Positive", "positive", "Negative", "negative"]
    assert ways(vocabulary.regex("[Pp]ositive|[Nn]egative")) == {tuple(split(w)) for w in cases}


def test_keys_and_json_s_own_words_are_whole(smol):
    vocabulary, split = smol
    matcher = vocabulary.schema(closed(sentiment={"type": ["boolean", "null"]}))
    assert matcher.accept_markup('{"')
    assert list(matcher.allowed(whole=True)) == split("sentiment")[:1]
    assert matcher.accept_markup('sentiment":')
    words = {text for text in offered(matcher) if text.strip()}
    assert words == {space + w for w in (b"true", b"false", b"null") for space in (b"", b" ")}


def test_free_text_loses_no_token(smol):
    vocabulary, _ = smol
    for value in (string(), string(pattern="^[a-z]+$"), {"anyOf": [{"const": "a word"}, string()]}):
        matcher = vocabulary.schema(closed(a=value, b={}))
        assert matcher.accept_markup('{"a": "a')
        assert list(matcher.allowed(whole=True)) == list(matcher.allowed())


def test_a_banned_word_can_still_be_spelled(smol):
    vocabulary, split = smol
    left = vocabulary.regex("positive").allowed(whole=True, banned=split("positive"))
    assert b"pos" in {vocabulary.texts[token] for token in left}


def test_a_forced_run_is_known_without_the_model(smol):
    vocabulary, split = smol
    start = "The overall sentiment of this unremarkable review is"
    matcher, run = vocabulary.regex(f"{start} (good|bad)"), []
    while (token := matcher.forced_token()) >= 0:
        assert matcher.accept(token)
        run.append(token)
    assert run == split(start)


def can_write(matcher, text):
    if not text:
        return True
    texts = matcher.vocabulary.texts
    starts = [t for t in matcher.allowed(whole=True) if text.startswith(texts[t])]
    for token in sorted(starts, key=lambda t: -len(texts[t])):
        assert matcher.accept(token)
        is_written = can_write(matcher, text[len(texts[token]) :])
        matcher.roll_back(1)
        if is_written:
            return True
    return False


def test_no_text_is_lost(smol):
    vocabulary, _ = smol
    patterns = [
        r"(yes|no|\d+)(, (yes|no))*",
        "[Oo][Kk]|cat|category",
        "是的|不是|é[a-c]",
        r'a"b\\c|a\nb',
    ]
    schemas = [*WRITTEN, *(string(pattern=f"^({pattern})$") for pattern in patterns)]
    for matcher in [*map(vocabulary.regex, patterns), *map(vocabulary.schema, schemas)]:
        text = matcher.wander(random.Random(0), limit=30)
        assert text is None or can_write(matcher, text), text


def test_sentencepiece_s_first_word_is_whole(shared_data):
    vocabulary = Vocabulary(shared_data / "vocab" / "ggml-vocab-llama-spm.gguf")
    matcher = vocabulary.regex("positive|negative", drop_leading_space=True)
    assert {text for text in offered(matcher) if text[:1] == b" "} == {b" positive", b" negative"}
    assert not {b"p", b"n"} & offered(matcher)


def test_a_slow_mask_is_foreseen_and_can_be_prepared(smol):
    vocabulary, _ = smol
    ordinary = vocabulary.schema({"type": "object"})
    for byte in json.dumps({"a": [1.5, "b", {"c": None}]}):
        ordinary.allowed()
        assert not ordinary.is_slow()
        assert ordinary.accept_markup(byte)
    union = vocabulary.schema({"anyOf": [string(pattern=f"^[a-c]+{n}$") for n in range(20)]})
    for piece in ('"', "a"):
        assert union.accept_markup(piece)
        assert union.is_slow()
        union.prepare()
        assert not union.is_slow()
        assert list(union.allowed()) == list(union.allowed("grammar_matcher_mask_plain"))
    union.roll_back(1)
    assert union.accept_markup("a1")
    assert list(union.allowed()) == list(union.allowed("grammar_matcher_mask_plain"))

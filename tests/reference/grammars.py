"""src/text/grammar/grammar.h through ctypes."""

import ctypes as c
import functools
import json
import random
from typing import Any

import numpy as np
from conftest import BUILD
from library import Error, LatheError, fields

COMPARED_TOKENS = 60  # of one reply, since the twin is slow
POINTER_RESULTS = "grammar_matcher_create lathe_token_bytes"
BOOL_RESULTS = """grammar_matcher_accept grammar_matcher_accept_markup grammar_matcher_may_end
    grammar_matcher_is_slow tokenizer_is_stop"""


class Style(c.Structure):
    _fields_ = fields(
        (c.c_char_p, "name"),
        (c.c_bool, "is_arguments prefers_object is_python is_strict"),
        (c.c_char_p, "quote before_key after_key after_value"),
    )


@functools.cache
def internal() -> c.CDLL:
    loaded = c.CDLL(str(BUILD / "tests" / "libinternal.so"))
    for kind, names in (c.c_void_p, POINTER_RESULTS), (c.c_bool, BOOL_RESULTS):
        for name in names.split():
            getattr(loaded, name).restype = kind
    return loaded


def call(name, *arguments):
    error = Error()
    if getattr(internal(), name)(*arguments, c.byref(error)):
        raise LatheError(error)


class Builder:
    """Each method is the C function of its name."""

    def __init__(self):
        self.record = (c.c_uint64 * 8)()

    def __del__(self):
        internal().grammar_builder_free(self.record)

    def __getattr__(self, name):
        def record(*arguments):
            encoded = [each.encode() if isinstance(each, str) else each for each in arguments]
            if name in ("sequence", "choice"):
                encoded = [(c.c_int32 * len(encoded))(*encoded), c.c_size_t(len(encoded))]
            return getattr(internal(), f"grammar_{name}")(self.record, *encoded)

        return record

    def value(self, schema: Any, **style):
        text, parsed = json.dumps(schema).encode(), c.c_void_p()
        call("json_parse_text", text, c.c_size_t(len(text)), c.byref(parsed))
        encoded = {key: v.encode() if isinstance(v, str) else v for key, v in style.items()}
        part = internal().grammar_value(self.record, parsed, c.byref(Style(**encoded)))
        internal().json_object_put(parsed)
        return part


class Vocabulary:
    """A tokenizer and its cache of grammars."""

    def __init__(self, path):
        self.tokenizer, self.cache = c.c_void_p(), c.c_void_p()
        call("lathe_tokenizer_open", bytes(path), c.byref(self.tokenizer))
        size = internal().tokenizer_size(self.tokenizer)
        self.count = size + 5  # models have more logits than tokens
        limit = c.c_size_t(128 << 20)
        call("grammar_cache_create", self.tokenizer, self.count, limit, c.byref(self.cache))
        self.texts = [self._bytes(token) for token in range(size)]
        self.stops = [t for t in range(size) if internal().tokenizer_is_stop(self.tokenizer, t)]
        self.closes = np.array([not set(text).isdisjoint(b'"]},<') for text in self.texts])

    def _bytes(self, token):
        length = c.c_size_t()
        start = internal().lathe_token_bytes(self.tokenizer, token, c.byref(length))
        return c.string_at(start, length.value)

    def compile(self, builder, root, drop_leading_space=False):
        compiled = c.c_void_p()
        call("grammar_compile", self.cache, builder.record, root, c.byref(compiled))
        handle = internal().grammar_matcher_create(compiled, drop_leading_space)
        internal().grammar_release(compiled)
        return Matcher(self, handle)

    def schema(self, schema, **style):
        builder = Builder()
        return self.compile(builder, builder.value(schema, **style))

    def regex(self, pattern, drop_leading_space=False):
        builder = Builder()
        return self.compile(builder, builder.regex(pattern), drop_leading_space)

    def gbnf(self, source):
        builder = Builder()
        return self.compile(builder, builder.gbnf(source))


class Matcher:
    def __init__(self, vocabulary, handle):
        self.vocabulary, self.handle = vocabulary, c.c_void_p(handle)

    def __del__(self):
        internal().grammar_matcher_free(self.handle)

    def allowed(self, function="grammar_matcher_mask", whole=False, banned=()):
        """The tokens of the mask. With `whole`, less the fragments."""
        words = np.full((self.vocabulary.count + 31) // 32, 0xA5A5A5A5, np.uint32)
        call(function, self.handle, c.c_void_p(words.ctypes.data))
        for token in banned:
            words[token // 32] &= ~np.uint32(1 << token % 32)
        if whole:
            call("grammar_matcher_drop_fragments", self.handle, c.c_void_p(words.ctypes.data))
        return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))

    def forced_token(self):
        return internal().grammar_matcher_forced_token(self.handle)

    def is_slow(self):
        return internal().grammar_matcher_is_slow(self.handle)

    def prepare(self):
        internal().grammar_matcher_prepare(self.handle)

    def accept(self, token):
        return internal().grammar_matcher_accept(self.handle, int(token))

    def accept_markup(self, text):
        data = text.encode() if isinstance(text, str) else text
        return internal().grammar_matcher_accept_markup(self.handle, data, c.c_size_t(len(data)))

    def roll_back(self, count):
        internal().grammar_matcher_roll_back(self.handle, c.c_size_t(count))

    def may_end(self):
        return internal().grammar_matcher_may_end(self.handle)

    def must_end(self):
        return np.array_equal(self.allowed(), self.vocabulary.stops)

    def matches(self, text):
        if not self.accept_markup(text):
            return False
        is_whole = self.may_end()
        self.roll_back(1)
        return is_whole

    def wander(self, chance: random.Random, limit=300, compare=False):
        """The bytes of a random reply, or None if it is not over in `limit` tokens. With `compare`,
        each mask must equal its plain twin."""
        pieces, is_over = [], False
        while len(pieces) < limit and not is_over:
            tokens = self.allowed()
            if compare and len(pieces) < COMPARED_TOKENS:
                assert np.array_equal(tokens, self.allowed("grammar_matcher_mask_plain")), pieces
            is_over = (
                np.array_equal(tokens, self.vocabulary.stops)
                or (self.may_end() and chance.random() < 0.3)
                or (token := self._draw(chance, tokens)) in self.vocabulary.stops
            )
            if not is_over:
                assert self.accept(token), pieces
                pieces.append(self.vocabulary.texts[token])
        self.roll_back(len(pieces))
        return b"".join(pieces) if is_over else None

    def _draw(self, chance, tokens):
        """Leans to tokens that close something, or a string would hardly ever end."""
        if chance.random() < 0.3:
            closers = tokens[self.vocabulary.closes[tokens]]
            tokens = closers if len(closers) else tokens
        return int(tokens[chance.randrange(len(tokens))])

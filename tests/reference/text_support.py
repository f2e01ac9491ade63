"""The text half of the C API through ctypes, and small tokenizers trained to test it with."""

import ctypes
import functools
import json
import random
from pathlib import Path
from typing import Any

import gguf
from library import call, call_for_array, library
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

CONTROL, FRAME = 1, 2
ERROR_ARGUMENT = 1


class LatheTokenizer:
    def __init__(self, path: Path) -> None:
        self.handle = ctypes.c_void_p()
        call("lathe_tokenizer_open", bytes(path), ctypes.byref(self.handle))

    def __del__(self) -> None:
        library().lathe_tokenizer_free(self.handle)

    def _ids(self, name: str, *arguments: Any) -> list[int]:
        return list(call_for_array(ctypes.c_int32, name, self.handle, *arguments))

    def _text(self, name: str, *arguments: Any) -> str:
        return bytes(call_for_array(ctypes.c_char, name, self.handle, *arguments)).decode()

    def encode(self, text: str | bytes, flags: int = CONTROL) -> list[int]:
        data = text.encode() if isinstance(text, str) else text
        return self._ids("lathe_tokenize", data, ctypes.c_size_t(len(data)), flags)

    def decode(self, ids: list[int]) -> str:
        array = (ctypes.c_int32 * len(ids))(*ids)
        return self._text("lathe_detokenize", array, ctypes.c_size_t(len(ids)))

    def chat(self, messages: Any, **variables: Any) -> list[int]:
        text = json.dumps({"messages": messages, **variables})
        return self._ids("lathe_chat_prompt", text.encode())

    def render(self, **variables: Any) -> str:
        return self._text("lathe_template_render", None, json.dumps(variables).encode())

    def infill(self, prefix: str, suffix: str) -> list[int]:
        return self._ids("lathe_infill_prompt", prefix.encode(), suffix.encode())


SAMPLES = [
    "",
    "The quick brown fox doesn't jump; I'LL say they've WON'T and it's McDonald's HTTPServer.",
    "def add(a, b):\n\tif a >= 12345 and b != 0.5:\r\n        return a/b  # path/to/x\n\n\n\n}//\n",
    "一二三，你好世界。日本語のテキストとカタカナ、한국어 문장입니다 １２３ ½ Ⅻ ٣٤٥",
    "🦙 llama 👩‍👩‍👧‍👦🇫🇷 ✅😶‍🌫️!!! ❤️",
    "a\n\nb \n\n\n\n   c    d\t\t\x0b\x0c\x1c\x85\xa0\u180e\u2003\u2028\u3000\ufeff e  ",
    "Cafe\u0301 café A\u030a \u212b ﬁn q\u0307\u0323 \u1112\u1161\u11ab नमस्ते ภาษาไทย İſ 'ſ >\u0338",
    " leading and ▁literal▁▁marks, привет мир, \x00\x01\x7f",
]
MARKUP = ["<|im_start|>", "<|im_end|>", "<s>", "</s>", "<think>", "</think>", "<|im_", "<", "<<s"]


def mixed_corpus(count: int = 300, markup: list[str] = MARKUP) -> list[str]:
    """The samples, then random splices of them, which put every kind of text beside every other."""
    generator = random.Random(1)

    def fragment() -> str:
        if generator.random() < 0.3:
            return generator.choice([*markup, " ", "  ", "\n", "\n\n"])
        sample = generator.choice(SAMPLES)
        start = generator.randint(0, len(sample))
        return sample[start : start + generator.randint(1, 12)]

    splices = ["".join(fragment() for _ in range(generator.randint(1, 12))) for _ in range(count)]
    return SAMPLES + splices


def _words(letters: str, digits: str, others: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|{digits}"
        rf"| ?{others}+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_words(ending: str, digits: str) -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+{ending}"
        rf"|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*{ending}"
        rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _kimi_words() -> str:
    pattern = _cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}").replace("/", "")
    return r"[\p{Han}]+|" + pattern.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")


# As in each model's tokenizer.json, under its name in GGUF.
PATTERNS = {
    "qwen2": _words(r"\p{L}", r"\p{N}", r"[^\s\p{L}\p{N}]"),
    "qwen35": _words(r"[\p{L}\p{M}]", r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]"),
    "llama-bpe": _words(r"\p{L}", r"\p{N}{1,3}", r"[^\s\p{L}\p{N}]"),
    "kimi-k2": _kimi_words(),
    "tekken": _cased_words("", r"\p{N}"),
    "gpt-4o": _cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),
}
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


@functools.cache
def _trained_bytes() -> str:
    """Trained without splitting, so merges cross every boundary and a wrong split changes ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(mixed_corpus(1000, markup=[]), trainer)
    return str(tokenizer.to_str())


def byte_level_tokenizer(name: str) -> Any:
    tokenizer = Tokenizer.from_str(_trained_bytes())
    gpt2 = pre.ByteLevel(add_prefix_space=False)
    if name in PATTERNS:
        split = pre.Split(Regex(PATTERNS[name]), "isolated")
        steps = [split, pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    else:
        steps = {"gpt-2": [gpt2], "smollm": [pre.Digits(individual_digits=True), gpt2]}[name]
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.model.ignore_merges = name in ("llama-bpe", "tekken")
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    return tokenizer


def write_folder(folder: Path, tokenizer: Any, **config: Any) -> Path:
    """`tokenizer` is a Tokenizer, or the contents of its file."""
    folder.mkdir(exist_ok=True)
    text = json.dumps(tokenizer) if isinstance(tokenizer, dict) else tokenizer.to_str()
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    settings = {"bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_gguf(path: Path, template: Any = None, family: str = "llama", **keys: Any) -> Path:
    """Writes each key that is not None under tokenizer.ggml."""
    writer = gguf.GGUFWriter(path, family)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    if template:
        writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def gguf_keys(tokenizer: Any, name: str) -> dict[str, Any]:
    """What llama.cpp's converter writes for a byte-level tokenizer."""
    ids, added = range(tokenizer.get_vocab_size()), tokenizer.get_added_tokens_decoder()
    kinds = {
        i: gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
        for i, token in added.items()
    }
    return {
        "model": "gpt2",
        "pre": name,
        "tokens": [tokenizer.id_to_token(i) for i in ids],
        "token_type": [int(kinds.get(i, gguf.TokenType.NORMAL)) for i in ids],
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        "bos_token_id": tokenizer.token_to_id("<s>"),
        "eos_token_id": tokenizer.token_to_id("</s>"),
    }

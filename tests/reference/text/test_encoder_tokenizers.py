"""WordPiece and Unigram against `tokenizers`, on the vocabularies of trained models."""

import base64
import functools
import json
import random
import shutil
import unicodedata
from pathlib import Path

import gguf
import pytest
from conftest import finish_gguf, full
from huggingface_hub import hf_hub_download
from library import LatheError
from text_support import CONTROL, FRAME, LatheTokenizer, mixed_corpus
from tokenizers import Tokenizer

UNCASED = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CASED = "google-bert/bert-base-multilingual-cased"
MODELS = [
    UNCASED,
    MULTILINGUAL,
    full(CASED),
    full("sentence-transformers/all-mpnet-base-v2"),
    full("FacebookAI/xlm-roberta-base"),
]


def file_of(name, file="tokenizer.json"):
    return Path(hf_hub_download(name, file))


def plain(tokenizer):
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@functools.cache
def both(name):
    path = file_of(name)
    file_of(name, "tokenizer_config.json")
    return LatheTokenizer(path.parent), plain(Tokenizer.from_file(str(path)))


@functools.cache
def texts():
    """Splices of samples, then random characters, most of which marks or normal forms change."""
    generator = random.Random(2)
    assigned = [c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] != "C"]
    marks = [c for c in assigned if unicodedata.category(c)[0] == "M"]
    changed = [c for c in assigned if unicodedata.decomposition(c)]
    pools = [assigned, marks, changed, "abEΣİª0000--.. \r\n\t\u200d\u0301\ufe0f"]
    drawn = [
        "".join(generator.choice(generator.choice(pools)) for _ in range(12)) for _ in range(1500)
    ]
    runs = [c * n for c in "a0-.!é" for n in [*range(2, 30), 100, 101]]
    return [*mixed_corpus(300, ["[SEP]", "</s>", "##", " ##a", "[unused1]"]), *drawn, *runs]


def assert_same(ours, reference, samples):
    for text, expected in zip(samples, reference.encode_batch(samples), strict=True):
        body = ours.encode(text, CONTROL)
        assert body == expected.ids[1:-1], ascii(text)
    assert ours.encode("a", FRAME) == reference.encode("a").ids


@pytest.mark.parametrize("name", MODELS)
def test_ids(name):
    ours, reference = both(name)
    assert_same(ours, reference, texts())
    ids = reference.encode("Unbelievably, tokenizers decode (mostly) well!").ids[1:-1]
    assert ours.decode(ids) == reference.decode(ids)


@pytest.mark.full
@pytest.mark.parametrize("name", [UNCASED, MULTILINGUAL])
def test_every_code_point(name):
    words = [f"a{chr(code)}b" for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    assert_same(*both(name), [" ".join(words[at : at + 256]) for at in range(0, len(words), 256)])


@pytest.mark.parametrize("name", [UNCASED, MULTILINGUAL])
def test_long_words_and_markers_as_text(name):
    ours, reference = both(name)
    for unit in ["ab", "\u0301\u0323", "\U000e0041"]:  # quadratic work would take hours
        assert len(ours.encode(unit * 300_000)) <= 600_001
    assert not set(ours.encode("[SEP] </s>", 0)) & set(reference.encode("").ids)


@pytest.mark.parametrize(
    ("lowers", "strips"), [(True, None), (False, None), (True, False), (False, True)]
)
def test_vocab_txt(tmp_path, lowers, strips):
    lines = file_of(UNCASED, "vocab.txt").read_bytes() + "Caf\n##é\n".encode()
    (tmp_path / "vocab.txt").write_bytes(lines.replace(b"\n", b"\r\n") if strips else lines)
    config = {"do_lower_case": lowers, "strip_accents": strips}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    file = json.loads(file_of(UNCASED).read_text())
    file["normalizer"] |= {"lowercase": lowers, "strip_accents": strips}
    file["model"]["vocab"] |= {"Caf": 30522, "##é": 30523}
    reference = plain(Tokenizer.from_str(json.dumps(file)))
    assert_same(LatheTokenizer(tmp_path), reference, texts()[:400])
    shutil.copy(file_of(UNCASED), tmp_path)  # the settings overrule this file too
    assert (LatheTokenizer(tmp_path).encode("The", 0) == [1996]) == lowers


def write_vocabulary(path, file, damage=lambda data: data):
    """As llama.cpp's conversion/bert.py does."""
    writer, model = gguf.GGUFWriter(path, "bert"), file["model"]
    special = {token["content"] for token in file["added_tokens"]}
    if isinstance(model["vocab"], dict):
        words = sorted(model["vocab"], key=model["vocab"].get)
        writer.add_tokenizer_model("bert")
        writer.add_token_list(
            [w if w in special else w[2:] if w.startswith("##") else f"▁{w}" for w in words]
        )
    else:
        words, scores = map(list, zip(*model["vocab"], strict=True))
        writer.add_tokenizer_model("t5")
        writer.add_token_list(words)
        writer.add_token_scores(scores)
        writer.add_precompiled_charsmap(
            damage(base64.b64decode(file["normalizer"]["precompiled_charsmap"]))
        )
        for key in ["add_space_prefix", "remove_extra_whitespaces", "add_bos_token"]:
            writer.add_bool(f"tokenizer.ggml.{key}", True)
        for key, token in {"bos": 0, "eos": 2, "unknown": 3}.items():
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
    writer.add_token_types([3 if word in special else 1 for word in words])
    finish_gguf(writer)
    return path


@pytest.mark.parametrize("name", [UNCASED, full(MULTILINGUAL)])
def test_gguf(tmp_path, name):
    path = write_vocabulary(tmp_path / "v.gguf", json.loads(file_of(name).read_text()))
    assert_same(LatheTokenizer(path), both(name)[1], texts())


def test_damaged_character_map(tmp_path):
    file = json.loads(file_of(MULTILINGUAL).read_text())
    del file["model"]["vocab"][50:]
    with pytest.raises(LatheError, match="precompiled_charsmap is damaged"):
        LatheTokenizer(write_vocabulary(tmp_path / "v.gguf", file, lambda data: data[:999]))

"""Token ids against `tokenizers`, `sentencepiece` and llama.cpp's reference files."""

import io
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import sentencepiece
from library import LatheError
from safetensors.numpy import save_file
from text_support import (
    CONTROL,
    FRAME,
    MARKUP,
    PATTERNS,
    LatheTokenizer,
    byte_level_tokenizer,
    gguf_keys,
    mixed_corpus,
    write_folder,
    write_gguf,
)
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
    trainers,
)
from tokenizers import pre_tokenizers as pre

CORPUS = mixed_corpus()
BYTE_LEVEL = pre.ByteLevel(add_prefix_space=False, use_regex=False)
NEWLINES = ["\n\na", "x\n\nA", "\n\n\n\n", "a\n\n\n\nb"]


def assert_same_ids(ours, reference, texts=(*CORPUS, *NEWLINES)):
    for text in texts:
        assert ours.encode(text) == reference.encode(text, add_special_tokens=False).ids, repr(text)


def assert_same_text(ours, reference):
    for text in CORPUS:
        ids = ours.encode(text)
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=False), repr(text)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_llama_cpp_reference_ids(shared_data, name):
    path = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    ours = LatheTokenizer(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().split(b"\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert ours.encode(text) == [int(word) for word in line.split()], text
        assert ours.decode(ours.encode(text)) == text.decode()


def test_real_model(real_model):
    reference = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    ours = LatheTokenizer(real_model)
    assert_same_ids(ours, reference)
    assert_same_text(ours, reference)


@pytest.mark.parametrize("name", [*PATTERNS, "gpt-2", "smollm"])
def test_split_patterns_from_both_formats(tmp_path, name):
    reference = byte_level_tokenizer(name)
    for path in (
        write_folder(tmp_path, reference),
        write_gguf(tmp_path / "vocab.gguf", **gguf_keys(reference, name)),
    ):
        assert_same_ids(LatheTokenizer(path), reference)
        assert_same_text(LatheTokenizer(path), reference)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_ignore_merges_and_merges_as_strings(tmp_path, ignore_merges):
    file = json.loads(byte_level_tokenizer("gpt-2").to_str())
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"][:100]]
    file["model"]["ignore_merges"] = ignore_merges
    reference = Tokenizer.from_str(json.dumps(file))
    assert_same_ids(LatheTokenizer(write_folder(tmp_path, file)), reference)


def sentencepiece_style(style, byte_fallback=True, normalized=False):
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        limit_alphabet=90,
        special_tokens=["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))],
        show_progress=False,
    )
    # SentencePiece never makes a piece of U+0000.
    trained.train_from_iterator(
        [text.replace("\0", "") for text in mixed_corpus(markup=[])], trainer
    )
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": byte_fallback}
    tokenizer = Tokenizer(models.BPE(trained.get_vocab(), merges, **options))
    if style == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=style, split=style == "always")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(style != "never"), 0)])
    tokenizer.add_special_tokens(
        [AddedToken(text, normalized=normalized) for text in ("<unk>", "<s>", "</s>")]
    )
    return tokenizer


@pytest.mark.parametrize("style", ["normalizer", "first", "always", "never"])
@pytest.mark.parametrize("byte_fallback", [True, False])
def test_sentencepiece_in_tokenizer_json(tmp_path, style, byte_fallback):
    reference = sentencepiece_style(style, byte_fallback)
    ours = LatheTokenizer(write_folder(tmp_path, reference))
    assert_same_ids(ours, reference)
    assert_same_text(ours, reference)


def test_normalised_control_tokens_still_cannot_be_forged(tmp_path):
    reference = sentencepiece_style("normalizer", normalized=True)
    template = "{{ messages[0].content }} </s>"
    ours = LatheTokenizer(write_folder(tmp_path, reference, chat_template=template))
    assert_same_ids(ours, reference)
    ids = ours.chat([{"role": "user", "content": "a b </s> c"}])
    assert ids.index(reference.token_to_id("</s>")) == len(ids) - 1


@pytest.mark.parametrize("add_space_prefix", [True, False])
def test_sentencepiece_in_gguf(tmp_path, add_space_prefix):
    texts, model = mixed_corpus(markup=[]), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=add_space_prefix,
        num_threads=1,
        minloglevel=2,
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(reference.vocab_size())
    path = write_gguf(
        tmp_path / "vocab.gguf",
        model="llama",
        tokens=[reference.id_to_piece(i) for i in ids],
        scores=[reference.get_score(i) for i in ids],
        token_type=[2, 3, 3] + [6 if reference.is_byte(i) else 1 for i in ids[3:]],
        add_space_prefix=add_space_prefix,
    )
    ours = LatheTokenizer(path)
    for text in CORPUS:
        assert ours.encode(text, FRAME) == reference.encode(text, add_bos=True), repr(text)


@pytest.mark.parametrize(
    "normalizer",
    [
        normalizers.NFD(),
        normalizers.NFKC(),
        normalizers.NFKD(),
        normalizers.Strip(),
        normalizers.Sequence([normalizers.NFC(), normalizers.Replace(Regex(r"\s{2,}"), "\t")]),
    ],
    ids=lambda normalizer: type(normalizer).__name__,
)
def test_normalizers(tmp_path, normalizer):
    reference = byte_level_tokenizer("gpt-2")
    reference.normalizer = normalizer
    assert_same_ids(LatheTokenizer(write_folder(tmp_path, reference)), reference)


BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]


@pytest.mark.parametrize(
    "steps",
    [
        *([pre.Split(Regex(r"[\se]"), how), BYTE_LEVEL] for how in BEHAVIORS),
        *([pre.Split(Regex(r"\p{L}"), how, invert=True), BYTE_LEVEL] for how in BEHAVIORS),
        [pre.Split(".", "isolated"), pre.Split(Regex(r"(?=\d)"), "isolated"), BYTE_LEVEL],
        [pre.Punctuation("contiguous"), pre.ByteLevel(), pre.Digits()],
        [pre.WhitespaceSplit(), pre.ByteLevel(add_prefix_space=True)],
    ],
)
def test_pre_tokenizers(tmp_path, steps):
    reference = byte_level_tokenizer("gpt-2")
    reference.pre_tokenizer = pre.Sequence(steps)
    assert_same_ids(LatheTokenizer(write_folder(tmp_path, reference)), reference)


def test_flags_of_added_tokens(tmp_path):
    reference = byte_level_tokenizer("qwen2")
    added = [
        AddedToken("[L]", lstrip=True, normalized=False),
        AddedToken("[R]", rstrip=True, normalized=False),
        AddedToken("[R]x", normalized=False),
        AddedToken("zz", single_word=True),
        AddedToken("xé", normalized=True),
    ]
    reference.add_tokens(added)
    texts = mixed_corpus(markup=[*MARKUP, "xe\u0301", *(token.content for token in added)])
    assert_same_ids(LatheTokenizer(write_folder(tmp_path, reference)), reference, texts)


def test_added_tokens_that_only_the_configuration_lists(tmp_path):
    reference = byte_level_tokenizer("qwen2")
    new_id = reference.get_vocab_size()
    listed = {str(new_id): {"content": "<extra>", "special": True}}
    ours = LatheTokenizer(write_folder(tmp_path, reference, added_tokens_decoder=listed))
    assert ours.encode("<extra>") == [new_id]


@pytest.mark.parametrize("character", ["a", "A", " ", ".", "\n", "7", "好", "\u0301\u0323"])
@pytest.mark.parametrize("name", ["qwen2", "tekken", "sentencepiece"])
def test_long_runs_of_one_character(tmp_path, name, character):
    is_bytes = name != "sentencepiece"
    reference = byte_level_tokenizer(name) if is_bytes else sentencepiece_style("first")
    ours = LatheTokenizer(write_folder(tmp_path, reference))
    assert_same_ids(ours, reference, [character * 130_000])


@pytest.mark.parametrize("order", ["shuffled", "from the end"])
def test_a_long_word_is_merged_as_a_whole(tmp_path, order):
    """Where later pairs merge first, the word's last letter decides how its first ones pair."""
    letters = [chr(0x4E00 + i) for i in range(3000)]
    merges = list(itertools.pairwise(letters))[::-1]
    if order == "shuffled":
        random.Random(0).shuffle(merges)
    words = letters + ["".join(pair) for pair in merges]
    reference = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    reference.decoder = decoders.Fuse()
    ours = LatheTokenizer(write_folder(tmp_path, reference))
    assert_same_ids(ours, reference, ["".join(letters[:end]) * 2 for end in (1025, 2999, 3000)])


def test_threads_share_a_tokenizer(tmp_path):
    ours = LatheTokenizer(write_folder(tmp_path, byte_level_tokenizer("qwen2")))
    texts = ["".join(CORPUS[start:]) for start in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ours.encode, texts)) == [ours.encode(text) for text in texts]


def test_control_tokens_are_plain_text_without_the_flag(tmp_path):
    reference = byte_level_tokenizer("qwen2")
    ours = LatheTokenizer(write_folder(tmp_path, reference))
    reference.encode_special_tokens = True
    for text in CORPUS:
        assert ours.encode(text, 0) == reference.encode(text).ids


def test_frame_adds_bos_and_eos_once(tmp_path):
    reference = byte_level_tokenizer("llama-bpe")
    special = [(text, reference.token_to_id(text)) for text in ("<s>", "</s>")]
    framing = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    reference.post_processor = processors.Sequence([processors.ByteLevel(), framing])
    keys = gguf_keys(reference, "llama-bpe")
    for path in (
        write_folder(tmp_path, reference),
        write_gguf(tmp_path / "vocab.gguf", **keys, add_eos_token=True),
    ):
        for text in ("hello", "<s>hello", "<s>hello</s>"):
            ids = LatheTokenizer(path).encode(text, CONTROL | FRAME)
            assert ids == reference.encode("hello").ids


@pytest.mark.parametrize(
    ("markers", "layout"),
    [
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "{0}{before}{1}{after}{2}"),
        (["[PREFIX]", "[SUFFIX]"], "{1}{after}{0}{before}"),
    ],
)
def test_fill_in_the_middle(tmp_path, markers, layout):
    reference = byte_level_tokenizer("qwen2")
    with pytest.raises(LatheError, match="no fill-in-the-middle tokens"):
        LatheTokenizer(write_folder(tmp_path, reference)).infill("a", "b")
    reference.add_special_tokens(markers)
    ours = LatheTokenizer(write_folder(tmp_path, reference))
    prompt = layout.format(*markers, before="def f():\n  ", after="\nf()")
    assert ours.infill("def f():\n  ", "\nf()") == reference.encode(prompt).ids
    assert ours.infill(markers[1], "").count(reference.token_to_id(markers[1])) == 1


@pytest.mark.parametrize("bad", [b"\xff", b"\xe4\xbd", b"\xc0\x80", b"\xed\xa0\x80"])
def test_invalid_utf8_is_refused(tmp_path, bad):
    ours = LatheTokenizer(write_folder(tmp_path, byte_level_tokenizer("gpt-2")))
    with pytest.raises(LatheError, match=r"not valid UTF-8 .* offset 3"):
        ours.encode(b"abc" + bad)


def test_any_ids_decode_as_in_the_reference(tmp_path):
    reference = byte_level_tokenizer("gpt-2")
    ours = LatheTokenizer(write_folder(tmp_path, reference))
    ids = [token for first in range(256) for second in range(256) for token in (first, second)]
    assert ours.decode(ids) == reference.decode(ids)
    with pytest.raises(LatheError, match="no token 99999"):
        ours.decode([99999])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model", None, '"model" is missing'),
        ("model.type", "WordLevel", '"WordLevel" is not supported'),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.vocab", [], "model.vocab"),
        ("model.vocab", {"a": -1}, 'the id of "a"'),
        ("model.vocab", {"a": 2**40}, 'the id of "a"'),
        ("model.vocab", {"a": 0, "b": 0}, "two different tokens have the id 0"),
        ("model.vocab", {"a" * 5000: 0}, "the limit is 4096"),
        ("model.merges", ["ab"], "not two tokens"),
        ("model.merges", [["a", 1]], "a merge is neither"),
        ("model.merges", ["a nosuch"], "the vocabulary lacks"),
        ("added_tokens", [{"content": "x"}], 'the id of "x"'),
        ("normalizer", {"type": "Nmt"}, 'normalizer "Nmt"'),
        ("pre_tokenizer", {"type": "UnicodeScripts"}, 'pre-tokenizer "UnicodeScripts"'),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "(a"}}, "parenthesis"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "[a&&b]"}}, "classes"),
        ("decoder", {"type": "CTC"}, 'decoder "CTC"'),
        ("post_processor", {"type": "Other"}, 'post-processor "Other"'),
    ],
)
def test_bad_tokenizer_json(tmp_path, key, value, message):
    file = json.loads(byte_level_tokenizer("gpt-2").to_str())
    outer, _, inner = key.rpartition(".")
    (file[outer] if outer else file)[inner] = value
    with pytest.raises(LatheError, match=f"tokenizer.json: .*{message}"):
        LatheTokenizer(write_folder(tmp_path, file))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre": "qwen"}, 'pre-tokenizer "qwen" is not supported'),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"model": "rwkv"}, '"rwkv" is not supported'),
        ({"model": None}, "no tokenizer"),
        ({"model": "llama"}, "tokenizer.ggml.scores"),
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "tokenizer.ggml.token_type"),
        ({"merges": None}, "tokenizer.ggml.merges"),
    ],
)
def test_bad_gguf(tmp_path, change, message):
    keys = gguf_keys(byte_level_tokenizer("gpt-2"), "gpt-2") | change
    with pytest.raises(LatheError, match=message):
        LatheTokenizer(write_gguf(tmp_path / "vocab.gguf", **keys))


@pytest.mark.parametrize("stage", ["normalizer", "pre_tokenizer"])
def test_rules_cannot_swell_a_text_without_bound(tmp_path, stage):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    if stage == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace("a", "a" * 9)] * 24)
    else:
        tokenizer.pre_tokenizer = pre.Sequence([pre.ByteLevel(use_regex=False)] * 12)
    with pytest.raises(LatheError, match="over 64 times longer"):
        LatheTokenizer(write_folder(tmp_path, tokenizer)).encode("aé")


def test_missing_or_cut_tokenizer_json(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    save_file({"weight": numpy.zeros(1, numpy.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(LatheError, match="no tokenizer.json"):
        LatheTokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a"')
    with pytest.raises(LatheError, match="tokenizer.json"):
        LatheTokenizer(tmp_path)


def test_a_qwen_gguf_from_before_split_patterns_were_named(tmp_path):
    reference = byte_level_tokenizer("qwen2")
    path = write_gguf(tmp_path / "old.gguf", family="qwen2", **gguf_keys(reference, None))
    text = "It'S 12345:\n\n\n    (self) => e\u0301;\n"
    assert LatheTokenizer(path).encode(text) == reference.encode(text, add_special_tokens=False).ids


def test_a_template_cannot_make_a_huge_prompt_of_a_short_chat(tmp_path):
    template = "{{ messages[0].content * 5000 }}"
    folder = write_folder(tmp_path, byte_level_tokenizer("qwen2"), chat_template=template)
    ours = LatheTokenizer(folder)
    assert ours.decode(ours.chat([{"role": "user", "content": "a "}])) == "a " * 5000
    with pytest.raises(LatheError, match=r"makes 5000000 bytes.*16 times"):
        ours.chat([{"role": "user", "content": "a " * 500}])


def test_a_template_saved_as_utf_16_is_refused_and_not_cut(tmp_path):
    write_folder(tmp_path, byte_level_tokenizer("qwen2"))
    (tmp_path / "chat_template.jinja").write_bytes("Say {{ messages }}".encode("utf-16-le"))
    with pytest.raises(LatheError, match=r"chat_template\.jinja.*UTF-8"):
        LatheTokenizer(tmp_path)

"""Gemma's and Phi-3's tokenizers, and the tokens that end each family's replies."""

import ctypes
import io
import json
import struct

import gguf
import gguf_files
import pytest
import sentencepiece
from library import EVENT_TOKEN, Model
from test_chat_prompt import conversation, reference_ids
from test_convert import model_with
from test_tokenizer import CORPUS, NEWLINES, assert_same_ids, assert_same_text, sentencepiece_style
from text_support import (
    FRAME,
    LatheTokenizer,
    byte_level_tokenizer,
    gguf_keys,
    mixed_corpus,
    write_gguf,
)
from tiny_models import edit_json, make_model, save_model
from tokenizers import AddedToken, Tokenizer, models, normalizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

Type = gguf.TokenType
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
NAMED = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
TURN_MARKERS = ["<|turn>", "<turn|>", "<|think|>"]
# llama.cpp's converter marks these as plain added tokens, so that its server prints them.
PRINTED_MARKERS = ["<|channel>", "<channel|>", "<|tool_response>", "<tool_response|>", '<|"|>']


@pytest.fixture(scope="module")
def gemma_4():
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    first = [*NAMED, *TURN_MARKERS, *PRINTED_MARKERS, *BYTES]
    trainer = trainers.BpeTrainer(
        vocab_size=900, limit_alphabet=90, special_tokens=first, show_progress=False
    )
    trained.train_from_iterator([t.replace("\0", "") for t in mixed_corpus(markup=[])], trainer)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    markers = TURN_MARKERS + PRINTED_MARKERS
    return GemmaTokenizer(trained.get_vocab(), merges, extra_special_tokens=markers)


# Ollama's are as its llama/compat/llama-ollama-compat.cpp describes them.
GEMMA_4_FORMS = {
    "llama.cpp": {"model": "gemma4"},
    "ollama": {"model": "llama", "pre": "gemma4"},
    "ollama without pre": {"model": "llama"},
}


def save_gemma_4(reference, form, folder, template=None):
    reference.chat_template = template
    reference.save_pretrained(folder)
    if form == "folder":
        return folder
    kinds = dict.fromkeys(NAMED + TURN_MARKERS, Type.CONTROL)
    kinds |= dict.fromkeys(BYTES, Type.BYTE if form == "llama.cpp" else Type.NORMAL)
    kinds |= dict.fromkeys(PRINTED_MARKERS, Type.USER_DEFINED)
    tokens = reference.convert_ids_to_tokens(range(len(reference)))
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]
    return write_gguf(
        folder / "vocab.gguf",
        template,
        "gemma4",
        **GEMMA_4_FORMS[form],
        tokens=tokens,
        scores=[-1000.0] * len(tokens),
        token_type=[int(kinds.get(token, Type.NORMAL)) for token in tokens],
        merges=[" ".join(pair) for pair in merges],
        bos_token_id=reference.bos_token_id,
        eos_token_id=reference.eos_token_id,
        add_bos_token=False,
    )


@pytest.mark.parametrize("form", ["folder", *GEMMA_4_FORMS])
def test_gemma_4_ids(gemma_4, form, tmp_path):
    ours = LatheTokenizer(save_gemma_4(gemma_4, form, tmp_path))
    assert_same_ids(ours, gemma_4.backend_tokenizer)
    assert_same_text(ours, gemma_4.backend_tokenizer)
    if form != "folder":
        assert ours.encode("", FRAME) == [gemma_4.bos_token_id]


@pytest.mark.parametrize("form", ["folder", "llama.cpp"])
def test_gemma_4_chat(gemma_4, form, tmp_path, shared_data):
    template = (shared_data / "chat-templates" / "google-gemma-4-31B-it.jinja").read_text()
    ours = LatheTokenizer(save_gemma_4(gemma_4, form, tmp_path, template))
    messages = conversation("system: Be brief.", "user: Hi\n\n  you", "assistant: 你好", "user: Go")
    for thinks in (False, True):
        expected = reference_ids(gemma_4, messages, enable_thinking=thinks)
        assert ours.chat(messages, enable_thinking=thinks) == expected

    markers = set(gemma_4.convert_tokens_to_ids(TURN_MARKERS + PRINTED_MARKERS))
    plain, pasted = (
        [token for token in ours.chat(conversation(f"user: {text}")) if token in markers]
        for text in ("Hi", "".join(TURN_MARKERS + PRINTED_MARKERS))
    )
    assert pasted == plain


@pytest.mark.parametrize("add_space_prefix", [False, None], ids=["llama.cpp", "ollama"])
def test_gemma_3_gguf(tmp_path, add_space_prefix):
    """Runs of spaces and of newlines are whole symbols, which GGUF spells as they are typed."""
    turn_markers = ["<start_of_turn>", "<end_of_turn>"]
    symbols = [*turn_markers, "\n", "\n\n", "\n\n\n", "▁▁", "▁▁▁", "▁▁▁▁"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(mixed_corpus(markup=[])),
        model_writer=model,
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        user_defined_symbols=symbols,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        num_threads=1,
        minloglevel=2,
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = reference.id_to_piece(list(range(reference.vocab_size())))
    kinds = dict.fromkeys(symbols, Type.USER_DEFINED) | dict.fromkeys(BYTES, Type.BYTE)
    kinds |= dict.fromkeys([*pieces[:3], *turn_markers], Type.CONTROL)
    path = write_gguf(
        tmp_path / "vocab.gguf",
        family="gemma3",
        model="llama",
        tokens=[piece.replace("▁", " ") if piece in symbols else piece for piece in pieces],
        scores=[reference.get_score(i) for i in range(len(pieces))],
        token_type=[int(kinds.get(piece, Type.NORMAL)) for piece in pieces],
        add_space_prefix=add_space_prefix,
    )
    ours = LatheTokenizer(path)
    for text in (text.replace("▁", "_") for text in (*CORPUS, *NEWLINES)):
        assert ours.encode(text, FRAME) == reference.encode(text, add_bos=True), repr(text)

    # Like Ollama's, the file has no template.
    prompt = (
        "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHo<end_of_turn>\n"
        "<start_of_turn>user\nGo<end_of_turn>\n<start_of_turn>model\n"
    )
    messages = conversation("system: Be brief.", "user: Hi", "assistant: Ho", "user: Go ")
    assert ours.chat(messages) == reference.encode(prompt, add_bos=True)


PHI_3_MARKERS = ["<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]


def test_phi_3_chat(shared_data, tmp_path):
    """Its tokenizer is Llama 2's, and markers that take the white space after them."""
    fields = gguf.GGUFReader(shared_data / "vocab" / "ggml-vocab-llama-spm.gguf").fields
    count = 2000  # of the pieces, the commonest are enough
    pieces, scores, kinds = (
        fields[f"tokenizer.ggml.{key}"].contents(slice(count))
        for key in ("tokens", "scores", "token_type")
    )
    letters = sorted({c for piece in pieces[259:] for c in piece} - set(pieces))
    pieces, scores = pieces + letters, scores + [-1e6] * len(letters)
    ids = {piece: i for i, piece in enumerate(pieces)}
    merges = generate_merges(ids, dict(zip(pieces, scores, strict=True)))
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.add_special_tokens(
        [AddedToken(m, rstrip=m != "<|endoftext|>", normalized=False) for m in PHI_3_MARKERS]
    )
    template = (
        shared_data / "chat-templates" / "microsoft-Phi-3.5-mini-instruct.jinja"
    ).read_text()
    reference = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template
    )
    reference.save_pretrained(tmp_path / "folder")
    path = write_gguf(
        tmp_path / "vocab.gguf",
        template,
        "phi3",
        model="llama",
        tokens=pieces + PHI_3_MARKERS,
        scores=scores + [-1000.0] * len(PHI_3_MARKERS),
        token_type=kinds
        + [int(Type.NORMAL)] * len(letters)
        + [int(Type.CONTROL)] * len(PHI_3_MARKERS),
        add_bos_token=False,
    )
    messages = conversation("system: Be brief.", "user:  \n Hi there ", "assistant: Ho", "user: Go")
    for form in (tmp_path / "folder", path):
        assert LatheTokenizer(form).chat(messages) == reference_ids(reference, messages)


def test_phi_3_s_markers_still_take_spaces_after_conversion(lathe, tmp_path):
    reference = sentencepiece_style("normalizer")
    reference.add_special_tokens([AddedToken("<|user|>", rstrip=True, normalized=False)])
    saved = model_with(reference, tmp_path / "saved", "phi3")
    lathe("convert", saved, tmp_path / "model.gguf")
    lathe("convert", tmp_path / "model.gguf", tmp_path / "back")
    written = Tokenizer.from_file(str(tmp_path / "back" / "tokenizer.json"))
    text = "<s> a<|user|>\n Hi"
    assert written.encode(text, add_special_tokens=False).ids == reference.encode(text).ids


def test_ollamas_gpt_oss_splits_text_as_gpt_4o_does(tmp_path):
    reference = byte_level_tokenizer("gpt-4o")
    path = write_gguf(tmp_path / "vocab.gguf", family="gptoss", **gguf_keys(reference, "default"))
    assert_same_ids(LatheTokenizer(path), reference)


@pytest.mark.parametrize("pre", [None, "default"])
def test_early_llama_3_is_known_by_its_vocabulary(tmp_path, pre):
    """As in Ollama's llama/compat/llama-ollama-compat.cpp: by token 128009."""
    reference = byte_level_tokenizer("llama-bpe")
    keys = gguf_keys(reference, pre)
    spare = [f"<|reserved_{i}|>" for i in range(len(keys["tokens"]), 128009)]
    keys["tokens"] += [*spare, "<|eot_id|>"]
    keys["token_type"] += [int(Type.CONTROL)] * (len(spare) + 1)
    ours = LatheTokenizer(write_gguf(tmp_path / "vocab.gguf", **keys))
    assert_same_ids(ours, reference)
    assert ours.encode("", FRAME) == [keys["bos_token_id"]]


def reply_when_pushed_to(model, token):
    bias = ctypes.create_string_buffer(struct.pack("if", token, 100))
    request = model.request([5, 6], max_tokens=3, temperature=0)
    request.biases, request.bias_count = ctypes.addressof(bias), 1
    return [e.token for e in model.start("lathe_generate", request) if e.kind == EVENT_TOKEN]


@pytest.mark.parametrize(
    ("stops", "others"),
    [
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>", "<|channel|>"]),
        (["<end_of_turn>"], ["<start_of_turn>"]),
        (["<turn|>", "<|tool_response>"], ["<|turn>", "<channel|>", "<tool_call|>"]),
        (["<|end|>"], ["<|assistant|>"]),
    ],
    ids=["gpt-oss", "gemma-3", "gemma-4", "phi-3"],
)
def test_stops_that_the_files_do_not_declare(stops, others, tmp_path):
    sizes = {"vocab_size": 512 + len(stops + others), "hidden_size": 32, "intermediate_size": 32}
    extended = AutoTokenizer.from_pretrained(save_model(make_model("llama", **sizes), tmp_path))
    extended.add_tokens(stops + others, special_tokens=True)
    extended.save_pretrained(tmp_path)
    for path in (tmp_path, gguf_files.write_gguf(tmp_path, tmp_path / "model.gguf")):
        with Model(path) as model:
            for marker in stops + others:
                reply = reply_when_pushed_to(model, extended.convert_tokens_to_ids(marker))
                assert (len(reply) < 3) == (marker in stops), marker


def test_suppressed_tokens_are_never_generated(tmp_path):
    save_model(make_model("llama", hidden_size=32, intermediate_size=32), tmp_path)
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[40, 41, 99999])
    for path in (tmp_path, gguf_files.write_gguf(tmp_path, tmp_path / "model.gguf")):
        with Model(path) as model:
            assert 41 not in reply_when_pushed_to(model, 41)
            assert reply_when_pushed_to(model, 42) == [42] * 3

"""APR files through the commands: spellings, tokenizers, and files that must be refused."""

import json
import shutil
import struct

import pytest
from apr_files import APR_Q4, APR_Q8, Entry, apr_bytes, from_gguf, read_gguf, sealed, write_apr
from byte_models import CHATML, write_model
from mock_hub import mock_hub
from serving import serve, user
from tokenizers import Tokenizer

GREEDY = ["Hello", "--temperature", 0, "-n", 12, "--threads", 1]
MESSAGES = json.dumps({"messages": user("Hi"), "add_generation_prompt": True})
TEXT = 'It\'s  2024,\n\n"naïve" C:\\dir\t中文 😀 x[i] <b>1234567</b>'


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("apr") / "tiny.gguf")


@pytest.fixture(scope="module")
def answer(lathe, original):
    return lathe("run", original, *GREEDY).stdout


@pytest.fixture
def parts(original):
    return from_gguf(original)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny model.apr"


def test_every_command(lathe, original, answer, parts, path):
    write_apr(path, *parts, flags=0x0020, footer=False)
    assert lathe("run", path, *GREEDY).stdout == answer
    assert lathe("run", path.parent, *GREEDY).stdout == answer
    assert lathe("run", shutil.copy(path, path.with_name("blob")), *GREEDY).stdout == answer
    for command, text in [("tokenize", TEXT), ("template", MESSAGES)]:
        assert (
            lathe(command, path, stdin=text).stdout == lathe(command, original, stdin=text).stdout
        )
    ours, theirs = (json.loads(lathe("inspect", p, "--json").stdout) for p in [path, original])
    assert ours["format"] == "apr"
    for key in ["family", "parameters", "context", "types", "tensors", "has_chat_template"]:
        assert ours[key] == theirs[key]
    with serve(path) as server:
        body = {"messages": user("Hello"), "temperature": 0, "max_tokens": 12}
        reply = server.json("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        assert reply.strip() == answer.strip()


def test_pull_and_list(lathe, answer, parts, tmp_path, monkeypatch):
    template = parts[0].pop("chat_template")
    files = {"m-q4k.apr": apr_bytes(*parts), "chat_template.jinja": template.encode() + b"{#x#}"}
    with mock_hub() as hub:
        monkeypatch.setenv("LATHE_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "none"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub.publish("acme/one", files | {"README.md": b"unwanted"})
        hub.publish("acme/two", files | {"m-f16.apr": b"unwanted"})
        hub.publish("acme/both", files | {"m.gguf": b"unwanted"})
        assert "tags: q4k, f16" in lathe("pull", "acme/two", status=1).stderr
        for name in ["acme/one", "acme/two:q4k", "acme/both:m-q4k.apr"]:
            lathe("pull", name)
            assert name in lathe("list").stdout
            assert lathe("run", name, *GREEDY).stdout == answer
    stored = {file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert files["chat_template.jinja"] in stored
    assert b"unwanted" not in stored


SPELLINGS = {
    "hidden_size": ["hidden_dim", "d_model", "n_embd", "model.hidden_size"],
    "num_hidden_layers": ["num_layers", "n_layers", "n_layer", "model.num_layers"],
    "num_attention_heads": ["num_heads", "n_heads", "n_head", "model.num_heads"],
    "num_key_value_heads": ["num_kv_heads", "n_kv_heads", "n_kv_heads", "model.num_kv_heads"],
    "intermediate_size": ["intermediate_dim", "ffn_dim", "n_inner", "model.intermediate_size"],
    "max_position_embeddings": ["context_length", "max_seq_len", "n_ctx", "n_ctx"],
    "rms_norm_eps": ["layer_norm_eps", "norm_eps", "norm_eps", "model.rms_norm_eps"],
}


@pytest.mark.parametrize("choice", range(4))
def test_every_spelling_of_the_settings(lathe, original, parts, path, choice):
    metadata, entries = parts
    metadata["rms_norm_eps"] = 0.25
    for key, others in SPELLINGS.items():
        metadata[others[choice]], metadata[key] = metadata[key], None
    read = json.loads(lathe("inspect", write_apr(path, metadata, entries), "--json").stdout)
    expected = {key: value for key, value in read_gguf(original)[0].items() if "llama." in key}
    expected["llama.attention.layer_norm_rms_epsilon"] = 0.25
    assert read["metadata"].items() >= expected.items()


@pytest.mark.parametrize(
    "options",
    [{"indent": 2}, {"ensure_ascii": False, "separators": (",", ":")}, {"sort_keys": True}],
)
def test_any_layout_of_the_json(lathe, original, parts, path, options):
    decoys = {"a": {"tokenizer.merges": [1]}, "b": '"tokenizer.vocabulary": [', "c": "\\"}
    text = json.dumps(decoys | parts[0], **options).replace("\n", "\r\n")
    write_apr(path, b"\xef\xbb\xbf" + text.encode(), parts[1])
    assert (
        lathe("tokenize", path, stdin=TEXT).stdout == lathe("tokenize", original, stdin=TEXT).stdout
    )


def test_aprenders_copy_of_the_gguf_keys(lathe, original, answer, parts, path):
    kept = {key: {"t": "any", "v": value} for key, value in read_gguf(original)[0].items()}
    kept["tokenizer.ggml.tokens"] = {"t": "custom", "custom": "tokenizer.vocabulary"}
    arrays = {key: value for key, value in parts[0].items() if isinstance(value, list)}
    write_apr(path, arrays | {"gguf.kv": kept}, parts[1])
    assert lathe("run", path, *GREEDY).stdout == answer


# ---- Tokenizers as aprender imports them from safetensors ----


def imported_tokenizer(described):
    ids = described["model"]["vocab"] | {t["content"]: t["id"] for t in described["added_tokens"]}
    merges = [m if isinstance(m, str) else " ".join(m) for m in described["model"]["merges"]]
    vocabulary = {"tokenizer.vocabulary": sorted(ids, key=ids.get), "tokenizer.merges": merges}
    return vocabulary | {"tokenizer.model_type": "BPE"}


def test_a_known_vocabulary_needs_nothing_else(lathe, real_model, path):
    metadata = imported_tokenizer(json.loads((real_model / "tokenizer.json").read_text()))
    write_apr(path, metadata, {})
    text = f"<|im_start|>{TEXT}<repo_name>"
    expected = Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(text).ids
    assert json.loads(lathe("tokenize", path, stdin=text).stdout) == expected
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert lathe("template", path, stdin=MESSAGES).stdout == prompt
    path.with_name("tokenizer_config.json").write_text(json.dumps({"chat_template": "!" + CHATML}))
    assert lathe("template", path, stdin=MESSAGES).stdout == "!" + prompt


def test_only_tags_at_the_ends_of_a_vocabulary_are_special(lathe, path):
    pieces = ["<a>", *"<>as", "<s>", "Ġ", "<think>", "<unk>"]
    metadata = {"tokenizer.vocabulary": pieces, "tokenizer.merges": []}
    write_apr(path, metadata | {"tokenizer.pre_type": "qwen2"}, {})
    ids = json.loads(lathe("tokenize", path, stdin="<a><s><think>").stdout)
    assert [pieces[i] for i in ids] == ["<a>", *"<s>", "<think>"]


@pytest.mark.parametrize("scores", [None, [0.0] * 265 + [-3, -1.5e0, -2.0, -1e9]])
def test_sentencepiece_by_merges_or_scores(lathe, path, scores):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcde"]
    pieces += ["ab", "bc", "▁a", "de"]
    metadata = {"tokenizer.vocabulary": [*pieces, "<unk>"][: len(scores or pieces * 2)]}
    metadata |= {"tokenizer.merges": ["b c", "▁ a", "a b", "d e"], "tokenizer.scores": scores}
    ids = json.loads(lathe("tokenize", write_apr(path, metadata, {}), stdin="abcde\n</s>").stdout)
    assert [pieces[i] for i in ids] == ["▁a", "bc", "de", "<0x0A>", "</s>"]


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_pieces_past_the_basic_plane(lathe, path, ensure_ascii):
    """The low 16 bits of the second and third are those of a surrogate."""
    rare = "\U0001f600\U0002d800\U0001dfff"
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *rare]
    metadata = {"tokenizer.vocabulary": pieces, "tokenizer.scores": [0] * len(pieces)}
    write_apr(path, json.dumps(metadata, ensure_ascii=ensure_ascii).encode(), {})
    ids = json.loads(lathe("tokenize", path, stdin=rare).stdout)
    assert [pieces[i] for i in ids] == ["▁", *rare]


@pytest.mark.parametrize("name", ["tokenizer.json", "tiny model.tokenizer.json"])
@pytest.mark.parametrize("embedded", [False, True])
def test_a_tokenizer_beside_the_file(lathe, real_model, parts, path, name, embedded):
    del parts[0]["tokenizer.pre_type"]
    write_apr(path, parts[0] if embedded else {}, {})
    assert "there is no tokenizer.json" in lathe("tokenize", path, status=1).stderr
    shutil.copy(real_model / "tokenizer.json", path.with_name(name))
    expected = Tokenizer.from_file(str(path.with_name(name))).encode(TEXT).ids
    assert json.loads(lathe("tokenize", path, stdin=TEXT).stdout) == expected


# ---- Bad files ----


@pytest.fixture
def refuse(lathe, path):
    def run(data, *words):
        path.write_bytes(data)
        message = lathe("run", path, *GREEDY, status=1).stderr.splitlines()[-1]
        for word in [path.name, *words]:
            assert word in message

    return run


def patched(data, at, layout, value):
    return sealed(data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :])


@pytest.mark.parametrize(
    ("at", "layout", "value", "cause"),
    [
        (0, "4s", b"APRN", "APRN"),
        (0, "4s", b"APR1", "APR1"),
        (0, "4s", b"APR2", "APR2"),
        (0, "4s", b"\0\0\0\0", "not an APR file"),
        (4, "B", 1, "version 1.0"),
        (4, "B", 3, "version 3.0"),
        (6, "<H", 0x0401, "compressed with LZ4"),
        (6, "<H", 0x0402, "compressed with Zstandard"),
        (6, "<H", 0x0404, "encrypted"),
        (6, "<H", 0x0410, "one shard"),
        (6, "<H", 0x0800, "column-major"),
        (8, "<I", 1000, "tensor index is malformed"),
        (8, "<I", 2**32 - 1, "million tensors"),
        (12, "<Q", 2**64 - 1, "metadata leads past the end"),
        (12, "<Q", 0, "out of order"),
        (20, "<I", 2**32 - 1, "metadata leads past the end"),
        (24, "<Q", 2**40, "tensor index leads past the end"),
        (32, "<Q", 2**63, "tensor data leads past the end"),
        (32, "<Q", 64, "out of order"),
        (64, "c", b"[", "not a JSON object"),
    ],
)
def test_bad_header(refuse, parts, at, layout, value, cause):
    refuse(patched(apr_bytes(*parts), at, layout, value), cause)


def test_a_real_version_1_file(refuse, shared_data):
    refuse((shared_data.parent / "formats/apr-samples/mnist_784x2.apr").read_bytes(), "APRN")


@pytest.mark.parametrize("at", [8, 40, 50, -1000, -1])
def test_wrong_checksum(refuse, parts, at):
    data = bytearray(apr_bytes(*parts))
    data[at] ^= 1
    refuse(data, "checksum")


def test_the_checksum_of_a_file_in_several_pieces(lathe, refuse, answer, parts, path):
    parts[1]["v.unused"] = Entry(0, (9 << 20,), bytes(range(256)) * (36 << 12))
    data = bytearray(apr_bytes(*parts))
    path.write_bytes(data)
    assert lathe("run", path, *GREEDY[:-1], 2).stdout == answer
    data[20 << 20] ^= 1
    refuse(data, "checksum")


@pytest.mark.parametrize("length", [3, 40, 100, -100_000, -70])
def test_cut_short(refuse, parts, length):
    refuse(apr_bytes(*parts)[:length], "corrupt" if length == 3 else "truncated")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        (0, 2**62, "index is malformed"),
        (0, 65, "does not fit its shape"),
        (2, 2**30, "past the end"),
        (2, 2**64 - 64, "past the end"),
        (2, 8, "not aligned"),
        (2, 0, "overlap"),
        (3, 2**64 - 1, "past the end"),
    ],
)
def test_bad_entry(refuse, parts, field, value, cause):
    data, name = apr_bytes(*parts), b"blk.1.attn_q.weight"
    refuse(patched(data, data.index(name) + len(name) + 2 + 8 * field, "<Q", value), cause)


@pytest.mark.parametrize(
    ("code", "size", "cause"),
    [
        (3, 8 * 4096, "F64"),
        (4, 4 * 4096, "I32"),
        (6, 4096, "I8"),
        (7, 4096, "U8"),
        (15, 16 * 292, "Q8_K"),
        (14, 16 * 210, "not whole blocks"),
        (200, 4096, "unknown"),
        *((code, 4000, "does not fit") for code in [0, 5, 8, 12, APR_Q4, APR_Q8]),
    ],
)
def test_bad_type(refuse, parts, code, size, cause):
    parts[1]["blk.1.attn_q.weight"] = Entry(code, (64, 64), bytes(size))
    refuse(apr_bytes(*parts), "blk.1.attn_q.weight", cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": None}, "lacks architecture"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "wide"}, "positive"),
        ({"num_hidden_layers": 3}, "blk.2.attn_norm.weight is missing"),
        ({"architecture": "whisper"}, 'family "whisper"'),
        ({"architecture": "gemma3"}, "APR has no keys"),
        ({"tokenizer.vocabulary": ["a", 1]}, "tokenizer.vocabulary is not"),
        ({"tokenizer.scores": [1, "a"]}, "tokenizer.scores is not"),
        ({"tokenizer.token_type": [2**31]}, "tokenizer.token_type is not"),
    ],
)
def test_bad_metadata(refuse, parts, changes, cause):
    refuse(apr_bytes(parts[0] | changes, parts[1]), cause)


def test_realizars_dump_of_floats(refuse, parts):
    data = apr_bytes(*parts)
    refuse(patched(data, struct.unpack_from("<Q", data, 24)[0], "8s", b'[{"name"'), "dump")


def test_one_tensor_under_both_names(refuse, parts):
    parts[1]["lm_head.weight"] = parts[1]["output.weight"]
    refuse(apr_bytes(*parts), "output.weight appears twice")

"""APR files as the format's own tools write them, and a reader as strict as theirs."""

import json
import struct
import zlib
from typing import NamedTuple

import gguf
import numpy as np

APR_Q4, APR_Q8 = 128, 129
HEADER = struct.Struct("<4s2BHIQIQQI20x")


class Entry(NamedTuple):
    code: int
    shape: tuple
    data: bytes


def padded(data):
    return data + bytes(-len(data) % 64)


def sealed(data):
    """With the right checksum in its header."""
    return data[:40] + struct.pack("<I", zlib.crc32(data[:40] + data[44:64])) + data[44:]


def apr_bytes(metadata, entries, flags=0x0400, footer=True):
    text = metadata if isinstance(metadata, bytes) else json.dumps(metadata).encode()
    index, data = b"", bytearray()
    for name, (code, shape, stored) in sorted(entries.items()):
        index += struct.pack("<H", len(name)) + name.encode() + bytes([code, len(shape)])
        index += struct.pack(f"<{len(shape) + 2}Q", *shape, len(data), len(stored))
        data += padded(stored)
    index_at = 64 + len(padded(text))
    places = 64, len(text), index_at, index_at + len(padded(index))
    header = sealed(HEADER.pack(b"APR\0", 2, 0, flags, len(entries), *places, 0))
    whole = header + padded(text) + padded(index) + data
    return whole + struct.pack("<I", zlib.crc32(whole)) if footer else whole


def write_apr(path, *contents, **options):
    path.write_bytes(apr_bytes(*contents, **options))
    return path


def read_apr(path):
    """The metadata and the entries."""
    data = path.read_bytes()
    *start, count, text_at, text_size, at, data_at, _ = HEADER.unpack_from(data)
    assert start == [b"APR\0", 2, 0, 0x0400]
    assert data[:64] == sealed(data[:64])
    assert data[-4:] == struct.pack("<I", zlib.crc32(data[:-4]))
    assert at % 64 == data_at % 64 == (len(data) - 4) % 64 == 0
    entries = {}
    for _ in range(count):
        (length,) = struct.unpack_from("<H", data, at)
        name, code, rank = struct.unpack_from(f"<{length}sBB", data, at + 2)
        *shape, offset, size = struct.unpack_from(f"<{rank + 2}Q", data, at + 4 + length)
        assert offset % 64 == 0
        entries[name.decode()] = Entry(code, tuple(shape), data[data_at + offset :][:size])
        at += 20 + length + 8 * rank
    assert list(entries) == sorted(entries)
    return json.loads(data[text_at : text_at + text_size].decode()), entries


# ---- Types. Each function gives the entry, and the values that it stands for ----


def as_gguf_type(kind, values):
    stored = gguf.GGMLQuantizationType[kind]
    data = gguf.quantize(values, stored)
    return Entry(int(stored), values.shape, data.tobytes()), gguf.dequantize(data, stored)


def as_apr_q4(values, code=APR_Q4):
    groups = values.reshape(-1, 32)
    scales = (abs(groups).max(1, keepdims=True) / 7).astype(np.float16)
    steps = np.clip(np.round(groups / scales), -8, 7)
    nibbles = (steps + 8).astype(np.uint8)
    data = np.hstack([scales.view(np.uint8), nibbles[:, 0::2] | nibbles[:, 1::2] << 4])
    return Entry(code, values.shape, data.tobytes()), (steps * scales).reshape(values.shape)


def as_apr_q8(values, code=APR_Q8):
    scale = np.float32(abs(values).max() / 127)
    steps = np.round(values / scale).astype(np.int8)
    return Entry(code, values.shape, scale.tobytes() + steps.tobytes()), steps * scale


def as_random_q4_k(values, flat=False):
    """Random blocks, about as large as `values`. Even a row's padding is random."""
    rows = values.reshape(1, -1) if flat else values
    generator = np.random.default_rng(zlib.crc32(values.tobytes()))
    blocks = generator.integers(256, size=(len(rows), -(-rows.shape[1] // 256), 144), dtype="u1")
    scales = values.std() / 300 * generator.uniform(0.5, 1.5, (*blocks.shape[:2], 1)) * [1, 7.5]
    blocks[..., :4] = scales.astype(np.float16).view(np.uint8)
    decoded = gguf.dequantize(blocks.reshape(len(rows), -1), gguf.GGMLQuantizationType.Q4_K)
    entry = Entry(12, values.shape, blocks.tobytes())
    return entry, decoded[:, : rows.shape[1]].reshape(values.shape)


# ---- From GGUF, as realizar's converter does it ----

SETTINGS = {
    "hidden_size": "{}.embedding_length",
    "num_hidden_layers": "{}.block_count",
    "num_attention_heads": "{}.attention.head_count",
    "num_key_value_heads": "{}.attention.head_count_kv",
    "intermediate_size": "{}.feed_forward_length",
    "max_position_embeddings": "{}.context_length",
    "rope_theta": "{}.rope.freq_base",
    "rms_norm_eps": "{}.attention.layer_norm_rms_epsilon",
    "num_experts": "{}.expert_count",
    "num_experts_per_tok": "{}.expert_used_count",
    "moe_intermediate_size": "{}.expert_feed_forward_length",
    "architecture": "general.architecture",
    "chat_template": "tokenizer.chat_template",
    "tokenizer.vocabulary": "tokenizer.ggml.tokens",
    "tokenizer.pre_type": "tokenizer.ggml.pre",
} | {
    f"tokenizer.{key}": f"tokenizer.ggml.{key}"
    for key in ["model", "merges", "scores", "token_type", "bos_token_id", "eos_token_id"]
}


def read_gguf(path):
    """Its keys and its tensors."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    return keys, {
        t.name: Entry(int(t.tensor_type), tuple(t.shape[::-1].tolist()), t.data.tobytes())
        for t in reader.tensors
    }


def from_gguf(path):
    keys, entries = read_gguf(path)
    names = {apr: key.format(keys["general.architecture"]) for apr, key in SETTINGS.items()}
    return {apr: keys[key] for apr, key in names.items() if key in keys}, entries

"""Tiny GGUF models for the server's tests, whose tokens are nearly all single bytes."""

import math
import os

import gguf
import numpy as np
from conftest import finish_gguf

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# A token below 256 is that byte. Then come the control tokens, then a few longer pieces.
CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>"]
CONTROLS += ["<|fim_middle|>"]
BOS, TURN_START, TURN_END, FIM_PREFIX, FIM_SUFFIX, FIM_MIDDLE = range(256, 262)
PIECES = [b" 4", b", 5", b", ", b" 7", b", 8", b"\x00\x00"]
VOCABULARY = [bytes([byte]) for byte in range(256)] + [c.encode() for c in CONTROLS] + PIECES

# What the scripted model says to any prompt, a token an item.
SCRIPT = [b" 4", b", 5", b", ", b"6", b",", b" 7", b", 8"]
SCRIPT += [bytes([byte]) for byte in "😀中".encode()] + [b"<|im_end|>"]
SCRIPT_TEXT = " 4, 5, 6, 7, 8😀中"
WIDTH = 64


def spell(piece):
    """Bytes in the alphabet of byte-level BPE."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in plain]
    return "".join(chr(byte if byte in plain else 256 + moved.index(byte)) for byte in piece)


def tiny_weights(seed, scripted, vocabulary_size):
    """A random model prefers printable ASCII. A scripted one maps each token to the next."""
    generator = np.random.default_rng(seed)

    def normal(rows, scale):
        return generator.normal(0, scale, (rows, WIDTH)).astype(np.float32)

    embedding, head = normal(vocabulary_size, 1), normal(vocabulary_size, 0.4)
    head[:32] = head[127:] = 0
    if scripted:
        embedding[:], head[:] = np.eye(WIDTH)[0], 0
        for place, piece in enumerate(SCRIPT):
            head[VOCABULARY.index(piece), place] = 10
            embedding[VOCABULARY.index(piece)] = np.eye(WIDTH)[(place + 1) % len(SCRIPT)]
    weights = {"token_embd": embedding, "output": head, "output_norm": np.ones(WIDTH, np.float32)}
    for layer in range(2):
        for name in ["attn_norm", "ffn_norm"]:
            weights[f"blk.{layer}.{name}"] = np.ones(WIDTH, np.float32)
        for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
            weights[f"blk.{layer}.{name}"] = normal(WIDTH, 0 if scripted else 0.2)
    return weights


def start_model(
    path,
    template=CHATML,
    add_bos=False,
    context=65536,
    pooling=None,
    controls=(),
    added=(),
    eos="<|im_end|>",
    layers=2,
    feed_forward=WIDTH,
):
    """A writer that lacks only the weights, and the vocabulary's size. `controls` are more control
    tokens, and `added` are tokens such as <think>, which are text."""
    kinds = gguf.TokenType
    tokens = {spell(piece): kinds.NORMAL for piece in VOCABULARY}
    tokens |= dict.fromkeys([*CONTROLS, *controls], kinds.CONTROL)
    tokens |= dict.fromkeys(added, kinds.USER_DEFINED)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_merges([spell(b"\0") + " " + spell(b"\0")])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(list(tokens).index(eos))
    writer.add_add_bos_token(add_bos)
    writer.add_chat_template(template)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling])
    return writer, len(tokens)


def write_model(path, seed=0, scripted=False, **settings):
    writer, vocabulary_size = start_model(path, **settings)
    for name, values in tiny_weights(seed, scripted, vocabulary_size).items():
        writer.add_tensor(f"{name}.weight", values)
    finish_gguf(writer)
    return path


def write_hollow_model(path, least_bytes):
    """A model of zeros that takes no room on disk."""
    inner = 2**20
    layers = least_bytes // (3 * inner * WIDTH * 4) + 1
    writer, vocabulary_size = start_model(path, layers=layers, feed_forward=inner)
    shapes = {"token_embd": (vocabulary_size, WIDTH), "output_norm": (WIDTH,)}
    block = dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,))
    block |= dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    block |= {"ffn_gate": (inner, WIDTH), "ffn_up": (inner, WIDTH), "ffn_down": (WIDTH, inner)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), 4 * math.prod(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    os.truncate(path, header + 4 * sum(map(math.prod, shapes.values())))
    return path

#!/usr/bin/env python3
"""Write a quantised safetensors folder with a real model's shape, but random weights.

The sibling of synth_gguf.py, for its dense shapes. "mlx" is 4 bits in groups of 64, as mlx-lm
writes by default. The others leave the embeddings and the head in 16 bits, as their tools do.
Needs `gguf`, `numpy`, `safetensors` and `tokenizers`.

    synth_folder.py qwen2.5-1.5b mlx out
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from synth_gguf import CHAT_TEMPLATE, SHAPES, Shape, rng
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Parts = dict[str, np.ndarray]
CODE_DEVIATION = 4.6  # of uniform 4-bit codes
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}


def words(rows: int, columns: int) -> np.ndarray:
    return rng.bit_generator.random_raw(rows * columns // 2).view(np.int32).reshape(rows, -1)


def floats(rows: int, columns: int) -> Parts:
    codes = words(rows, columns // 4).view(np.int8)
    return {"weight": codes.astype(np.float16) * np.float16(columns**-0.5 / 74)}


def mlx(rows: int, columns: int) -> Parts:
    scales = np.full((rows, columns // 64), columns**-0.5 / CODE_DEVIATION, np.float16)
    codes = words(rows, columns // 8).view(np.uint32)
    return {"weight": codes, "scales": scales, "biases": scales * np.float16(-7.5)}


def groups(rows: int, columns: int, zeros: int) -> Parts:
    """Scales have either sign, or the codes' mean would add up along a row."""
    signs = rng.choice([-1, 1], (columns // 128, rows))
    scales = (signs * columns**-0.5 / CODE_DEVIATION).astype(np.float16)
    return {"scales": scales, "qzeros": np.full((len(scales), rows // 8), zeros, np.int32)}


def awq(rows: int, columns: int) -> Parts:
    return {"qweight": words(columns, rows // 8)} | groups(rows, columns, 0x77777777)


def gptq(rows: int, columns: int) -> Parts:
    return {"qweight": words(columns // 8, rows)} | groups(rows, columns, 0x66666666)


def gptq_act_order(rows: int, columns: int) -> Parts:
    order = np.random.default_rng(columns).permutation(columns)
    return gptq(rows, columns) | {"g_idx": (order // 128).astype(np.int32)}


METHODS: dict[str, tuple[Callable[[int, int], Parts], dict[str, object]]] = {
    "mlx": (mlx, {"group_size": 64, "bits": 4}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}),
    "gptq": (gptq, GPTQ),
    "gptq-act-order": (gptq_act_order, GPTQ | {"desc_act": True}),
}


def make_tensors(s: Shape, quantised: Callable[[int, int], Parts]) -> Parts:
    table = mlx if quantised is mlx else floats
    modules = {name: table(s.vocab, s.hidden) for name in ("model.embed_tokens", "lm_head")}
    modules["model.norm"] = norm = {"weight": np.ones(s.hidden, np.float16)}
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    for layer in (f"model.layers.{i}" for i in range(s.layers)):
        modules[f"{layer}.input_layernorm"] = modules[f"{layer}.post_attention_layernorm"] = norm
        for role, rows in (("q", q), ("k", kv), ("v", kv)):
            bias = {"bias": np.zeros(rows, np.float16)} if s.arch == "qwen2" else {}
            modules[f"{layer}.self_attn.{role}_proj"] = quantised(rows, s.hidden) | bias
        modules[f"{layer}.self_attn.o_proj"] = quantised(s.hidden, q)
        modules[f"{layer}.mlp.gate_proj"] = quantised(s.ffn, s.hidden)
        modules[f"{layer}.mlp.up_proj"] = quantised(s.ffn, s.hidden)
        modules[f"{layer}.mlp.down_proj"] = quantised(s.hidden, s.ffn)
    return {f"{name}.{end}": part for name in modules for end, part in modules[name].items()}


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level BPE: 256 bytes, one merge, filler words, three control tokens."""
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokens += [f"\u0120w{i}" for i in range(size - len(tokens) - len(control))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(control)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": control[-1], "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main() -> None:
    dense = [name for name, shape in SHAPES.items() if shape.arch in ("llama", "qwen2")]
    if len(sys.argv) != 4 or sys.argv[1] not in dense or sys.argv[2] not in METHODS:
        sys.exit(f"usage: synth_folder.py {{{'|'.join(dense)}}} {{{'|'.join(METHODS)}}} FOLDER")
    s, (quantised, settings), folder = SHAPES[sys.argv[1]], METHODS[sys.argv[2]], Path(sys.argv[3])
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": s.arch,
        "num_hidden_layers": s.layers,
        "hidden_size": s.hidden,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "intermediate_size": s.ffn,
        "vocab_size": s.vocab,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "quantization" if quantised is mlx else "quantization_config": settings,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder, s.vocab)
    save_file(make_tensors(s, quantised), folder / "model.safetensors")


if __name__ == "__main__":
    main()

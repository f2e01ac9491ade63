"""Writing a Hugging Face folder as GGUF, the way published files are, and running llama.cpp."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from library import Floats
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


def add_settings(writer: gguf.GGUFWriter, config: Any, head_size: int) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def add_rotary(writer: gguf.GGUFWriter, config: Any, head_size: int) -> None:
    rotary = config.rope_parameters
    writer.add_rope_freq_base(rotary["rope_theta"])
    if rotary["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary["rope_type"]))
        writer.add_rope_scaling_factor(rotary["factor"])
    if rotary["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rotary["original_max_position_embeddings"])
    if rotary["rope_type"] == "llama3":
        plain = rotary["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, pattern: str) -> None:
    described = json.loads((folder / "tokenizer.json").read_text())
    ids = described["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in described["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pattern)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def interleave_halves(rows: Floats, head_size: int) -> Floats:
    """Puts rows i and i + head_size / 2 of each head side by side, as Llama GGUFs have them."""
    order = np.arange(len(rows)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


def write_gguf(folder: Path, path: Path, kind: str = "F32", pattern: str = "gpt-2") -> Path:
    """`kind` is the matrices' type; `pattern` names the tokenizer's split pattern."""
    config = AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES[config.model_type]
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    add_settings(writer, config, head_size)
    add_rotary(writer, config, head_size)
    add_tokenizer(writer, folder, pattern)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if architecture == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name):
            values = interleave_halves(values, head_size)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert renamed
        writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run_tool(program: Path, *arguments: object) -> None:
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]


def quantise(llama_cpp: Path, source: Path, kind: str, *flags: str) -> Path:
    path = source.with_name(f"{source.stem}-{kind}.gguf")
    run_tool(llama_cpp / "llama-quantize", *flags, source, path, kind, 2)
    return path


def llama_cpp_logits(llama_cpp: Path, path: Path, text: str) -> tuple[list[int], Floats]:
    """The tokens of `text`, and the logits at each, from llama.cpp's own CPU kernels."""
    results = path.with_suffix(".results")
    # From 32 tokens a step, a build with BLAS would hand the products to it instead.
    options = "--ctx-size 2048 --threads 1 --ubatch-size 28 --fit off --device none"
    run_tool(llama_cpp / "llama-results", "-m", path, "-p", text, "-o", results, *options.split())
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    results.unlink()
    tokens = tensors["tokens"].ravel().tolist()
    return tokens, tensors["logits"].reshape(len(tokens), -1)

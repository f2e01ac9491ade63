"""Writing a Hugging Face folder as GGUF, the way published files are, and running llama.cpp."""

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from conftest import finish_gguf
from library import Floats
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Arch = gguf.MODEL_ARCH
ARCHITECTURES = {
    "llama": Arch.LLAMA,
    "mistral": Arch.LLAMA,
    "mixtral": Arch.LLAMA,
    "qwen2": Arch.QWEN2,
    "qwen3": Arch.QWEN3,
    "qwen3_moe": Arch.QWEN3MOE,
    "qwen3_5_text": Arch.QWEN35,
    "qwen3_5_moe_text": Arch.QWEN35MOE,
    "gemma3_text": Arch.GEMMA3,
    "gemma4_text": Arch.GEMMA4,
    "gemma4_unified_text": Arch.GEMMA4,
    "gpt_oss": Arch.GPT_OSS,
    "phi3": Arch.PHI3,
    "granite": Arch.GRANITE,
    "granitemoe": Arch.GRANITE_MOE,
    "granitemoeshared": Arch.GRANITE_MOE,
    "granitemoehybrid": Arch.GRANITE_MOE,
    "smollm3": Arch.SMOLLM3,
    "ministral3": Arch.MISTRAL3,
    "gemma": Arch.GEMMA,
    "gemma2": Arch.GEMMA2,
    "qwen3_next": Arch.QWEN3NEXT,
    "nemotron_h": Arch.NEMOTRON_H,
    "lfm2": Arch.LFM2,
    "lfm2_moe": Arch.LFM2MOE,
}
ADJACENT_PAIRS = {Arch.LLAMA, Arch.GRANITE, Arch.GRANITE_MOE, Arch.SMOLLM3, Arch.MISTRAL3}
MAMBAS = {Arch.GRANITE_HYBRID, Arch.NEMOTRON_H, Arch.NEMOTRON_H_MOE}
ADJACENT_PAIRS |= MAMBAS
HYBRIDS = MAMBAS | {Arch.LFM2, Arch.LFM2MOE}
GAINS_LESS_ONE = {Arch.GEMMA, Arch.GEMMA2, Arch.GEMMA3, Arch.QWEN35, Arch.QWEN35MOE, Arch.QWEN3NEXT}
# config.json's key, and the writer's method for it.
PLAIN_SETTINGS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "head_count",
    "rms_norm_eps": "layer_norm_rms_eps",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
}


def architecture_of(config: Any) -> Arch:
    if config.model_type == "granitemoehybrid" and "linear_attention" in config.layer_types:
        return Arch.GRANITE_HYBRID
    if config.model_type == "nemotron_h" and "moe" in config.layer_types:
        return Arch.NEMOTRON_H_MOE
    is_dense_granite = config.model_type == "granitemoehybrid" and not config.num_local_experts
    return Arch.GRANITE if is_dense_granite else ARCHITECTURES[config.model_type]


def add_gemma_4_layers(writer: gguf.GGUFWriter, config: Any) -> None:
    layers = list(config.per_layer_config)
    full, sliding = layers[-1].head_dim, layers[0].head_dim
    first_doubled = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
    widths = [config.intermediate_size << (i >= first_doubled) for i in range(len(layers))]
    writer.add_feed_forward_length(widths if config.use_double_wide_mlp else widths[0])
    writer.add_sliding_window_pattern([kind != "full_attention" for kind in config.layer_types])
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    for name in ["key_length", "value_length", "rope_dimension_count"]:
        getattr(writer, f"add_{name}")(full)
        getattr(writer, f"add_{name}_swa")(sliding)
    share = config.rope_parameters["full_attention"]["partial_rotary_factor"]
    turns = np.arange(full // 2) < share * full / 2
    writer.add_tensor("rope_freqs.weight", np.where(turns, 1, 1e30).astype(np.float32))


def head_size_of(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def add_plain_settings(writer: gguf.GGUFWriter, stated: dict[str, Any]) -> None:
    for key, method in PLAIN_SETTINGS.items():
        if stated.get(key) is not None:
            getattr(writer, f"add_{method}")(stated[key])


def add_settings(writer: gguf.GGUFWriter, config: Any, architecture: Arch) -> None:
    stated = config.to_dict()
    add_plain_settings(writer, stated)
    if architecture == Arch.MISTRAL3:
        writer.add_rope_scaling_yarn_log_mul(config.rope_parameters["mscale_all_dim"])
        writer.add_attn_temperature_scale(config.rope_parameters["llama_4_scaling_beta"])
    if architecture in (Arch.GEMMA2, Arch.GEMMA3, Arch.GEMMA4, Arch.GPT_OSS):
        writer.add_sliding_window(config.sliding_window)
    if architecture == Arch.PHI3:
        share = config.rope_parameters["partial_rotary_factor"]
        writer.add_rope_dimension_count(int(head_size_of(config) * share))
        writer.add_sliding_window(config.sliding_window or 0)
    if architecture == Arch.GEMMA4:
        add_gemma_4_layers(writer, config)
        return
    if architecture != Arch.QWEN35MOE:
        shared = stated.get("shared_intermediate_size") if architecture == Arch.GRANITE else 0
        writer.add_feed_forward_length(shared or config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size_of(config))
    writer.add_value_length(head_size_of(config))
    if architecture == Arch.GPT_OSS:
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if architecture in (Arch.QWEN35, Arch.QWEN35MOE, Arch.QWEN3NEXT):
        rotary = config.rope_parameters
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_count(int(config.head_dim * rotary["partial_rotary_factor"]))
    if architecture in (Arch.QWEN35, Arch.QWEN35MOE):
        writer.add_rope_dimension_sections([*rotary["mrope_section"], 0])


def add_mamba(
    writer: gguf.GGUFWriter, taps: int, state: int, groups: int, heads: int, size: int
) -> None:
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_state_size(state)
    writer.add_ssm_group_count(groups)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * size)
    writer.add_rope_scaling_finetuned(False)


def add_nemotron(writer: gguf.GGUFWriter, c: Any) -> None:
    add_mamba(
        writer, c.conv_kernel, c.ssm_state_size, c.n_groups, c.mamba_num_heads, c.mamba_head_dim
    )
    writer.add_layer_norm_eps(c.layer_norm_epsilon)
    writer.add_layer_norm_rms_eps(c.layer_norm_epsilon)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    widths = {"mlp": c.intermediate_size, "moe": c.moe_intermediate_size}
    writer.add_feed_forward_length([widths.get(kind, 0) for kind in c.layer_types])
    if "moe" not in c.layer_types:
        return
    writer.add_expert_count(c.n_routed_experts)
    writer.add_expert_used_count(c.num_experts_per_tok)
    writer.add_expert_feed_forward_length(c.moe_intermediate_size)
    writer.add_expert_shared_feed_forward_length(c.moe_shared_expert_intermediate_size)
    writer.add_expert_weights_norm(c.norm_topk_prob)
    writer.add_expert_weights_scale(c.routed_scaling_factor)
    writer.add_expert_group_count(c.n_group)
    if c.moe_latent_size:
        writer.add_moe_latent_size(c.moe_latent_size)


def add_lfm2(writer: gguf.GGUFWriter, c: Any) -> None:
    writer.add_shortconv_l_cache(c.conv_L_cache)
    writer.add_layer_norm_rms_eps(c.norm_eps)
    writer.add_rope_freq_base(c.rope_parameters["rope_theta"])
    width = c.intermediate_size
    if c.model_type == "lfm2":
        width = -(-(2 * width // 3) // c.block_multiple_of) * c.block_multiple_of
    else:
        writer.add_leading_dense_block_count(c.num_dense_layers)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_feed_forward_length(width)


def add_hybrid_settings(writer: gguf.GGUFWriter, c: Any) -> None:
    """After llama.cpp's conversion/granite.py, nemotron.py and lfm2.py."""
    stated = c.to_dict() | {"num_hidden_layers": c.num_hidden_layers}
    if c.model_type != "granitemoehybrid":
        del stated["rms_norm_eps"]
    if c.model_type == "nemotron_h":
        del stated["num_experts_per_tok"], stated["moe_intermediate_size"]
    add_plain_settings(writer, stated)
    writer.add_head_count_kv(
        [c.num_key_value_heads * (kind == "full_attention") for kind in c.layer_types]
    )
    if c.model_type == "granitemoehybrid":
        add_mamba(
            writer,
            c.mamba_d_conv,
            c.mamba_d_state,
            c.mamba_n_groups,
            c.mamba_n_heads,
            c.mamba_d_head,
        )
        writer.add_feed_forward_length(c.intermediate_size)
    else:
        (add_nemotron if c.model_type == "nemotron_h" else add_lfm2)(writer, c)


def add_rotary(writer: gguf.GGUFWriter, config: Any) -> None:
    rotary = config.rope_parameters
    if "full_attention" in rotary:
        writer.add_rope_freq_base_swa(rotary["sliding_attention"]["rope_theta"])
        rotary = rotary["full_attention"]
    writer.add_rope_freq_base(rotary["rope_theta"])
    if rotary["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary["rope_type"]))
        writer.add_rope_scaling_factor(rotary["factor"])
    if rotary["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
        for reach in ("long", "short"):
            factors = np.array(rotary[f"{reach}_factor"], np.float32)
            writer.add_tensor(f"rope_factors_{reach}.weight", factors)
    if rotary["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rotary["original_max_position_embeddings"])
    if rotary["rope_type"] == "llama3":
        head_size = head_size_of(config)
        plain = rotary["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, pattern: str) -> None:
    described = json.loads((folder / "tokenizer.json").read_text())
    control = {token["content"]: token["id"] for token in described["added_tokens"]}
    ids = described["model"]["vocab"] | control
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pattern)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_add_bos_token(False)
    generation = folder / "generation_config.json"
    if generation.exists() and (
        banned := json.loads(generation.read_text()).get("suppress_tokens")
    ):
        writer.add_array("tokenizer.ggml.suppress_tokens", banned)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def interleave_halves(rows: Floats, head_size: int) -> Floats:
    """Puts rows i and i + head_size / 2 of each head side by side, as Llama GGUFs have them."""
    order = np.arange(len(rows)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


def stack_experts(tensors: dict[str, Floats]) -> dict[str, Floats]:
    """Joins the tensors of single experts into one for each role."""
    stacks = defaultdict(list)
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        stacks[re.sub(r"(?<=experts\.)\d+\.", "", name)].append(tensors[name])
    return {name: tensors[name] if name in tensors else np.stack(stacks[name]) for name in stacks}


def delta_net_tensor(config: Any, name: str, values: Floats) -> tuple[str, Floats]:
    """Value heads go in an order that cycles through the key heads."""
    heads = np.arange(config.linear_num_value_heads).reshape(config.linear_num_key_heads, -1).T
    size = config.linear_value_head_dim
    columns = (heads.reshape(-1, 1) * size + np.arange(size)).ravel()
    if "out_proj" in name:
        return name, values[:, columns]
    if ".norm." in name:
        return name, values
    order = heads.ravel() if len(values) == heads.size else columns
    values = np.concatenate([values[: -len(order)], values[-len(order) :][order]]).squeeze()
    if name.endswith("A_log"):
        return name, -np.exp(values)
    return name.replace("dt_bias", "dt_proj.bias"), values


def qwen3_next_tensor(config: Any, name: str, values: Floats) -> Iterator[tuple[str, Floats]]:
    """The rows that each key head has of one matrix are sorted into two."""
    if "qkvz" in name:
        by_head = values.reshape(config.linear_num_key_heads, -1, config.hidden_size)
        keys = config.linear_key_head_dim
        parts = np.split(by_head, [keys, 2 * keys, by_head.shape[1] // 2 + keys], axis=1)
        *qkv, gates = (part.reshape(-1, config.hidden_size) for part in parts)
        layer = name.split(".")[2]
        yield f"blk.{layer}.attn_qkv.weight", np.concatenate(qkv)
        yield f"blk.{layer}.attn_gate.weight", gates
    elif name.endswith("A_log"):
        yield name, -np.exp(values)
    else:
        yield name.replace("dt_bias", "dt_proj.bias"), values.squeeze()


def hybrid_tensor(config: Any, name: str, values: Floats) -> tuple[str, Floats]:
    if name.endswith(".A_log"):
        return name, -np.exp(values)[:, None]
    if name.endswith(".D"):
        return name, values[:, None]
    if name.endswith(("mamba.norm.weight", "mixer.norm.weight")):
        groups = config.n_groups if "mixer" in name else config.mamba_n_groups
        return name, values.reshape(groups, -1)
    if found := re.search(r"(\d+)\.mixer\.experts\.(\w+)_proj", name):
        return "blk.{}.ffn_{}_exps.weight".format(*found.groups()), values
    if found := re.search(r"(\d+)\..*(expert_bias|e_score_correction_bias)", name):
        return f"blk.{found[1]}.exp_probs_b.bias", values
    if "feed_forward.experts" in name:
        name = name.removeprefix("model.")
    return name.replace("dt_bias", "dt_proj.bias"), values.squeeze()


def granite_feed_forward(config: Any, name: str, values: Floats) -> Iterator[tuple[str, Floats]]:
    ending = "_exps" if values.ndim == 3 else "_shexp" if config.num_local_experts else ""
    roles = ["gate", "up"] if "input_linear" in name else ["down"]
    for role, part in zip(roles, np.split(values, len(roles), axis=-2), strict=True):
        yield f"blk.{name.split('.')[2]}.ffn_{role}{ending}.weight", part


def gpt_oss_experts(name: str, values: Floats) -> Iterator[tuple[str, Floats]]:
    """Matrices are turned to have a row for each output, and gate and up rows are parted."""
    if name.endswith("_bias"):
        name = name.replace("_bias", ".bias")
    else:
        name, values = name + ".weight", values.swapaxes(1, 2)
    if "gate_up" in name:
        yield name.replace("gate_up", "gate"), values[:, 0::2]
        yield name.replace("gate_up", "up"), values[:, 1::2]
    else:
        yield name, values


def converted(config: Any, name: str, values: Floats) -> Iterator[tuple[str, Floats]]:
    """A tensor as GGUF holds it, under a name that the gguf package's table knows."""
    architecture = architecture_of(config)
    if architecture == Arch.GPT_OSS and ".experts." in name:
        yield from gpt_oss_experts(name, values)
    elif "put_linear" in name:
        yield from granite_feed_forward(config, name, values)
    elif "linear_attn" in name and architecture == Arch.QWEN3NEXT:
        yield from qwen3_next_tensor(config, name, values)
    elif "linear_attn" in name:
        yield delta_net_tensor(config, name, values)
    elif architecture in ADJACENT_PAIRS and (".q_proj." in name or ".k_proj." in name):
        yield name, interleave_halves(values, head_size_of(config))
    elif architecture in HYBRIDS:
        yield hybrid_tensor(config, name, values)
    elif architecture in GAINS_LESS_ONE and "norm" in name:
        yield name, values + 1
    elif name.endswith("shared_expert_gate.weight"):
        yield name, values.ravel()
    elif name.endswith("router.scale"):
        yield name.replace("router", "router.proj"), values
    elif name.endswith("per_expert_scale"):
        yield name.replace("router.per_expert_scale", "experts.down_proj.scale"), values
    else:
        yield name if name.endswith((".weight", ".bias")) else name + ".weight", values


def add_tensors(
    writer: gguf.GGUFWriter, config: Any, folder: Path, kind: str, expert_kind: str
) -> None:
    names = gguf.get_tensor_name_map(architecture_of(config), config.num_hidden_layers)
    saved = {name: t.float().numpy() for name, t in load_file(folder / "model.safetensors").items()}
    for original in stack_experts(saved).items():
        for name, values in converted(config, *original):
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))
            assert renamed, name
            stays_wide = values.ndim == 1 or re.search(
                r"bias|ffn_gate_inp|conv1d|conv\.conv|ssm_(a|d|norm)\b", renamed
            )
            chosen = "F32" if stays_wide else expert_kind if values.ndim == 3 else kind
            stored = gguf.GGMLQuantizationType[chosen]
            data = gguf.quantize(np.ascontiguousarray(values), stored)
            writer.add_tensor(renamed, data, raw_dtype=stored)


def write_gguf(
    folder: Path, path: Path, kind: str = "F32", pattern: str = "gpt-2", expert_kind: str = ""
) -> Path:
    """`kind` is the matrices' type; `pattern` names the tokenizer's split pattern."""
    config = AutoConfig.from_pretrained(folder)
    architecture = architecture_of(config)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    if architecture in HYBRIDS:
        add_hybrid_settings(writer, config)
    else:
        add_settings(writer, config, architecture)
        add_rotary(writer, config)
    add_tokenizer(writer, folder, pattern)
    add_tensors(writer, config, folder, kind, expert_kind or kind)
    finish_gguf(writer)
    return path


def rewrite_gguf(source: Path, path: Path, change: Any) -> Path:
    """A copy of an F32 file, whose tensors by name `change` has edited.

    It may make one a pair of bytes and their type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    change(tensors)
    for name, values in tensors.items():
        data, kind = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    finish_gguf(writer)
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

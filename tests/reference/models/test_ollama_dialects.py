"""GGUF files as Ollama's converter writes them, or once did. How they differ from llama.cpp's is
taken from Ollama's convert/convert_*.go and llama/compat/llama-ollama-compat.cpp."""

import gguf
import numpy as np
import pytest
import torch
from conftest import finish_gguf, full
from gguf_files import write_gguf
from library import Model
from test_families import TOKENS, assert_matches
from test_published_forms import rewrite_gguf
from test_relatives import assert_runs, with_tower
from tiny_models import make_model, save_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

OLLAMA_FORMS = [
    (
        "gpt_oss",
        {},
        {"gpt-oss": "gptoss", "attn_output": "attn_out", "attn_sinks.weight": "attn_sinks"}
        | {"post_attention_norm": "ffn_norm"},
        {"gptoss.rope.scaling.type": None, "gptoss.expert_feed_forward_length": None},
    ),
    (
        "gemma3_text",
        {"rms_norm_eps": 1e-6, "max_position_embeddings": 131072},
        {"rope.freq_base_swa": "rope.local.freq_base", "rope.freq_base": "rope.global.freq_base"},
        dict.fromkeys(["gemma3.rope.scaling.type", "gemma3.rope.scaling.factor"])
        | {"gemma3.attention.layer_norm_rms_epsilon": None},
    ),
    (
        "gemma3_text",
        {"num_hidden_layers": 26, "hidden_size": 32, "rope_scaling": None},
        {"rope.freq_base_swa": "rope.local.freq_base", "rope.freq_base": "rope.global.freq_base"},
        {"gemma3.final_logit_softcapping": 3.0},  # 30 in the file, which tiny logits would not feel
    ),
    ("gemma4_text-experts", {}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}),
    (
        "qwen3_5_moe_text",
        {},
        {"ssm_dt.bias": "ssm_dt"},
        {"qwen35moe.attention.head_count_kv": [0, 2, 0], "qwen35moe.ssm.v_head_reordered": True}
        | {"qwen35moe.feed_forward_length": 0, "qwen35moe.rope.dimension_sections": [3, 3, 2]},
    ),
    (
        "qwen3_next",
        {},
        {"ssm_dt.bias": "ssm_dt"},
        {"qwen3next.attention.head_count_kv": [0, 2, 0]},
    ),
    ("lfm2", {}, {"token_embd_norm": "output_norm"}, {"lfm2.feed_forward_length": 12288}),
    (
        "nemotron_h-latent",
        {},
        {
            "nemotron_h_moe": "nemotron_h_omni",
            "latent_down": "latent_in",
            "latent_up": "latent_out",
        },
        {"nemotron_h_omni.moe_latent_size": None},
    ),
    (
        "ministral3",
        {},
        {"yarn_beta": "beta", "yarn_log_multiplier": "mscale_all_dim"}
        | {"attention.temperature_scale": "rope.scaling_beta"},
        {},
    ),
]


@pytest.mark.parametrize(("variant", "changes", "renames", "settings"), OLLAMA_FORMS)
def test_gguf_from_ollamas_converter(variant, changes, renames, settings, tmp_path):
    oracle = make_model(variant, **changes)
    usual = write_gguf(save_model(oracle, tmp_path), tmp_path / "usual.gguf")
    assert_matches(rewrite_gguf(usual, tmp_path / "ollama.gguf", renames, settings), oracle)


UNSTATED = ["rope.dimension_sections", "expert_feed_forward_length", "n_deepstack_layers"]


@pytest.mark.parametrize(
    ("name", "architecture", "settings"),
    [
        ("Qwen2.5-VL", "qwen25vl", {"rope.mrope_section": [6, 5, 5]}),
        full("Qwen3-VL-MoE", "qwen3vlmoe", {"norm_top_k_prob": True}),
        # Go writes its zero values for a model with no scaling.
        full("Mistral Small", "mistral3", {"rope.scaling.type": "", "rope.scaling.factor": 0.0}),
    ],
)
def test_text_beside_a_tower_in_one_file(name, architecture, settings, lathe, tmp_path):
    model, usual = with_tower(name, tmp_path), tmp_path / "usual.gguf"
    lathe("convert", model.folder, usual, "--threads", 1)
    written = gguf.GGUFReader(usual).fields["general.architecture"].contents()
    settings = dict.fromkeys(UNSTATED) | {"vision.block_count": 1} | settings
    settings = {f"{architecture}.{key}": value for key, value in settings.items()}
    assert_runs(model, rewrite_gguf(usual, tmp_path / "o.gguf", {written: architecture}, settings))


def test_the_first_gpt_oss(lathe, tmp_path):
    """As of Ollama 0.11: OpenAI's tensors as they came, with their MXFP4 under type 4."""
    oracle, blocks = make_model("gpt_oss"), {}
    random = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(2)}
    for layer, module in enumerate(oracle.model.layers):
        for part in "gate_up", "down":
            parameter = getattr(module.mlp.experts, f"{part}_proj")
            count, columns, rows = parameter.shape
            codes = torch.randint(256, (count, rows, columns // 32, 16), **random)
            exponents = torch.randint(120, 124, codes.shape[:-1], **random)
            parameter.data = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32)
            joined = torch.cat([exponents[..., None], codes], dim=3)
            blocks[f"blk.{layer}.ffn_{part}_exps.weight"] = joined.flatten(2).numpy()
    usual = write_gguf(save_model(oracle, tmp_path), tmp_path / "usual.gguf", expert_kind="MXFP4")
    _, _, renames, settings = OLLAMA_FORMS[0]
    later = gguf.GGUFReader(rewrite_gguf(usual, tmp_path / "later.gguf", renames, settings))

    writer = gguf.GGUFWriter(path := tmp_path / "first.gguf", "gptoss")
    for key, field in later.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    tensors = {t.name: t.data for t in later.tensors if not t.name.endswith("_exps.weight")}
    for at in (f"blk.{layer}." for layer in range(len(oracle.model.layers))):
        for kind in "weight", "bias":
            parts = [tensors.pop(f"{at}attn_{part}.{kind}") for part in "qkv"]
            tensors[f"{at}attn_qkv.{kind}"] = np.concatenate(parts)
        pairs = np.stack([tensors.pop(f"{at}ffn_{part}_exps.bias") for part in ("gate", "up")], 2)
        tensors[f"{at}ffn_gate_up_exps.bias"] = pairs.reshape(len(pairs), -1)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    for name, values in blocks.items():
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
        writer.tensors[0][name].dtype = 4
    finish_gguf(writer)

    assert_matches(path, oracle)
    with Model(path) as first, Model(usual) as expected:
        assert np.array_equal(first.logits(TOKENS), expected.logits(TOKENS))
    for output in tmp_path / "converted.gguf", tmp_path / "converted":
        lathe("convert", path, output, "--threads", 1)
        assert_matches(output, oracle)


def test_gemma_3_has_more_tokens_than_rows(lathe, tmp_path):
    usual = write_gguf(save_model(make_model("gemma3_text"), tmp_path), tmp_path / "usual.gguf")
    reader = gguf.GGUFReader(usual)
    rows = next(t.data for t in reader.tensors if t.name == "token_embd.weight").shape[0]
    more = {}
    for key, last in ("tokens", "<image_soft_token>"), ("token_type", 4):
        values = reader.fields[f"tokenizer.ggml.{key}"].contents()
        padding = [f"<pad{i}>" if key == "tokens" else 5 for i in range(len(values), rows)]
        more[f"tokenizer.ggml.{key}"] = [*values, *padding, last]
    path = rewrite_gguf(usual, tmp_path / "ollama.gguf", {}, more)
    flags = ["Hi <image_soft_token>", "--regex", "[a-z<>_]{20}", "--temperature", 0]
    assert lathe("run", path, *flags).stdout == lathe("run", usual, *flags).stdout

"""The newer families in the forms that they are published in, and at the edges of their numbers."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from apr_files import read_apr, write_apr
from conftest import finish_gguf
from expert_ties import typical_error, without_near_ties
from gguf_files import llama_cpp_logits, write_gguf
from library import LatheError, Model, relative_error
from safetensors.torch import load_file, save_file
from test_families import TOKENS, TOLERANCE, assert_matches
from tiny_models import (
    FULL,
    PROSE,
    SLIDING,
    edit_json,
    make_config,
    make_model,
    randomise,
    rotary,
    save_model,
    tokenizer,
    transformers_logits,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("mixtral", {"sliding_window": 24}),
        ("gpt_oss", {"swiglu_limit": 2.0, "layer_types": [FULL, SLIDING]}),
        ("qwen3_5_text", {"linear_value_head_dim": 48, "linear_conv_kernel_dim": 3}),
        ("gemma3_text", {"query_pre_attn_scalar": 50, "final_logit_softcapping": 2.0}),
        ("gemma4_text-dense", {"head_dim": 256, "global_head_dim": 512}),
    ],
)
def test_other_settings(variant, changes, tmp_path):
    oracle = make_model(variant, **changes)
    save_model(oracle, tmp_path)
    for device in TOLERANCE:
        assert_matches(tmp_path, oracle, device, without_near_ties(oracle, TOKENS[:50]))


@pytest.mark.parametrize("variant", ["qwen3_moe", "mixtral"])
def test_experts_stacked_as_transformers_5_holds_them(variant, tmp_path):
    oracle = make_model(variant)
    save_model(oracle, tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(tmp_path, oracle)


# What the makers' config.json files say in place of the keys that transformers 5 writes.
OLDER_SPELLINGS = {
    "qwen3_moe": {"rope_theta": 1e6, "rope_scaling": None, "max_window_layers": 48}
    | {"num_experts": 6, "use_sliding_window": False},
    "mixtral": {"rope_theta": 1e6, "num_local_experts": 4},
    "gpt_oss": {"rope_theta": 150000, "num_local_experts": 6, "experts_per_token": 3}
    | {"max_position_embeddings": 131072}
    | {
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
        | {"original_max_position_embeddings": 4096, "truncate": False}
    },
    "gemma3_text": {"rope_theta": 1e5, "rope_local_base_freq": 300, "sliding_window_pattern": 3}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text-dense": {"global_head_dim": 64, "num_global_key_value_heads": 1}
    | {"layer_types": [SLIDING, SLIDING, FULL], "use_bidirectional_attention": "vision"},
}


@pytest.mark.parametrize("variant", OLDER_SPELLINGS)
def test_older_spellings(variant, tmp_path):
    path = save_model(make_model(variant), tmp_path) / "config.json"
    newer = ["rope_parameters", "layer_types", "per_layer_config", "num_local_experts"]
    edit_json(path, remove=[*newer, "_sliding_window_pattern"])
    edit_json(path, **OLDER_SPELLINGS[variant])
    assert_matches(tmp_path, reloaded(tmp_path))


SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
TOWERS = {
    "gemma3_text": {"vision_config": SIGLIP | {"num_attention_heads": 2}},
    "gemma4_text-small": {
        "vision_config": SIGLIP | {"head_dim": 8, "position_embedding_size": 8},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 16},
    },
    "gemma4_unified_text": {
        "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8},
        "audio_config": {},
    },
    "qwen3_5_text": {"vision_config": QWEN_TOWER, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {"vision_config": QWEN_TOWER},
}


@pytest.mark.parametrize("variant", TOWERS)
def test_a_model_with_towers_loads_as_a_text_model(variant, tmp_path):
    family = variant.split("_text")[0]
    parts = {"text_config": make_config(variant), **TOWERS[variant]}
    config = transformers.AutoConfig.for_model(family, **parts)
    oracle = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    names = load_file(save_model(oracle, tmp_path) / "model.safetensors")
    assert any(re.search("vision|visual", name) for name in names)
    assert_matches(tmp_path, oracle)


def test_mxfp4_experts(tmp_path):
    """Random codes and exponents, as gpt-oss has them, and as transformers expands them."""
    oracle = make_model("gpt_oss")
    weights = save_model(oracle, tmp_path / "packed") / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(weights).items()}
    random = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(2)}
    for name, parameter in oracle.named_parameters():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            continue
        count, columns, rows = tensors.pop(name).shape
        codes = torch.randint(256, (count, rows, columns // 32, 16), **random)
        exponents = torch.randint(120, 124, codes.shape[:-1], **random)
        parameter.data = convert_moe_packed_tensors(codes, exponents, dtype=torch.float32)
        tensors |= {f"{name}_blocks": codes, f"{name}_scales": exponents}
    save_file(tensors, weights)
    edit_json(weights.with_name("config.json"), quantization_config={"quant_method": "mxfp4"})
    expanded = save_model(oracle, tmp_path / "expanded")
    paths = weights, write_gguf(expanded, tmp_path / "model.gguf", expert_kind="MXFP4")

    expected, on_cpu = transformers_logits(oracle, TOKENS), []
    for path in paths:
        assert_matches(path, oracle)
        with Model(path) as model:
            on_cpu.append(model.logits(TOKENS))
    assert np.array_equal(*on_cpu)
    # The CPU rounds the experts' inputs to 8 bits, and some near ties then fall the other way.
    assert typical_error(expected, on_cpu[0]) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gemma_scales_embeddings_in_the_type_of_its_weights(dtype, tmp_path):
    rounded = make_model("gemma3_text").to(dtype)
    oracle = make_model("gemma3_text")
    oracle.load_state_dict(rounded.state_dict())
    oracle.model.embed_tokens.embed_scale = rounded.model.embed_tokens.embed_scale.float()
    assert_matches(save_model(rounded, tmp_path), oracle)


def test_residuals_beyond_16_bit_floats(tmp_path):
    oracle = make_model("gemma3_text")
    for layer in oracle.model.layers:
        layer.post_attention_layernorm.weight.data += 1e5
        layer.post_feedforward_layernorm.weight.data += 1e5
    states = oracle(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    assert states[1].abs().amax(-1).min() > 65504
    save_model(oracle, tmp_path)
    for device in TOLERANCE:
        assert_matches(tmp_path, oracle, device)


def test_unrounded_yarn_at_far_positions(tmp_path):
    oracle = make_model("gpt_oss", hidden_size=32, intermediate_size=32, num_attention_heads=2)
    tokens = tokenizer().encode(PROSE)[:1200]
    for path in (save_model(oracle, tmp_path), write_gguf(tmp_path, tmp_path / "model.gguf")):
        assert_matches(path, oracle, tokens=tokens)
    rounded = oracle.config.rope_parameters | {"truncate": True}
    edit_json(tmp_path / "config.json", rope_parameters=rounded)
    with pytest.raises(AssertionError):
        assert_matches(tmp_path, oracle, tokens=tokens[:300])


def rewrite_gguf(source, path, renames, settings):
    """`renames` change parts of any name. `settings` are added, or removed if None."""

    def renamed(name):
        for old, new in renames.items():
            name = name.replace(old, new)
        return name

    reader = gguf.GGUFReader(source)
    stated = {renamed(key): field.contents() for key, field in reader.fields.items()} | settings
    writer = gguf.GGUFWriter(path, renamed(stated.pop("general.architecture")))
    for key, value in stated.items():
        if value is not None and not key.startswith("GGUF."):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(renamed(tensor.name), tensor.data, raw_dtype=tensor.tensor_type)
    for name in ["v.patch_embd.weight", "a.conv1d.0.weight", "mm.0.weight", "mtp.fc.weight"]:
        writer.add_tensor(name, np.zeros((2, 2), np.float32))
    finish_gguf(writer)
    return path


def test_weights_under_a_hadamard_rotation_are_refused(lathe, tmp_path):
    usual = write_gguf(save_model(make_model("qwen3"), tmp_path), tmp_path / "usual.gguf")
    keys = {"prism.hadamard.version": 1, "prism.hadamard.block_size": 128}
    rotated = rewrite_gguf(usual, tmp_path / "m.gguf", {}, keys)
    lathe("convert", usual, tmp_path / "m.apr")
    metadata, entries = read_apr(tmp_path / "m.apr")
    metadata["lathe.gguf"] |= keys
    for path in (rotated, write_apr(tmp_path / "m.apr", metadata, entries)):
        for command in (["run", path, "Hi"], ["convert", path, tmp_path / "out"]):
            assert "prism.hadamard.version" in lathe(*command, status=1).stderr


def test_gguf_with_layers_that_predict_further_tokens(tmp_path):
    oracle = make_model("qwen3_5_text", num_hidden_layers=4)
    usual = write_gguf(save_model(oracle, tmp_path), tmp_path / "usual.gguf")
    oracle.config.num_hidden_layers = 3
    path = rewrite_gguf(usual, tmp_path / "more.gguf", {}, {"qwen35.nextn_predict_layers": 1})
    assert_matches(path, oracle)


REFUSALS = {
    "qwen3_moe": [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok = 7"),
        ({"num_local_experts": 64, "num_experts_per_tok": 33}, "over 32 experts"),
        ({"num_local_experts": 7}, r"experts.6.gate_proj.weight is missing"),
    ],
    "gpt_oss": [
        (rotary("longrope"), "lacks long_factor"),
        (rotary("other", partial_rotary_factor=0.5), 'rope_type = "other"'),
        ({"layer_types": ["chunked_attention", FULL]}, 'layer_types = "chunked_attention"'),
        ({"swiglu_limit": -1}, "swiglu_limit = -1"),
    ],
    "qwen3_5_text": [
        ({"attn_output_gate": False}, "attn_output_gate = false"),
        ({"output_gate_type": "sigmoid"}, 'output_gate_type = "sigmoid"'),
        ({"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim = 9"),
        ({"linear_num_key_heads": 4}, "4 key heads"),
    ],
    "gemma3_text": [
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50"),
        ({"hidden_activation": "gelu"}, 'hidden_activation = "gelu"'),
    ],
    "gemma4_text-small": [
        ({"use_bidirectional_attention": "all"}, 'use_bidirectional_attention = "all"'),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers = 5"),
        ({"vocab_size_per_layer_input": 256}, "vocab_size_per_layer_input = 256"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "sliding_window = 8"),
    ],
}


@pytest.mark.parametrize("variant", REFUSALS)
def test_settings_are_refused_by_name(variant, tmp_path):
    path = save_model(make_model(variant), tmp_path) / "config.json"
    original = json.loads(path.read_text())
    for changes, cause in REFUSALS[variant]:
        path.write_text(json.dumps(original | changes))
        with pytest.raises(LatheError, match=cause):
            Model(tmp_path)


def long_rope(pairs):
    """Phi-3.5's and Phi-4-mini's settings, as their makers spell them, over 64 positions."""
    factors = {"short_factor": np.linspace(1, 2, pairs), "long_factor": np.linspace(1, 30, pairs)}
    scaling = {"type": "longrope"} | {key: values.tolist() for key, values in factors.items()}
    return {"rope_scaling": scaling, "original_max_position_embeddings": 64, "rope_theta": 1e4}


PHI_SIZES = {"hidden_size": 192, "intermediate_size": 64, "num_attention_heads": 2}
PHI_MODELS = {
    "Phi-3-mini-4k": {"sliding_window": 23},
    "Phi-3.5-mini": long_rope(48) | {"sliding_window": 262144},
    "Phi-4-mini": long_rope(36)
    | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True, "num_key_value_heads": 1},
}


def save_phi(name, folder):
    path = save_model(make_model("phi3", **PHI_SIZES | PHI_MODELS[name]), folder) / "config.json"
    edit_json(path, remove=["rope_parameters"], **PHI_MODELS[name])
    return folder, write_gguf(folder, folder / "model.gguf")


@pytest.mark.parametrize("name", PHI_MODELS)
def test_phi(name, tmp_path):
    """LongRoPE's factors go by the text's length."""
    paths, oracle = save_phi(name, tmp_path), reloaded(tmp_path)
    within_original = transformers_logits(oracle, TOKENS[:60])
    for path in paths:
        for device in TOLERANCE:
            assert_matches(path, oracle, device)
        with Model(path, "reference") as model:
            assert (
                relative_error(within_original, model.logits(TOKENS[:60])) < TOLERANCE["reference"]
            )


def test_llama_cpp_reads_long_rope_alike(llama_cpp, tmp_path):
    """It takes the long factors by its context, so the two agree only on a long text."""
    path = save_phi("Phi-4-mini", tmp_path)[1]
    tokens, theirs = llama_cpp_logits(llama_cpp, path, PROSE[:170])
    assert len(tokens) > 64
    with Model(path, "reference") as model:
        assert relative_error(theirs, model.logits(tokens)) < TOLERANCE["cpu"]


def test_long_rope_under_its_older_names_and_with_bad_factors(tmp_path):
    save_phi("Phi-3.5-mini", tmp_path)
    oracle, scaling = reloaded(tmp_path), long_rope(48)["rope_scaling"]
    for name in ("su", "yarn"):
        edit_json(tmp_path / "config.json", rope_scaling=scaling | {"type": name})
        assert_matches(tmp_path, oracle)
    for factors in ([1.0] * 47, [0.0] * 48, ["1"] * 48):
        edit_json(tmp_path / "config.json", rope_scaling=scaling | {"short_factor": factors})
        with pytest.raises(LatheError, match="has short_factor = "):
            Model(tmp_path)

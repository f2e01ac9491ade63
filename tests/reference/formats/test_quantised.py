"""Quantised safetensors: MLX's against mlx-lm, and those for NVIDIA cards against their floats."""

import functools
import json
import shutil
from unittest import mock

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
import transformers
from expert_ties import typical_error
from library import LatheError, Model, mean_kl, relative_error
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_model, quantize_model, save_config
from mlx_lm.utils import save_model as save_mlx_weights
from quantised_files import SCHEMES, write_quantised
from safetensors.torch import load_file, save_file
from test_cuda import check_agreement
from tiny_models import (
    PROSE,
    STRETCH,
    edit_json,
    make_model,
    rotary,
    save_model,
    tokenizer,
    transformers_logits,
)

mx.disable_compile()  # which would run a C++ compiler for each activation

TOKENS = tokenizer().encode(PROSE)[:40]
# Rows of 192 and 320 end inside a block of 128 or 256, and 320 rows inside a tile.
SMALL = {"num_hidden_layers": 1, "hidden_size": 192, "intermediate_size": 320, "head_dim": 32}
WHOLE = SMALL | {"hidden_size": 256, "intermediate_size": 128}


def logits(path, device="reference", tokens=TOKENS):
    with Model(path, device) as model:
        return model.logits(tokens)


def check_devices(folder, expected, bound, cpu_bound=0.04, mlx_bound=0.04):
    """The fast devices round activations to 8 bits, or scales to 16; the reference does not."""
    assert relative_error(expected, logits(folder)) <= bound
    assert typical_error(expected, logits(folder, "cpu")) < cpu_bound
    assert typical_error(expected, logits(folder, "mlx")) < mlx_bound


def inspect(lathe, folder):
    return json.loads(lathe("inspect", folder, "--json").stdout)


def check_gguf_copy(lathe, folder, twin, holder, is_exact):
    """The gguf package decodes the folder's conversion, and that of its twin in floats."""
    said, copies = [], []
    for source in folder, twin:
        said.append(lathe("convert", source, source / "copy.gguf", "--threads", 1).stderr)
        copies.append({t.name: t for t in gguf.GGUFReader(source / "copy.gguf").tensors})
    assert f"as {holder}, {'which keeps' if is_exact else 'since GGUF cannot hold'}" in said[0]
    assert {t.tensor_type.name for n, t in copies[0].items() if "ffn_up" in n} == {holder}
    for name, expected in copies[1].items():
        stored = copies[0][name]
        error = np.abs(gguf.dequantize(stored.data, stored.tensor_type) - expected.data).max()
        assert error <= (0 if is_exact else np.abs(expected.data).max() / 220), name


# ---- MLX ----


def mlx_logits(folder, tokens=TOKENS):
    """In 32-bit floats, whatever the type of the scales."""
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([tokens]))[0])


def mlx_logits_with(folder, tokens, change):
    """With a change to the inputs of each quantised product."""

    def multiply(x, *parts, transpose, **settings):  # NumPy is many times faster than mlx-cpu
        assert transpose
        matrix = np.array(mx.dequantize(*parts, **settings, dtype=mx.float32))
        return mx.array(change(np.array(x)) @ matrix.T)

    def gather(x, *parts, original=mx.gather_qmm, **settings):
        return original(mx.array(change(np.array(x))), *parts, **settings)

    with mock.patch.multiple(mx, quantized_matmul=multiply, gather_qmm=gather):
        return mlx_logits(folder, tokens)


def to_8_bits(x, columns):
    """As `cpu` rounds activations. It may err by as much as this makes mlx-lm err."""
    runs = x.reshape(-1, columns)
    steps = np.abs(runs).max(-1, keepdims=True).clip(1e-30) / 127
    return (np.round(runs / steps) * steps).reshape(x.shape)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = make_model("qwen2", **WHOLE | {"head_dim": 64})
    folder = save_model(model, tmp_path_factory.mktemp("plain"))
    edit_json(folder / "config.json", rope_theta=model.config.rope_parameters["rope_theta"])
    return folder


def quantise_by_mlx(source, folder, dtype=mx.float32, group=None, bits=None, **options):
    """The steps of mlx_lm.convert that concern weights."""
    model, config = load_model(source)
    model.set_dtype(dtype)
    model, config = quantize_model(model, config, group, bits, **options)
    save_mlx_weights(folder, model)
    save_config(config, folder / "config.json")
    tokenizer().save_pretrained(folder)
    return folder


def dequantised_by_mlx(folder, twin, **settings):
    tensors = mx.load(str(folder / "model.safetensors"))
    for stem in [name.removesuffix("scales") for name in tensors if name.endswith(".scales")]:
        parts = [tensors.pop(stem + end) for end in ("scales", "biases") if stem + end in tensors]
        parts = [part if part.dtype == mx.uint8 else part.astype(mx.float32) for part in parts]
        codes = tensors[stem + "weight"]
        expand = functools.partial(mx.dequantize, dtype=mx.float32, **settings)
        if (wholes := tensors.pop(stem + "global_scale", None)) is None:
            tensors[stem + "weight"] = expand(codes, *parts)
        else:
            experts = zip(codes, parts[0], wholes, strict=True)
            tensors[stem + "weight"] = mx.stack(
                [expand(c, s, global_scale=w) for c, s, w in experts]
            )
    shutil.copytree(folder, twin)
    mx.save_safetensors(str(twin / "model.safetensors"), tensors)
    edit_json(twin / "config.json", remove=["quantization", "quantization_config"])
    return twin


SCALE_TYPES = {"F16": mx.float16, "BF16": mx.bfloat16, "F32": mx.float32}


def affine_cases():
    """The short form has each width, and each group with each type of scale."""
    for b, bits in enumerate([2, 3, 4, 5, 6, 8]):
        for g, group in enumerate([32, 64, 128]):
            for s, scales in enumerate(SCALE_TYPES):
                marks = [] if b == (3 * g + s) % 6 else [pytest.mark.full]
                yield pytest.param(bits, group, scales, marks=marks)


@pytest.mark.parametrize(("bits", "group", "scales"), list(affine_cases()))
def test_mlx_affine(lathe, plain, bits, group, scales, tmp_path):
    folder = quantise_by_mlx(plain, tmp_path / "mlx", SCALE_TYPES[scales], group, bits)
    twin = dequantised_by_mlx(folder, tmp_path / "twin", group_size=group, bits=bits)
    # MLX may fuse the multiplication with the addition, which only 32-bit scales feel.
    check_devices(folder, logits(twin), 1e-5 if scales == "F32" else 0)
    report = inspect(lathe, folder)
    assert report["quantization"] == f"AFFINE{bits}_G{group}_{scales}"
    assert report["parameters"] == inspect(lathe, twin)["parameters"]
    holder = "Q8_0" if bits > 5 or scales == "F32" else "Q5_1" if bits == 5 else "Q4_1"
    check_gguf_copy(lathe, folder, twin, holder, is_exact=holder != "Q8_0")


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
def test_mlx_4_bit_floats(plain, mode, tmp_path):
    folder = quantise_by_mlx(plain, tmp_path / "mlx", mode=mode)
    check_devices(folder, logits(dequantised_by_mlx(folder, tmp_path / "twin", mode=mode)), 0)


def test_mlx_settings_for_each_layer(plain, tmp_path):
    """The first two give parts of the same shapes as the model's own 4 bits in 64."""
    own = {
        "model.embed_tokens": {"bits": 8, "group_size": 32},
        "model.layers.0.mlp.up_proj": {"bits": 2, "group_size": 128},
        "model.layers.0.self_attn.k_proj": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        "model.layers.0.self_attn.v_proj": False,
    }
    quantise_by_mlx(plain, tmp_path, quant_predicate=lambda path, _: own.get(path, True))
    check_devices(tmp_path, mlx_logits(tmp_path), 5e-5)


# Gemma's width has a whole root, which each engine would otherwise round in its own way.
EVEN = {"hidden_size": 64, "intermediate_size": 64}
# What the makers' config.json says that transformers 5 does not write.
GEMMA_4 = {"global_head_dim": 64, "num_global_key_value_heads": 1}
MLX_FAMILIES = {
    "llama": {},
    "mistral": {},
    "mixtral": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 6},
    "gpt_oss": {"quantization_config": {"quant_method": "mxfp4"}},
    "qwen3_5_text": {"full_attention_interval": 2},
    "qwen3_5_moe_text": {"full_attention_interval": 2},
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text-experts": GEMMA_4,
    "gemma4_text-small": GEMMA_4,
    "gemma4_unified_text": GEMMA_4,
    "phi3": {},
}
# mlx-lm reads neither Mixtral's head_dim nor YaRN's truncate.
WITHIN_MLX = {"mixtral": {"head_dim": 16}, "gpt_oss": rotary("yarn", **STRETCH)}


def pack_experts(model, tensors):
    """gpt-oss is published in MXFP4, and mlx-lm reads it in no other form."""
    for name, stack in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parts = mx.quantize(mx.array(tensors.pop(name).mT.contiguous().numpy()), mode="mxfp4")
            codes, exponents = (torch.tensor(np.array(part.view(mx.uint8))) for part in parts)
            tensors[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16))
            tensors[f"{name}_scales"] = exponents
            floats = mx.dequantize(*parts, mode="mxfp4", dtype=mx.float32)
            stack.data = torch.tensor(np.array(floats)).mT


def as_published(variant, folder):
    """mlx-lm reads the makers' spelling of the settings, and some families only with towers."""
    model = make_model(variant, **EVEN | WITHIN_MLX.get(variant, {}))
    save_model(model, folder, save_original_format=not variant.startswith("qwen3_5"))
    config = json.loads((folder / "config.json").read_text()) | MLX_FAMILIES[variant]
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    scaling = config["rope_parameters"]
    if "rope_theta" in scaling:
        config["rope_theta"] = scaling["rope_theta"]
        config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    if variant == "gpt_oss":
        pack_experts(model, tensors)
    if variant.startswith(("qwen3_5", "gemma4")):
        outer = {key: config[key] for key in ("tie_word_embeddings", "vocab_size")}
        config = {"model_type": variant.split("_text")[0], "text_config": config} | outer
        tensors = {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("variant", MLX_FAMILIES)
def test_each_family_as_mlx_lm_converts_it(variant, tmp_path):
    source, floats, quantised = (tmp_path / name for name in ("source", "floats", "quantised"))
    expected = transformers_logits(as_published(variant, source), TOKENS)
    mlx_lm.convert(str(source), floats, dequantize=True)
    assert relative_error(expected, logits(floats)) < 5e-5
    mlx_lm.convert(str(source), quantised, quantize=True, q_group_size=32)
    expected = mlx_logits(quantised)
    rounded = mlx_logits_with(quantised, TOKENS, lambda x: to_8_bits(x, 32))
    check_devices(quantised, expected, 1e-4, 1.3 * typical_error(expected, rounded), 0.005)


def test_mlx_nvfp4_with_a_scale_for_each_expert(tmp_path):
    as_published("qwen3_moe", tmp_path / "source")
    options = {"mode": "nvfp4", "global_scale": True}
    options["quant_predicate"] = lambda _, layer: isinstance(layer, SwitchLinear)
    folder = quantise_by_mlx(tmp_path / "source", tmp_path / "mlx", **options)
    assert any("global_scale" in name for name in mx.load(str(folder / "model.safetensors")))
    check_devices(folder, logits(dequantised_by_mlx(folder, tmp_path / "twin", mode="nvfp4")), 1e-5)


@pytest.fixture(scope="module")
def real_mlx(real_model, tmp_path_factory):
    """SmolLM2 as mlx-lm quantises it by default, some tokens, and mlx-lm's logits for them."""
    folder = tmp_path_factory.mktemp("real") / "mlx"
    mlx_lm.convert(str(real_model), folder, quantize=True)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(PROSE)[:128]
    return folder, tokens, mlx_logits_with(folder, tokens, lambda x: x)


@pytest.mark.parametrize(
    ("device", "positions", "bound"),
    [("reference", 8, 1e-8), ("cpu", 128, 0.008), ("mlx", 8, 0.002)],
)
def test_real_model_quantised_by_mlx_lm(real_mlx, device, positions, bound):
    """In KL divergence. The quantisation itself moves this model by 0.38."""
    folder, tokens, expected = real_mlx
    divergence = mean_kl(expected[:positions], logits(folder, device, tokens[:positions]))
    print(f"\n{device}: mean KL from mlx-lm {divergence:.2g}")
    assert divergence < bound


@pytest.mark.full
def test_the_real_models_error_on_the_cpu_is_that_of_its_activations(real_mlx):
    folder, tokens, expected = real_mlx
    rounded = mlx_logits_with(folder, tokens, lambda x: to_8_bits(x, 64))
    assert mean_kl(expected, logits(folder, "cpu", tokens)) < 1.3 * mean_kl(expected, rounded)


# ---- For NVIDIA cards ----


@functools.cache
def small_model(variant="qwen2"):
    return make_model(variant, **SMALL)


# GGUF's smallest type with the same values. There is none for 32-bit scales or scattered groups.
HOLDERS = {
    "awq": "Q5_0",
    "awq-32": "Q5_0",
    "gptq": "Q4_0",
    "gptq-v2": "Q5_0",
    "gptq-2-bit-256": "Q4_0",
    "gptq-3-bit": "Q4_0",
    "gptq-8-bit": "Q8_0",
}


@pytest.mark.parametrize("name", SCHEMES)
def test_scheme(lathe, name, tmp_path):
    folder, twin = write_quantised(small_model(), SCHEMES[name], tmp_path)
    # Act-order adds in another order, and the tools multiply NVFP4's two scales in several.
    is_exact = "act-order" not in name and "nvfp4" not in name
    check_devices(folder, logits(twin), 0 if is_exact else 1e-5)
    report = inspect(lathe, folder)
    types = {entry["type"]: entry for entry in report["types"]}
    assert report["quantization"] == SCHEMES[name].type_name
    assert report["weight_bytes"] == sum(entry["bytes"] for entry in report["types"])
    matrices = [t for n, t in small_model().named_parameters() if n.endswith("_proj.weight")]
    assert types[SCHEMES[name].type_name]["parameters"] == sum(t.numel() for t in matrices)
    if name != "mxfp4":  # which GGUF has
        check_gguf_copy(lathe, folder, twin, HOLDERS.get(name, "Q8_0"), is_exact=name in HOLDERS)


@pytest.mark.parametrize(
    "name", ["awq-32", "gptq", "packed-zeros", "fp8-deepseek", "nvfp4-modelopt"]
)
def test_quantised_experts(lathe, name, tmp_path):
    folder, twin = write_quantised(small_model("qwen3_moe"), SCHEMES[name], tmp_path)
    check_devices(folder, logits(twin), 1e-5)
    check_gguf_copy(lathe, folder, twin, HOLDERS.get(name, "Q8_0"), is_exact=name in HOLDERS)


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "fp8-blocks"])
def test_fused_matrices(name, tmp_path):
    """Phi-3's K, V and up are later rows of a tensor, and start inside a tile."""
    model = make_model("phi3", num_hidden_layers=1, hidden_size=192, intermediate_size=320)
    folder, twin = write_quantised(model, SCHEMES[name], tmp_path)
    check_devices(folder, logits(twin), 1e-5)


def test_stacked_fp8_experts(tmp_path):
    """As transformers saves the experts that it has quantised itself."""
    oracle = make_model("qwen3_moe", **WHOLE, moe_intermediate_size=128)
    weights = save_model(oracle, tmp_path, save_original_format=False) / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(weights).items()}
    for name, stack in oracle.named_parameters():
        if ".experts." in name:
            parts, floats = zip(*map(SCHEMES["fp8-deepseek"].quantise, stack.data), strict=True)
            stack.data = torch.stack(floats)
            tensors[name] = torch.stack([part["weight"] for part in parts])
            tensors[f"{name}_scale_inv"] = torch.stack([part["weight_scale_inv"] for part in parts])
    save_file(tensors, weights)
    edit_json(tmp_path / "config.json", quantization_config=SCHEMES["fp8-deepseek"].settings)
    check_devices(tmp_path, transformers_logits(oracle, TOKENS), 5e-5)


@pytest.mark.parametrize(
    ("name", "group"), [("gptq-v2", 128), ("gptq", 128), ("gptq", 32), ("gptq-8-bit-rows", 32)]
)
def test_gptq_with_settings_for_each_layer(name, group, tmp_path):
    """A row of 192 in two groups has 128 and 64, not 96 twice."""
    folder, twin = write_quantised(small_model(), SCHEMES[name], tmp_path)
    settings = SCHEMES[name].settings
    own = {"+:.*": {key: settings[key] for key in ("bits", "group_size")}}
    stated = {"bits": 2, "group_size": group, "dynamic": own}
    edit_json(folder / "config.json", quantization_config=settings | stated)
    assert np.array_equal(logits(folder), logits(twin))


def test_act_order_on_cuda(lathe, tmp_path):
    check_agreement(lathe, write_quantised(small_model(), SCHEMES["gptq-act-order"], tmp_path)[0])


# ---- Bad input ----

UP = "model.layers.0.mlp.up_proj."


def check_damage_is_named(folder):
    """Each part of a matrix is cut along each axis, given another type, and left out."""
    path = folder / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(path).items()}
    for name in [n for n in tensors if n.startswith(UP) and n != UP + "bias"]:
        part = tensors[name]
        damaged = [part.narrow(a, 0, n - 1) for a, n in enumerate(part.shape) if n > 2]
        damaged += [torch.zeros(part.shape, dtype=torch.int16), torch.zeros(0, 0).to(part.dtype)]
        for other in damaged + ([] if name.endswith("g_idx") else [None]):
            changed = {
                n: t.contiguous() for n, t in (tensors | {name: other}).items() if t is not None
            }
            save_file(changed, path)
            with pytest.raises(LatheError, match=UP):
                Model(folder)


@pytest.mark.parametrize(
    "name", ["awq", "gptq-act-order", "packed-act-order", "nvfp4", "fp8-deepseek", "int8"]
)
def test_parts_that_do_not_fit(name, tmp_path):
    check_damage_is_named(write_quantised(small_model(), SCHEMES[name], tmp_path)[0])


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_mlx_parts_that_do_not_fit(plain, mode, tmp_path):
    check_damage_is_named(quantise_by_mlx(plain, tmp_path, mode=mode))


@pytest.mark.parametrize(
    ("name", "part", "damage", "cause"),
    [
        ("awq", "scales", lambda t: t[:1], r"up_proj.scales \(F16 \[1, 320\]\) does not fit its"),
        ("gptq-act-order", "g_idx", lambda t: t + 1, "up_proj.g_idx .* does not fit"),
        ("gptq-act-order", "g_idx", lambda t: t - 1, "up_proj.g_idx .* does not fit"),
        ("gptq-act-order", "g_idx", lambda t: t * 0, "up_proj.g_idx .* does not fit"),
        ("gptq", "bias", lambda t: t + 1, "up_proj.bias has no place"),
        ("nvfp4", "weight_global_scale", lambda t: t * 0, "global_scale holds no usable scale"),
        ("packed", "weight_shape", lambda t: t + 1, "up_proj.weight_shape .* does not fit"),
    ],
)
def test_wrong_values(name, part, damage, cause, tmp_path):
    path = write_quantised(small_model(), SCHEMES[name], tmp_path)[0] / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(path).items()}
    save_file(tensors | {UP + part: damage(tensors[UP + part])}, path)
    with pytest.raises(LatheError, match=cause):
        Model(path)


def test_experts_in_act_order_are_refused(tmp_path):
    folder, _ = write_quantised(small_model("qwen3_moe"), SCHEMES["gptq-act-order"], tmp_path)
    with pytest.raises(LatheError, match=r"experts.0.gate_proj.weight is quantised in act-order"):
        Model(folder)


TURNED = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}
UNKNOWN = [
    ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "by bitsandbytes"),
    ({"load_in_8bit": True}, "by bitsandbytes"),
    ({"quant_method": "exl2", "bits": 4.25}, "by exl2"),
    ({"quant_method": "awq", "version": "gemv"}, "by AWQ in the version gemv"),
    ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "by GPTQ in the format marlin"),
    ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "by ModelOpt as W4A8_AWQ"),
    ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "in the format marlin-24"),
    ({"quant_method": "compressed-tensors", "transform_config": TURNED}, "transform_config"),
    ({"group_size": 32, "bits": 8, "mode": "mxfp8"}, "by MLX in the mode mxfp8"),
    ({"group_size": 16, "bits": 4}, "by MLX to 4 bits in groups of 16"),
    ({"group_size": 64, "bits": 1}, "by MLX to 1 bits"),
]


def test_unknown_schemes_are_refused_by_name(lathe, plain, tmp_path):
    path = quantise_by_mlx(plain, tmp_path) / "config.json"
    for settings, cause in UNKNOWN:
        edit_json(path, remove=["quantization"], quantization_config=settings)
        with pytest.raises(LatheError, match=f"does not read weights quantised .*{cause}"):
            Model(tmp_path)
    assert json.loads(lathe("tokenize", tmp_path, stdin=PROSE).stdout)[:40] == TOKENS

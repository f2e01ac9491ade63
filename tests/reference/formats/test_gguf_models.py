"""Files that llama.cpp's tools quantised or split, against llama.cpp and the gguf package."""

import importlib
import itertools
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from expert_ties import typical_error
from gguf_files import llama_cpp_logits, quantise, rewrite_gguf, run_tool, write_gguf
from library import LatheError, Model, mean_kl, relative_error
from stream_types import STREAM_TYPES, decode_streams
from tiny_models import PROSE, VARIANTS, make_model, save_model, transformers_logits

TEXT = PROSE[:300]
TYPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
TYPES += ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"]


def save_gguf(oracle, folder):
    return write_gguf(save_model(oracle, folder), folder / "model.gguf")


def load_decoded_weights(oracle, path):
    """Gives a Qwen3 model the file's weights, as the gguf package decodes them."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, oracle.config.num_hidden_layers)
    for name, parameter in oracle.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        parameter.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    return {tensor.tensor_type.name for tensor in stored.values()}


def assert_agrees_with_llama_cpp(llama_cpp, path):
    """Both engines round activations to 8 bits, each in its own way: the reference lies between."""
    tokens, theirs = llama_cpp_logits(llama_cpp, path, TEXT)
    with Model(path, "reference") as reference, Model(path, "cpu") as cpu:
        exact, ours = reference.logits(tokens), cpu.logits(tokens)
    assert mean_kl(theirs, exact) < 1e-3
    assert mean_kl(theirs, ours) < 2e-3
    assert mean_kl(exact, ours) < 1e-3


@pytest.mark.parametrize("kind", TYPES)
def test_every_type(kind, llama_cpp, tmp_path):
    oracle = make_model("qwen3")
    path = quantise(llama_cpp, save_gguf(oracle, tmp_path), kind, "--pure")
    assert load_decoded_weights(oracle, path) == {kind, "F32"}
    tokens = list(range(0, 512, 8))
    with Model(path, "reference") as model:
        assert relative_error(transformers_logits(oracle, tokens), model.logits(tokens)) < 5e-5
    assert_agrees_with_llama_cpp(llama_cpp, path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant(variant, llama_cpp, tmp_path):
    path = quantise(llama_cpp, save_gguf(make_model(variant), tmp_path), "Q4_K_M")
    assert_agrees_with_llama_cpp(llama_cpp, path)


@pytest.mark.full
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("variant", ["llama-3", "mistral", "qwen2"])
def test_every_type_in_the_other_families(variant, kind, llama_cpp, tmp_path):
    path = quantise(llama_cpp, save_gguf(make_model(variant), tmp_path), kind)
    assert_agrees_with_llama_cpp(llama_cpp, path)


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_split_file(flags, llama_cpp, tmp_path):
    whole = save_gguf(make_model("llama-3"), tmp_path)
    folder = tmp_path / "in parts"
    folder.mkdir()
    run_tool(llama_cpp / "llama-gguf-split", *flags, "--split-max-tensors", 8, whole, folder / "m")
    parts = sorted(folder.iterdir())
    assert len(parts) > 2
    with Model(whole) as model:
        expected = model.logits(range(40))
    for path in [*parts, folder]:
        with Model(path) as model:
            assert np.array_equal(model.logits(range(40)), expected)
    parts[1].unlink()
    with pytest.raises(LatheError, match=f"{parts[1].name}, part 2 of .* is missing"):
        Model(parts[0])
    with pytest.raises(LatheError, match="is part 1 of"):
        Model(parts[0].rename(folder / "renamed.gguf"))


def test_version_2(tmp_path):
    oracle = make_model("llama")
    path = save_gguf(oracle, tmp_path)
    with path.open("r+b") as file:
        file.write(b"GGUF\2")  # version 3 only added big-endian files
    tokens = list(range(40))
    with Model(path, "reference") as model:
        assert relative_error(transformers_logits(oracle, tokens), model.logits(tokens)) < 5e-5


# ---- The smallest types, as random blocks: llama-quantize needs an imatrix and minutes for them ----


@pytest.fixture
def synth(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench")
    return importlib.import_module("synth_gguf")


def decode_rows(rows, kind):
    if kind.name == "F8_E4M3":
        return torch.from_numpy(rows).view(torch.float8_e4m3fn).float().numpy()
    if kind.name in STREAM_TYPES:
        return decode_streams(rows.reshape(-1, 18), kind.name)
    return gguf.dequantize(rows, kind)


def write_pair(synth, source, kinds, change=lambda tensors: None):
    """A copy whose matrices take `kinds` in turn, and one with the same weights as floats."""
    kinds, blocks, scales = itertools.cycle(kinds), {}, {}

    def to_floats(tensors):
        for seed, (name, old) in enumerate(list(tensors.items())):
            if old.ndim < 2 or "gate_inp" in name:
                continue
            kind, columns = next(kinds), old.shape[-1]
            rows = synth.random_rows(kind, old.size // columns, columns, seed)
            blocks[name] = rows.reshape(*old.shape[:-1], -1), kind
            tensors[name] = decode_rows(rows, kind).reshape(old.shape)
            if kind in synth.UNSCALED_DEVIATIONS and "token_embd" not in name:
                spread = np.random.default_rng(seed).uniform(0.5, 1.5, old.shape[:-2] or 1)
                scale = (spread / tensors[name].std() / columns**0.5).astype(np.float32)
                tensors[name] *= scale.reshape(*old.shape[:-2], 1, 1)
                stem = name.removesuffix("weight")
                scales[stem + "scale"] = scale * tensors.get(stem + "scale", 1)  # as for Gemma 4
                scales[stem + "input_scale"] = 3 * scale

    def to_blocks(tensors):
        tensors.update(blocks | scales)
        change(tensors)

    floats = rewrite_gguf(source, source.with_name("floats.gguf"), to_floats)
    return rewrite_gguf(source, source.with_name("blocks.gguf"), to_blocks), floats


def assert_same_model(path, floats):
    tokens = list(range(0, 512, 16))
    with Model(floats, "reference") as oracle, Model(path, "reference") as reference:
        expected = oracle.logits(tokens)
        assert relative_error(expected, reference.logits(tokens)) < 5e-5
    with Model(path, "cpu") as cpu:
        assert typical_error(expected, cpu.logits(tokens)) < 0.05


def test_low_bit_types_in_one_file(synth, lathe, tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 256}
    oracle = make_model("qwen3_moe", num_experts=3, num_experts_per_tok=2, **sizes)
    path, floats = write_pair(synth, save_gguf(oracle, tmp_path), synth.LOW_BIT_TYPES)
    assert_same_model(path, floats)

    def types_of(file):
        return json.loads(lathe("inspect", file, "--json").stdout)["types"]

    names = {kind.name for kind in synth.LOW_BIT_TYPES}
    assert {row["type"] for row in types_of(path)} == names | {"F32"}
    for name, flags in [("copy.gguf", []), ("copy.apr", []), ("folder", ["--type", "f32"])]:
        lathe("convert", path, tmp_path / name, *flags, "--threads", 1)
        assert_same_model(tmp_path / name, floats)
        assert flags or types_of(tmp_path / name) == types_of(path)


# Gemma rounds the root of its width unless its table is F32, so that root is whole here.
@pytest.mark.parametrize(("variant", "width"), [("qwen3_moe", 320), ("gemma4_text-experts", 64)])
@pytest.mark.parametrize("first", [0, 1])
def test_types_with_a_tensor_of_scales(variant, width, first, synth, lathe, tmp_path):
    oracle = make_model(variant, hidden_size=width, moe_intermediate_size=64)
    kinds = list(synth.UNSCALED_DEVIATIONS)
    path, floats = write_pair(synth, save_gguf(oracle, tmp_path), [kinds[first], kinds[1 - first]])
    assert_same_model(path, floats)
    report = json.loads(lathe("inspect", path, "--json").stdout)
    for rows in report["types"], report["tensors"]:
        assert {row["type"] for row in rows} == {"F32", "F8_E4M3", "NVFP4"}
    lathe("convert", path, tmp_path / "wide.gguf", "--type", "f32", "--threads", 1)
    assert_same_model(tmp_path / "wide.gguf", floats)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("scale", np.ones(2, np.float32), "attn_q.scale should hold one F32 number"),
        ("scale", np.ones(1, np.float16), "attn_q.scale should hold one F32 number"),
        ("scale", np.full(1, np.nan, np.float32), "attn_q.scale holds no usable scale"),
        ("weight", np.ones((256, 256), np.float32), "attn_q.scale has no place"),
        ("weight", np.ones((256, 256), np.int8), "attn_q.weight has type I8"),
    ],
)
def test_bad_scales_and_types_are_named(name, tensor, cause, synth, tmp_path):
    source = save_gguf(make_model("llama", num_hidden_layers=1), tmp_path)
    changed = {f"blk.0.attn_q.{name}": tensor}
    path, _ = write_pair(synth, source, [synth.Type.NVFP4], lambda found: found.update(changed))
    with pytest.raises(LatheError, match=cause):
        Model(path)

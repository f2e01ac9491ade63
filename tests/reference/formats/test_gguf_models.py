"""Files that llama.cpp's tools quantised or split, against llama.cpp and the gguf package."""

import gguf
import numpy as np
import pytest
import torch
from gguf_files import llama_cpp_logits, quantise, run_tool, write_gguf
from library import LatheError, Model, mean_kl, relative_error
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

"""Trained weights over 1,000 positions of prose, against transformers in float32.

Run with `-s` to see the figures.
"""

import shutil

import pytest
import torch
from conftest import full
from gguf_files import llama_cpp_logits, quantise, write_gguf
from library import Model, mean_kl
from safetensors.torch import load_file, save_file
from tiny_models import PROSE, transformers_logits
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

POSITIONS = 1000


@pytest.fixture(scope="module")
def passage(real_model):
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    tokens = tokenizer.encode(PROSE)[:POSITIONS]
    assert len(tokens) == POSITIONS
    return tokens


@pytest.fixture(scope="module")
def truth(real_model, passage):
    oracle = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    return transformers_logits(oracle, passage)


def widen(source, folder):
    """The same function with a third more width, all zeros, so that rows divide by 256."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = AutoConfig.from_pretrained(source)
    assert (config.hidden_size, config.num_attention_heads) == (576, 9)
    config.update({"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4})
    config.rms_norm_eps *= 0.75  # the zeros lower each mean square by a quarter
    config.save_pretrained(folder)
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        padding = [n for size in reversed(tensor.shape) for n in (0, size // 3 * (size <= 576))]
        padded = torch.nn.functional.pad(tensor, padding)
        tensors[name] = padded.float() * 0.75**0.5 if "norm" in name else padded
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def sources(real_model, tmp_path_factory):
    """Gives the "real" or "widened" model as a 16-bit GGUF file."""
    folder = tmp_path_factory.mktemp("accuracy")

    def source(name):
        path = folder / f"{name}.gguf"
        if not path.exists():
            weights = widen(real_model, folder / name) if name == "widened" else real_model
            write_gguf(weights, path, "BF16", "smollm")
        return path

    yield source
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("form", "device"),
    [("folder", "cpu"), full("folder", "reference"), full("real", "cpu"), full("widened", "cpu")],
)
def test_16_bits(form, device, real_model, sources, passage, truth):
    with Model(real_model if form == "folder" else sources(form), device) as model:
        logits = model.logits(passage)
    same_top = (logits.argmax(-1) == truth.argmax(-1)).mean()
    divergence = mean_kl(truth, logits)
    print(f"\n{form} on {device}: same top token {same_top:.1%}, mean KL {divergence:.2g}")
    assert same_top >= 0.99
    assert divergence < 0.001


@pytest.mark.parametrize(
    ("form", "kind", "positions"),
    [
        # Rows of 576 make this a mix of Q5_0, Q8_0, Q4_K and Q6_K. llama.cpp's time is the cost.
        ("real", "Q4_K_M", 112),
        *(
            full("real", kind, POSITIONS)
            for kind in ["Q8_0", "Q4_K_M", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
        ),
        *(full("widened", kind, POSITIONS) for kind in ["Q4_K_M", "Q5_K_M", "Q6_K"]),
    ],
)
def test_quantised(form, kind, positions, real_model, llama_cpp, sources, passage, truth):
    path = quantise(llama_cpp, sources(form), kind)
    text = AutoTokenizer.from_pretrained(real_model).decode(passage[:positions])
    tokens, logits = llama_cpp_logits(llama_cpp, path, text)
    assert tokens == passage[:positions]
    truth = truth[:positions]
    theirs = mean_kl(truth, logits)
    with Model(path) as model:
        ours = mean_kl(truth, model.logits(tokens))
    path.unlink()
    print(f"\n{form} {kind}: mean KL {ours:.5f}, llama.cpp {theirs:.5f}, {ours / theirs:.2f}x")
    assert theirs < 0.5, "the file itself is wrong"
    assert ours <= 1.1 * theirs


@pytest.mark.full
@pytest.mark.parametrize(
    ("form", "kind"),
    [
        *(("widened", kind) for kind in ["Q4_K_M", "Q6_K", "Q3_K_M"]),
        *(("real", kind) for kind in ["Q8_0", "Q4_0", "IQ4_NL"]),
    ],
)
def test_what_mlx_adds_to_a_quantised_file(form, kind, llama_cpp, sources, passage, truth):
    """The figures of docs/metal.md. MLX's CPU device is slow, so there are few positions."""
    path, tokens = quantise(llama_cpp, sources(form), kind), passage[:100]
    with Model(path, "reference") as exact, Model(path, "mlx") as mlx, Model(path) as cpu:
        decoded = exact.logits(tokens)
        added, added_on_cpu = (mean_kl(decoded, model.logits(tokens)) for model in (mlx, cpu))
    path.unlink()
    own = mean_kl(truth[: len(tokens)], decoded)
    print(f"\n{form} {kind}: the file {own:.2g}, MLX {added:.2g}, the CPU {added_on_cpu:.2g}")
    assert added < 0.002

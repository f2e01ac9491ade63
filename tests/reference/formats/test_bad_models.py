"""Damaged, incomplete and unsupported models: one line that names the cause, and exit status 1."""

import codecs
import json
import re
import shutil

import gguf
import pytest
from gguf_files import write_gguf
from safetensors.torch import load_file, save_file
from tiny_models import make_model, rotary, save_model

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
GENERATE = ["Hello", "--raw", "-n", 4, "--temperature", 0, "--threads", 1]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    return save_model(make_model("qwen2", **sizes), tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def refused(lathe):
    def check(path, cause):
        result = lathe("run", path, *GENERATE, status=1)
        assert result.stdout == ""
        assert len(result.stderr.splitlines()) == 1, result.stderr
        assert re.search(cause, result.stderr), result.stderr

    return check


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "rwkv"}, 'family "rwkv".*models.md lists'),
        ({"intermediate_size": 97}, r"gate_proj.weight has shape \[96, 64\].*\[97, 64\]"),
        ({"num_hidden_layers": 3}, "layer_types = .* an item for each layer"),
        ({"num_hidden_layers": 1024, "layer_types": None}, "layers.2.input_.* is missing"),
        ({"num_hidden_layers": 2_000_000_000}, "more than 1024 layers"),
        ({"num_hidden_layers": 1}, r"tensor model.layers.1.\S+ has no place"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "64"}, 'hidden_size = "64"'),
        ({"num_attention_heads": 0}, "num_attention_heads = 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        (rotary("longrope"), "lacks long_factor"),
        (rotary("linear"), "lacks factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised by hqq"),
    ],
)
def test_configuration(changes, cause, folder, refused):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    refused(folder, cause)


@pytest.mark.parametrize("extension", ["gguf", "safetensors"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[:-1], "is truncated: tensor"),
        (lambda whole: whole[:200], "is truncated"),
        (lambda whole: b"", "is empty"),
        (lambda whole: bytes(len(whole)), "is corrupt"),
        (lambda whole: LFS_POINTER.encode(), "Git LFS pointer.*git lfs pull"),
        (lambda whole: b"<!DOCTYPE html><html>", "is a web page"),
    ],
)
def test_damaged_weights(extension, damage, cause, folder, refused):
    path = folder / f"model.{extension}"
    if extension == "gguf":
        write_gguf(folder, path)
    path.write_bytes(damage(path.read_bytes()))
    refused(path, f"{path.name} .*{cause}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda t: t.double(), "has type F64"), (lambda t: t / 0, "holds NaN or infinity")],
)
def test_unusable_tensor(change, cause, folder, refused):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"] = change(tensors["model.norm.weight"])
    save_file(tensors, folder / "model.safetensors")
    refused(folder, f"model.norm.weight {cause}")


def test_rotary_divisor_of_zero(tmp_path, refused):
    path = write_gguf(save_model(make_model("llama-3"), tmp_path), tmp_path / "model.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["rope_freqs.weight"].data[3] = 0
    refused(path, "rope_freqs.weight holds a number that is not positive")


def test_suppressed_tokens_are_ids(folder, refused):
    (folder / "generation_config.json").write_text('{"suppress_tokens": [5, "<|im_end|>"]}')
    refused(folder, "suppress_tokens should list token ids")


def test_a_window_too_wide_for_memory_shortens_the_context(tmp_path, lathe):
    """One whole window would take 2 TB."""
    reach = {"sliding_window": 1 << 24, "max_position_embeddings": 1 << 24}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 512}
    folder = save_model(make_model("mistral", hidden_size=32, **reach, **heads), tmp_path)
    result = lathe("run", folder, *GENERATE)
    assert re.search(rf"the context is \d+ tokens, not the model's {1 << 24}", result.stderr)
    assert result.stdout == lathe("run", folder, *GENERATE, "--context", 64).stdout


def test_missing_shard(tmp_path, refused):
    folder = save_model(make_model("llama"), tmp_path, max_shard_size="2MB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    refused(folder, f"{shard.name}, a part of this model, is missing")


def test_index_stays_in_its_folder(folder, refused):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"model.norm.weight": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(folder, "does not place tensor model.norm.weight in a file of its folder")


def test_pytorch_weights_leave_the_tokenizer_usable(folder, original, lathe, refused):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "only PyTorch weights")
    ids = [lathe("tokenize", path, stdin="The ferry").stdout for path in (folder, original)]
    assert ids[0] == ids[1]


def test_broken_or_absent_configuration(folder, refused):
    (folder / "config.json").write_text('{\n  "model_type": llama\n}')
    refused(folder, "config.json: invalid JSON at line 2")
    (folder / "config.json").unlink()
    refused(folder, "no config.json")
    (folder / "adapter_config.json").write_text("{}")
    refused(folder, "holds an adapter")


def test_settings_saved_on_windows(folder, original, lathe):
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert lathe("run", folder, *GENERATE).stdout == lathe("run", original, *GENERATE).stdout


def test_folder_of_gguf_files(original, tmp_path, lathe, refused):
    refused(tmp_path, "holds no .safetensors or .gguf")
    path = write_gguf(original, tmp_path / "first.gguf")
    (tmp_path / "._first.gguf").write_text("left by macOS")
    assert lathe("run", tmp_path, *GENERATE).stdout == lathe("run", original, *GENERATE).stdout
    shutil.copy(path, tmp_path / "second.gguf")
    refused(tmp_path, "more than one model .first.gguf, second.gguf")

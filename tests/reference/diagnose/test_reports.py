"""What `inspect` and `verify` say of models with experts, windows or recurrent layers."""

import json
import re

import pytest
import torch
from gguf_files import write_gguf
from safetensors.torch import load_file, save_file
from tiny_models import FULL, PROSE, SLIDING, edit_json, make_model, save_model

HEADS = r"attention +4 heads of size 32 \(2 for keys and values"
EXPERTS = r"experts +3 of 6 for each token, of width "
LINES = {
    "qwen3_moe": [HEADS + r"\), in 2 layers", EXPERTS + "32, in 2 layers"],
    "gpt_oss": [HEADS + r"\), window 24, in 1 layer\n", EXPERTS + "64, in 2 layers"],
    "qwen3_5_moe_text": ["recurrent +6 heads with a state of 32 by 32, in 2 layers", EXPERTS],
    "gemma4_text-experts": [r"size 64 \(1 for keys and values\), in 1 layer\n", EXPERTS],
    "gemma4_text-small": [HEADS + r", borrowed\), window 24, in 1 layer\n"],
}


@pytest.fixture(scope="module", params=LINES)
def tiny(request, tmp_path_factory):
    oracle = make_model(request.param)
    return request.param, oracle, save_model(oracle, tmp_path_factory.mktemp(request.param))


def test_inspect(tiny, lathe):
    variant, oracle, folder = tiny
    text = lathe("inspect", folder, "--plan", "--device", "cpu", "--threads", 1).stdout
    for line in LINES[variant]:
        assert re.search(line, text), text
    report = json.loads(lathe("inspect", folder, "--json").stdout)
    in_experts = sum(
        parameter.numel()
        for name, parameter in oracle.named_parameters()
        if ".experts." in name and parameter.ndim == 3
    )
    assert report["idle_parameters"] == in_experts // 2
    assert (report["sequence_bytes"] > 0) == (variant != "qwen3_moe")
    assert bool(re.search(r"\d  experts .*down", text)) == (in_experts > 0)


def test_inspect_counts_experts_that_are_packed_in_bytes(lathe, tmp_path):
    oracle = make_model("gpt_oss")
    weights = save_model(oracle, tmp_path) / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(weights).items()}
    for name in [name for name, t in tensors.items() if t.ndim == 3]:
        count, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.zeros(count, rows, columns // 32, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.zeros(count, rows, columns // 32, dtype=torch.uint8)
    save_file(tensors, weights)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    report = json.loads(lathe("inspect", tmp_path, "--json").stdout)
    assert report["parameters"] == oracle.num_parameters()
    assert report["weight_bytes"] == sum(t.nbytes for t in tensors.values())
    assert report["weight_bytes"] == sum(kind["bytes"] for kind in report["types"])


def test_verify(tiny, lathe, tmp_path):
    variant, _, folder = tiny
    path = write_gguf(folder, tmp_path / "model.gguf", "Q8_0")
    command = ["verify", path, "--device", "cpu", "--threads", 1]
    slides = variant.startswith(("gpt_oss", "gemma"))
    report = json.loads(lathe(*command, "--json").stdout)
    assert report["agree"]
    assert report["window"] == (20 if slides else 0)
    assert (report["routes"] > 0) == (variant != "gemma4_text-small")
    report = json.loads(lathe(*command, "--json", "--prompt", PROSE[:400]).stdout)
    assert report["agree"]
    assert report["window"] == (24 if slides else 0)
    assert ("was not passed" in lathe(*command, "--prompt", PROSE[:30]).stdout) == slides


def test_verify_is_inconclusive_on_a_model_that_magnifies_rounding(lathe, tmp_path):
    deep = make_model("gemma4_text-small", num_hidden_layers=32, layer_types=[SLIDING, FULL] * 16)
    path = write_gguf(save_model(deep, tmp_path), tmp_path / "model.gguf", "Q8_0")
    options = ["--device", "cpu", "--threads", 1]
    assert "inconclusive" in lathe("verify", path, *options, status=3).stdout
    report = json.loads(lathe("verify", path, *options, "--json", status=3).stdout)
    assert (report["verdict"], report["agree"]) == ("inconclusive", False)
    assert report["largest_logit_error"] > report["logit_tolerance"] == 0.25
    assert json.loads(lathe("verify", tmp_path, *options, "--json").stdout)["verdict"] == "agree"

"""Draft heads, in the real engine. A mistake in one would only lower its acceptance rate, so each
draft's logits are held to transformers'. tests/scripted/draft_rig.c runs the requests."""

import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import BUILD, full, one_line
from library import relative_error
from safetensors.torch import load_file, save_file
from tiny_heads import with_assistant, with_eagle3, with_mtp
from tiny_models import FULL, edit_json

HEADS = {
    "mtp": functools.partial(with_mtp, "qwen3_5_text"),
    # Every expert is chosen, so that rounding cannot choose others than transformers does.
    "mtp-experts": functools.partial(with_mtp, "qwen3_5_moe_text", in_own_gguf=True, num_experts=3),
    "mtp-next": functools.partial(with_mtp, "qwen3_next"),
    "assistant": functools.partial(with_assistant, "gemma4_text-dense"),
    "assistant-small": functools.partial(with_assistant, "gemma4_text-small"),
    "eagle3": functools.partial(with_eagle3, "llama"),
    "eagle3-speculators": functools.partial(with_eagle3, "qwen3", is_speculators=True),
}
USUAL = ["mtp", "assistant", "eagle3"]
EVERY = [name if name in USUAL else full(name) for name in HEADS]
SHIM = BUILD / "liblathe-cuda-shim.so"
# The CPU's keys and values are in f16, and on CUDA so are the weights and activations.
BOUNDS = {"reference": 1e-4, "cpu": 4e-3, SHIM: 1e-2}
GREEDY = ["Once upon", "--temperature", 0, "--max-tokens", 12, "--threads", 1]
not_on_macos = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no CUDA shim")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return functools.cache(lambda name: HEADS[name](tmp_path_factory.mktemp("head")))


def run_rig(model, head, device, cpu_layers=0):
    """The three requests without the head, and the three with it, each with its drafts."""
    command = [BUILD / "tests/draft_rig", model, head or "-", device, str(cpu_layers)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    requests, drafts = [], []
    for line in map(json.loads, result.stdout.splitlines()):
        if "depth" in line:
            drafts.append(line)
        else:
            requests.append(line | {"drafts": drafts})
            drafts = []
    return requests[:3], requests[3:]


def check_drafts(headed, request, bound):
    """The first run of drafts and the last, which follows rejections, each four deep."""
    drafts = request["drafts"]
    starts = [i for i in range(len(drafts) - 3) if drafts[i + 3]["depth"] == 3]
    assert len(starts) > 1
    for start in (starts[0], starts[-1]):
        seen = request["tokens"][: drafts[start]["position"]]
        fed = [draft["token"] for draft in drafts[start : start + 4]]
        assert fed[0] == request["tokens"][len(seen)]
        for depth in (0, 3):
            truth = headed.draft(seen, fed[: depth + 1])
            logits = np.array(drafts[start + depth]["logits"])
            shortlist = np.flatnonzero(logits > -1e30)[-1] + 1
            is_known = np.isfinite(truth) & (np.arange(len(truth)) < shortlist)
            assert shortlist >= len(truth) / 2  # the prompt's tokens reach that far
            assert relative_error(truth[is_known], logits[is_known]) < bound
            assert (logits[~is_known] < -1000).all()


def check(headed, paths, device, cpu_layers=0):
    plain, drafted = run_rig(*paths, device, cpu_layers)
    for without, request in zip(plain, drafted, strict=True):
        assert request["replies"] == without["replies"]  # tokens and log-probabilities, to the bit
        assert request["cached"] == without["cached"]
        assert 0 == without["drafted"] < request["accepted"] < request["drafted"]
        # Only rejected tokens are run beyond the reply's own: none is run twice.
        assert request["rows"] == without["rows"] + request["drafted"] - request["accepted"]
    assert drafted[1]["cached"] == len(drafted[0]["tokens"]) - 1
    for request in drafted[:2]:
        check_drafts(headed, request, BOUNDS[device])


@pytest.mark.parametrize("device", ["cpu", full("reference")])
@pytest.mark.parametrize("name", EVERY)
def test_from_safetensors(make, name, device):
    headed = make(name)
    check(headed, (headed.folder, headed.head), device)


@pytest.mark.parametrize("name", EVERY)
def test_from_gguf(make, name, tmp_path):
    check(make(name), make(name).write_gguf(tmp_path), "cpu")


@not_on_macos
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "cpu_layers"),
    [("mtp", 0), ("eagle3", 0), ("assistant", 0), ("mtp-experts", 2), ("assistant", 2)],
)
def test_on_cuda(make, name, cpu_layers, monkeypatch):
    # Otherwise each load times whether prompts should bring the CPU's layers over, and may differ.
    monkeypatch.setenv("LATHE_CUDA_TUNE", "convey_from=16")
    headed = make(name)
    check(headed, (headed.folder, headed.head), SHIM, cpu_layers)


@pytest.mark.parametrize(
    ("variant", "kind"), [("granitemoehybrid-mamba", "mamba"), ("lfm2", "conv")]
)
def test_other_states_take_drafts_back(variant, kind, tmp_path):
    headed = with_eagle3(variant, tmp_path, layer_types=[kind, kind, FULL] * 2 + [kind])
    check(headed, (headed.folder, headed.head), "cpu")


def test_the_models_matrices_are_not_stored_again(make):
    headed = make("mtp")
    plain, drafted = run_rig(headed.folder, None, "cpu")
    tensors = load_file(headed.folder / "model.safetensors")
    own = sum(t.nbytes for name, t in tensors.items() if name.startswith("mtp.") and t.ndim == 2)
    assert drafted[0]["weight_bytes"] - plain[0]["weight_bytes"] == own


def test_tokens_that_the_text_lacks_get_no_logits(make):
    _, drafted = run_rig(make("mtp").folder, None, "cpu")
    logits = np.array(drafted[0]["drafts"][0]["logits"])
    assert (logits[:256] > -1e30).all() and (logits[-32:] <= -1e30).all()


def test_a_models_own_head_is_used_unless_refused(lathe, make):
    used = lathe("run", make("mtp").folder, *GREEDY, "--no-lookup", "--verbose")
    unused = lathe(
        "run", make("mtp").folder, *GREEDY, "--no-lookup", "--verbose", "--no-draft-head"
    )
    assert used.stdout == unused.stdout
    assert "guessed:" in used.stderr and "guessed:" not in unused.stderr


def test_a_damaged_head_is_done_without(lathe, make, tmp_path):
    folder = shutil.copytree(make("mtp").folder, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    del tensors["mtp.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    result = lathe("run", folder, *GREEDY)
    assert "without the model's draft head" in result.stderr and "mtp.norm.weight" in result.stderr
    assert result.stdout == lathe("run", make("mtp").folder, *GREEDY).stdout


def run_beside(folder, trouble, choices=1, adapter=None):
    command = [BUILD / "tests/head_rig", folder, adapter or "-", trouble, str(choices)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("trouble", ["none", "memory", "unsupported", "crowding"])
def test_a_head_gives_way_to_the_model_and_its_adapter(make, tmp_path, trouble):
    """The output matrix has another place in a plan with a head."""
    folder, config = make("mtp").folder, make("mtp").model.config
    shapes = {"A": (4, config.hidden_size), "B": (config.vocab_size, 4)}
    generator = torch.Generator().manual_seed(0)
    pair = {
        f"base_model.model.lm_head.lora_{side}.weight": torch.randn(shape, generator=generator) / 8
        for side, shape in shapes.items()
    }
    save_file(pair, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["lm_head"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    found, plain = (run_beside(folder, each, adapter=tmp_path) for each in (trouble, "unwanted"))
    assert found["logprobs"] == plain["logprobs"] != run_beside(folder, "unwanted")["logprobs"]
    assert (found["head_steps"] > 0) == (trouble == "none")


def test_a_head_rests_while_many_replies_run(make):
    busy, plain = (run_beside(make("mtp").folder, each, 9) for each in ("none", "unwanted"))
    assert busy["logprobs"] == plain["logprobs"]
    assert 0 < busy["head_steps"] <= 2  # for the prompt
    assert busy["steps_ahead"] == plain["steps_ahead"] > 0


def test_the_wrong_head_is_refused(lathe, make, tmp_path):
    def refusal(model, head):
        return one_line(lathe("run", model, "--draft", head, *GREEDY, status=1))

    eagle, assistant = make("eagle3"), make("assistant")
    assert "needs a Gemma 4 model" in refusal(eagle.folder, assistant.head)
    assert "this is a draft head" in one_line(lathe("run", eagle.head, *GREEDY, status=1))
    _, mtp_file = make("mtp-experts").write_gguf(tmp_path)
    assert "needs a Qwen3.5 or Qwen3-Next model" in refusal(eagle.folder, mtp_file)
    head = shutil.copytree(eagle.head, tmp_path / "head")
    edit_json(head / "config.json", eagle_aux_hidden_state_layer_ids=[1, 2, 8])
    assert "it reads layer 8, and the model has 7" in refusal(eagle.folder, head)
    edit_json(head / "config.json", ["eagle_aux_hidden_state_layer_ids"], target_hidden_size=64)
    assert "width is 64, and this one's is 96" in refusal(eagle.folder, head)
    edit_json(head / "config.json", ["target_hidden_size"])
    tensors = load_file(head / "model.safetensors")
    for wrong in [tensors["d2t"] + 512, tensors["d2t"] - 512, tensors["d2t"].int()]:
        save_file(tensors | {"d2t": wrong}, head / "model.safetensors")
        assert "tensor d2t should list" in refusal(eagle.folder, head)

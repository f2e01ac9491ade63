"""Tiny random models of each family, against transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from gguf_files import write_gguf
from library import LatheError, Model, log_softmax, relative_error
from tiny_models import (
    PROSE,
    STRETCH,
    VARIANTS,
    edit_json,
    make_model,
    rotary,
    save_model,
    tokenizer,
    transformers_logits,
)

TOKENS = tokenizer().encode(PROSE)[:100]
# The reference differs from transformers by the order of its sums; the others also by an f16 cache.
TOLERANCE = {"reference": 5e-5, "cpu": 3e-3, "mlx": 3e-3}


def assert_matches(path, oracle, device="reference", tokens=TOKENS):
    with Model(path, device) as model:
        error = relative_error(transformers_logits(oracle, tokens), model.logits(tokens))
    assert error < TOLERANCE[device]


@pytest.fixture(scope="module", params=VARIANTS)
def tiny(request, tmp_path_factory):
    oracle = make_model(request.param)
    return oracle, save_model(oracle, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("device", TOLERANCE)
def test_prompt(tiny, device):
    oracle, folder = tiny
    assert_matches(folder, oracle, device)


@pytest.mark.parametrize("device", TOLERANCE)
def test_cached_decoding(tiny, device):
    oracle, folder = tiny
    prompt = TOKENS[:25]
    with Model(folder, device) as model:
        reply, logprobs = zip(*model.generate(prompt, 45), strict=True)
        tokens = [*prompt, *reply]
        resumed = np.concatenate([model.logits(tokens[: n + 1], n) for n in range(60, 70)])
    expected = transformers_logits(oracle, tokens)
    assert relative_error(expected[60:], resumed) < TOLERANCE[device]
    expected_logprobs = log_softmax(expected)[np.arange(24, 69), reply]
    # Logits have a spread of about 1, so the same bound suits one of them, with room for the tail.
    assert np.abs(expected_logprobs - logprobs).max() < 4 * TOLERANCE[device]


@pytest.mark.parametrize("device", TOLERANCE)
def test_as_gguf(tiny, device, tmp_path):
    oracle, folder = tiny
    assert_matches(write_gguf(folder, tmp_path / "model.gguf"), oracle, device)


def test_transformers_4_spelling(tiny, tmp_path):
    oracle, folder = tiny
    folder = shutil.copytree(folder, tmp_path / "old")
    scaling = dict(oracle.config.rope_parameters)
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    edit_json(
        folder / "config.json",
        remove=["rope_parameters", "layer_types"],
        rope_theta=theta,
        rope_scaling=None if scaling["type"] == "default" else scaling,
    )
    assert_matches(folder, oracle)


@pytest.mark.parametrize("device", TOLERANCE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_16_bit_weights(device, dtype, tmp_path):
    rounded = make_model("qwen3").to(dtype)
    folder = save_model(rounded, tmp_path / "modèle à part", max_shard_size="1MB")
    oracle = make_model("qwen3")
    oracle.load_state_dict(rounded.state_dict())
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2
    assert_matches(folder, oracle, device)
    assert_matches(shards[1], oracle, device)
    (folder / "model.safetensors.index.json").unlink()
    assert_matches(folder, oracle, device)


def test_tied_weights_saved_under_the_name_of_the_head(tmp_path):
    oracle = make_model("qwen2")
    weights = save_model(oracle, tmp_path) / "model.safetensors"
    safetensors.torch.save_model(oracle, weights)
    assert "model.embed_tokens.weight" not in safetensors.torch.load_file(weights)
    assert_matches(tmp_path, oracle, "cpu")


# What the published config.json files say beside their sizes, in their own spelling.
PUBLISHED = {
    "qwen2": {"rope_theta": 1e6, "sliding_window": 32768, "use_sliding_window": False}
    | {"max_position_embeddings": 32768, "max_window_layers": 1, "use_mrope": False},
    "qwen3": {"rope_theta": 1000000, "rope_scaling": None, "sliding_window": None}
    | {"max_position_embeddings": 40960, "use_sliding_window": False, "attention_bias": False},
    "mistral": {"rope_theta": 1e6, "sliding_window": None, "max_position_embeddings": 32768},
    "llama-tied": {"rope_theta": 5e5, "max_position_embeddings": 131072, "mlp_bias": False}
    | {"pretraining_tp": 1, "eos_token_id": [1, 2]}
    | {
        "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192}
        | {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
}


@pytest.mark.parametrize("variant", PUBLISHED)
def test_published_settings(variant, tmp_path):
    path = save_model(make_model(variant), tmp_path) / "config.json"
    config = json.loads(path.read_text())
    for newer in ["rope_parameters", "layer_types"]:
        config.pop(newer, None)
    path.write_text(json.dumps(config | PUBLISHED[variant]))
    assert_matches(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "cpu")
    with Model(tmp_path) as model:
        assert model.info.context == PUBLISHED[variant]["max_position_embeddings"]


@pytest.mark.parametrize("device", TOLERANCE)
def test_awkward_sizes(device, tmp_path):
    sizes = {"hidden_size": 120, "intermediate_size": 200, "vocab_size": 515, "head_dim": 80}
    oracle = make_model("llama", num_attention_heads=6, **sizes)
    assert_matches(save_model(oracle, tmp_path), oracle, device)


@pytest.mark.parametrize(
    "settings",
    [
        rotary("yarn", truncate=False, **STRETCH),
        rotary("yarn", beta_fast=8, beta_slow=2, attention_factor=0.9, **STRETCH),
        rotary("yarn", mscale=0.7, mscale_all_dim=1.3, **STRETCH),
        rotary("llama3", low_freq_factor=2.0, high_freq_factor=8.0, **STRETCH),
        rotary("dynamic", factor=2.0),
    ],
)
def test_rotary_scaling_far_beyond_the_original_context(settings, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    oracle = make_model("llama", num_hidden_layers=1, **sizes, **settings)
    assert_matches(save_model(oracle, tmp_path), oracle, tokens=tokenizer().encode(PROSE)[:1200])


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("mistral", {"sliding_window": 40}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
        ("qwen2-yarn", {"max_position_embeddings": 256}),
    ],
)
def test_windows_and_context(variant, changes, tmp_path):
    oracle = make_model(variant, **changes)
    with Model(save_model(oracle, tmp_path), "reference") as model:
        assert model.info.context == 2048
    assert_matches(tmp_path, oracle)
    edit_json(tmp_path / "config.json", remove=["layer_types"])
    assert_matches(tmp_path, oracle, "cpu")


@pytest.mark.parametrize(
    ("pooling", "rows"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, slice(-1, None)),
        ({"pooling_mode_mean_tokens": True}, slice(None)),
        ({"pooling_mode": "cls"}, slice(1)),
    ],
)
def test_embedding_model_without_a_head(pooling, rows, tmp_path):
    oracle = make_model("qwen3").model
    (save_model(oracle, tmp_path) / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    pooled = oracle(torch.tensor([TOKENS])).last_hidden_state[0, rows].mean(0).detach().numpy()
    with Model(tmp_path, "reference") as model:
        error = relative_error(pooled / np.linalg.norm(pooled), model.embed(TOKENS))
        assert error < TOLERANCE["reference"]
        with pytest.raises(LatheError, match="no output head"):
            list(model.generate(TOKENS, 1))


def test_sampling_defaults_come_from_the_model(tmp_path):
    wanted = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125}
    settings = save_model(make_model("qwen2"), tmp_path) / "generation_config.json"
    edit_json(settings, do_sample=True, repetition_penalty=1.25, **wanted)
    with Model(tmp_path, "reference") as model:
        request = model.request()
    assert {name: getattr(request, name) for name in wanted} == wanted
    assert request.repeat_penalty == 1.25
    edit_json(settings, do_sample=False)
    with Model(tmp_path, "reference") as model:
        assert model.request().temperature == 0


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_1"])
def test_cpu_logits_do_not_depend_on_batch_chunking_or_threads(kind, tmp_path):
    path = write_gguf(save_model(make_model("qwen3"), tmp_path), tmp_path / "model.gguf", kind)
    tokens = tokenizer().encode(PROSE)[:600]
    with Model(path) as model:
        alone = model.logits(tokens)
        reply = list(model.generate(tokens[:50], 40))
    for threads in (2, 3):
        with Model(path, threads=threads) as model:
            ends = [1, 2, 5, 31, 32, 33, 34, 97, 200, 201, 600]
            chunks = [model.logits(tokens[:b], a) for a, b in zip([0, *ends], ends, strict=False)]
            assert np.array_equal(np.concatenate(chunks), alone)
            streams = [model.generate(tokens[:50], 40) for _ in range(5)]
            prompts = [tokens[::-1], tokens, tokens[7:90], tokens[:333]]
            with ThreadPoolExecutor(len(prompts)) as pool:
                together = list(pool.map(model.logits, prompts))
            assert [list(stream) for stream in streams] == [reply] * 5
            assert np.array_equal(together[1], alone)
            assert np.array_equal(together[3], alone[:333])

"""Muse Glimmer and Qwen4-Exp. The released gguf package knows neither, so their files are written
here, as llama.cpp's conversion/muse_glimmer.py and conversion/qwen4exp.py write them."""

import json
import re
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
import transformers
from conftest import finish_gguf, full, one_line
from gguf_files import add_tokenizer, delta_net_tensor, interleave_halves
from library import EVENT_TOKEN, LatheError, Model, log_softmax, relative_error
from mock_hub import mock_hub
from safetensors.torch import load_file, save_file
from test_convert import EXACT
from test_cuda import GREEDY, SHIM
from test_families import TOKENS, TOLERANCE
from tiny_models import (
    DELTA_NET,
    EXPERTS,
    SIZES,
    WINDOW,
    edit_json,
    make_model,
    randomise,
    rotary,
    save_model,
    transformers_logits,
)

MUSE = SIZES | WINDOW | rotary("default") | {"num_hidden_layers": 5, "qk_scale_factor": 1.7}
MUSE |= {"output_multiplier": 1.5, "final_logit_softcapping": 3.0}
MUSE_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
MUSE_TOWER |= {"num_attention_heads": 2}
# A query sees 3 groups of 4 positions, so most see a small part of their context.
QWEN4 = SIZES | DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64}
QWEN4 |= {"num_hidden_layers": 4, "output_gate_type": "sigmoid", "hc_count": 3, "hc_lowrank": 32}
QWEN4 |= {"indexer_n_heads": 6, "indexer_kv_heads": 1, "indexer_head_dim": 24}
QWEN4 |= {"indexer_budget": 12, "indexer_compress_ratio": 4}
QWEN4 |= {"ple_layer_ids": [3], "heads_per_ngram": 2, "ple_embed_dim": 128}
QWEN4 |= {"ngram_vocab_size_base": 300, "split_ngram_parts": 3}
EOS = SIZES["eos_token_id"]


def make_muse(**changes):
    config = transformers.MuseGlimmerConfig(
        text_config=MUSE | changes,
        vision_config=dict(MUSE_TOWER),
        out_hidden_size=64,
        projector_hidden_size=16,
    )
    return randomise(transformers.MuseGlimmerForConditionalGeneration(config))


def make_qwen4(**changes):
    config = transformers.Qwen4ExpTextConfig(**json.loads(json.dumps(QWEN4 | changes)))
    model = randomise(transformers.Qwen4ExpForCausalLM(config))
    for name, parameter in model.named_parameters():
        parameter.data -= int("norm" in name and "linear_attn" not in name)  # which gain a one
    return model


def without_near_ties(oracle, tokens):
    """As in expert_ties.py, and for the groups of positions that an indexer chooses too."""
    tokens, top_k = list(tokens), torch.topk

    def watch(scores, k, dim):
        if k < scores.shape[-1]:
            best = top_k(scores, k + 1).values.reshape(len(tokens), -1)
            torn.extend((best[:, -2] - best[:, -1] <= 0.004 * best[:, -2].clamp(0)).nonzero())
        return top_k(scores, k, dim)

    while True:
        torn = []
        with mock.patch("torch.topk", watch), mock.patch("torch.Tensor.topk", watch):
            transformers_logits(oracle, tokens)
        if not torn:
            return tokens
        tokens[int(min(torn))] = (tokens[int(min(torn))] + 1) % SIZES["vocab_size"]


def saved(oracle, folder, length=70, **options):
    tokens = list(TOKENS[:length])
    tokens[20], tokens[40:42] = EOS, [EOS, EOS]  # which start the n-grams afresh
    tokens = without_near_ties(oracle, tokens)
    return SimpleNamespace(
        oracle=oracle,
        folder=save_model(oracle, folder / "saved", **options),
        tokens=tokens,
        logits=transformers_logits(oracle, tokens),
    )


def assert_runs(model, path, device="reference", **options):
    with Model(path, device, **options) as loaded:
        assert relative_error(model.logits, loaded.logits(model.tokens)) < TOLERANCE[device]


# ---- GGUF ----

COUNTS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "intermediate_size": "feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
}
HASH_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}
NEW_NAMES = {
    r"model\.layers\.(\d+)\.attn_hyper_connection\.": r"blk.\1.hc_attn_",
    r"model\.layers\.(\d+)\.mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"_hc_norm\.(?<!output_hc_norm\.)": "_norm.",
    "input_mix_weight_|block_": "",
    "inject_weight": "inject",
    r"model\.layers\.(\d+)\.ple\.(\w+?)(_proj)?\.": r"blk.\1.ple_\2.",
    r"model\.layers\.(\d+)\.self_attn\.indexer\.(.)_layernorm": r"blk.\1.indexer.\2_norm",
}
FUSIONS = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "hc_attn_down_inject": ["hc_attn_down", "hc_attn_inject"],
    "hc_ffn_down_inject": ["hc_ffn_down", "hc_ffn_inject"],
}


def muse_tensors(writer, config, state):
    writer.add_final_logit_softcapping(config.final_logit_softcapping)
    writer.add_logit_scale(config.output_multiplier)
    writer.add_sliding_window_pattern([kind != "full_attention" for kind in config.layer_types])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA2, config.num_hidden_layers)
    for name, values in state.items():
        layer = re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1.", name)
        if "q_proj" in name:
            yield layer + "attn_q_norm.weight", np.full(config.head_dim, config.qk_scale_factor)
            yield layer + "attn_k_norm.weight", np.ones(config.head_dim)
        if "q_proj" in name or "k_proj" in name:
            values = interleave_halves(values, config.head_dim)
        known = {"lm_head.weight": "output.weight"}.get(name) or names.get_name(name, (".weight",))
        if "self_attn.gate_proj" in name:
            known = layer + "attn_gate.weight"
        elif "post_attention" in name:
            known = layer + "post_attention_norm.weight"
        yield known, values + ("layernorm" in name)


def add_qwen4_settings(writer, config):
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_full_attention_interval(QWEN4["full_attention_interval"])
    writer.add_rope_dimension_count(config.head_dim // 4)
    writer.add_rope_dimension_sections([*config.rope_parameters["mrope_section"], 0])
    ratios = [config.indexer_compress_ratio * ("linear" not in kind) for kind in config.layer_types]
    writer.add_array("qwen4exp.attention.compress_ratios", ratios)
    writer.add_array("qwen4exp.ple.layers", [layer - 1 for layer in config.ple_layer_ids])
    writer.add_uint32("qwen4exp.ple.eos_token_id", config.eos_token_id)


def qwen4_tensors(writer, config, state):
    add_qwen4_settings(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35MOE, config.num_hidden_layers)
    for name, values in state.items():
        if constant := HASH_CONSTANTS.get(name.split(".")[-1]):
            kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
            writer.add_key_value(f"qwen4exp.ple.{constant}", values.tolist(), *kinds)
        elif "ngram_embedding" in name:
            writer.add_embedding_length_per_layer_input(values.shape[1])
            yield "per_layer_token_embd.weight", values
        elif "index_qk_proj" in name:
            for part, rows in zip("qk", np.split(values, [-config.indexer_head_dim]), strict=True):
                yield f"blk.{name.split('.')[2]}.indexer.{part}_proj.weight", rows
        else:
            if "linear_attn" in name:
                name, values = delta_net_tensor(config, name, values)
            else:
                values = values.squeeze() + ("norm" in name)
            name += ".weight" * name.endswith("_proj")
            name = names.get_name(name, (".weight", ".bias")) or name
            for old, new in NEW_NAMES.items():
                name = re.sub(old, new, name)
            yield name.replace("hc_hc_", "hc_"), values


def write_gguf(model, path):
    config = model.oracle.config.get_text_config()
    is_muse = config.model_type.startswith("muse")
    writer = gguf.GGUFWriter(path, "muse-glimmer" if is_muse else "qwen4exp")
    for key, name in COUNTS.items():
        if hasattr(config, key):
            writer.add_uint32(f"{writer.arch}.{name}", getattr(config, key))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_tokenizer(writer, model.folder, "gpt-2")
    state = model.oracle.state_dict().items()
    state = {n.replace("language_model.", ""): t.numpy() for n, t in state if "vision" not in n}
    tensors = dict((muse_tensors if is_muse else qwen4_tensors)(writer, config, state))
    for whole, (first, second) in FUSIONS.items():
        for name in [name for name in tensors if f".{first}." in name]:
            pair = tensors.pop(name), tensors.pop(name.replace(first, second))
            tensors[name.replace(first, whole)] = np.concatenate(pair)
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
    finish_gguf(writer)
    return path


# ---- Both families ----


def in_both_formats(oracle, folder):
    model = saved(oracle, folder)
    model.gguf = write_gguf(model, folder / "model.gguf")
    return model


@pytest.fixture(scope="module")
def muse(tmp_path_factory):
    return in_both_formats(make_muse(), tmp_path_factory.mktemp("muse"))


@pytest.fixture(scope="module")
def qwen4(tmp_path_factory):
    return in_both_formats(make_qwen4(), tmp_path_factory.mktemp("qwen4"))


@pytest.fixture(params=["muse", "qwen4"])
def tiny(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_both_formats(tiny, device):
    for path in tiny.folder, tiny.gguf:
        assert_runs(tiny, path, device)


def test_cached_decoding(tiny):
    with Model(tiny.folder, "reference") as model:
        reply, logprobs = zip(*model.generate(TOKENS[:10], 40), strict=True)
    expected = log_softmax(transformers_logits(tiny.oracle, [*TOKENS[:10], *reply]))
    assert np.abs(expected[np.arange(9, 49), reply] - logprobs).max() < 4 * TOLERANCE["reference"]


@pytest.mark.parametrize("name", ["ours.gguf", full("ours.apr")])
def test_to_one_file(tiny, name, lathe, tmp_path):
    assert "warning" not in lathe("run", tiny.folder, *GREEDY, "--device", "cpu").stderr
    lathe("convert", tiny.folder, tmp_path / name, "--threads", 1)
    assert_runs(tiny, tmp_path / name)


@pytest.mark.parametrize("source", ["gguf", full("folder")])
def test_to_a_folder(tiny, source, lathe, tmp_path):
    lathe("convert", getattr(tiny, source), tmp_path / "back", "--threads", 1)
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert config["architectures"] == [type(tiny.oracle).__name__]
    if "text_config" in config:  # transformers would make up a tower of the usual size
        edit_json(tmp_path / "back/config.json", vision_config=MUSE_TOWER, out_hidden_size=64)
    copy, report = type(tiny.oracle).from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not report["unexpected_keys"]
    assert all("vision" in name for name in report["missing_keys"])
    assert relative_error(tiny.logits, transformers_logits(copy, tiny.tokens)) < EXACT


@pytest.mark.full
def test_cuda_over_the_shim(tiny, lathe):
    on_gpu = lathe("run", tiny.gguf, *GREEDY, "--device", "cuda", env=SHIM)
    assert on_gpu.stdout == lathe("run", tiny.gguf, *GREEDY, "--device", "cpu").stdout
    for kind in "f16", "q8":
        lathe("verify", tiny.gguf, "--device", "cuda", "--kv-type", kind, env=SHIM)


# ---- Muse ----


def test_muse_on_mlx(muse):
    assert_runs(muse, muse.folder, "mlx")


def test_muse_with_the_layers_unlisted(muse, tmp_path):
    save_model(muse.oracle, tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["layer_types"], text["layer_rope_theta"]
    edit_json(tmp_path / "config.json", text_config=text)
    assert_runs(muse, tmp_path)


def test_muse_with_settings_that_gguf_cannot_state(lathe, tmp_path):
    for change in {"post_norm_eps": 0.1}, {"layer_rope_theta": [1, 0, 1, 1, 0]}:
        model = saved(make_muse(**change), tmp_path)
        assert_runs(model, model.folder)
        refusal = lathe("convert", model.folder, tmp_path / "x.gguf", status=1).stderr
        assert "no way to state" in refusal


# ---- Qwen4-Exp ----


def test_the_indexer_matters_in_these_tests(qwen4):
    dense = transformers_logits(make_qwen4(indexer_budget=128), qwen4.tokens)
    assert relative_error(qwen4.logits[:15], dense[:15]) < EXACT
    assert relative_error(qwen4.logits, dense) > 0.1


@pytest.mark.parametrize(
    "changes",
    [
        {"output_gate_type": None, "norm_topk_prob": False, "ple_layer_ids": []},
        {"ple_layer_ids": [1, 3], "ngram_size": 5, "eos_token_id": [EOS, 7], "hc_count": 2},
        {"num_attention_heads": 18, "num_key_value_heads": 1, "indexer_n_heads": 17},
        full({"indexer_compress_ratio": 1, "indexer_budget": 20, "ple_conv_kernel_size": 2}),
        full({"indexer_compress_ratio": 32, "indexer_budget": 32, "tie_word_embeddings": True}),
    ],
)
def test_qwen4_with_other_settings(changes, tmp_path):
    model = saved(make_qwen4(**changes), tmp_path, save_original_format=False)
    for device in "reference", "cpu":
        assert_runs(model, model.folder, device)


@pytest.fixture(scope="module")
def long_qwen4(tmp_path_factory):
    """A query sees several spans of the CPU's, out of more groups than one task scores."""
    oracle = make_qwen4(num_hidden_layers=2, ple_layer_ids=[1], indexer_compress_ratio=1)
    oracle.config.indexer_budget = oracle.model.layers[1].self_attn.indexer.token_budget = 600
    tokens = np.random.default_rng(0).integers(SIZES["vocab_size"], size=1200).tolist()
    return oracle, save_model(oracle, tmp_path_factory.mktemp("long")), tokens


@pytest.mark.parametrize("level", ["plain", "avx2", "avx512"])
def test_qwen4_over_a_long_context(long_qwen4, level, monkeypatch):
    oracle, folder, tokens = long_qwen4
    monkeypatch.setenv("LATHE_CPU", level)
    truth = transformers_logits(oracle, tokens)[1100:]
    with Model(folder) as model:
        errors = map(relative_error, truth, model.logits(tokens, 1100))
    assert np.median(list(errors)) < TOLERANCE["cpu"]  # a few near ties fall the other way


@pytest.mark.full
def test_qwen4_over_a_long_context_on_the_shim(long_qwen4, monkeypatch):
    oracle, folder, tokens = long_qwen4
    monkeypatch.setenv(*next(iter(SHIM.items())))
    truth = transformers_logits(oracle, tokens[:700])[660:]
    with Model(folder, "cuda", context=1024) as model:
        errors = map(relative_error, truth, model.logits(tokens[:700], 660))
    assert np.median(list(errors)) < TOLERANCE["cpu"]


def sampled(model, prompt, **settings):
    """Starts at once. Gives each token with its log-probability, and the count of cached tokens."""
    request = model.request(prompt, max_tokens=12, temperature=1, seed=1, logprobs=True, **settings)
    request.ignore_stop_tokens = True
    stream = model.start("lathe_generate", request)
    return ((e.token, e.logprob, e.cached_tokens) for e in stream if e.kind == EVENT_TOKEN)


def test_qwen4_gives_the_same_bits_however_it_is_run(qwen4):
    tokens = np.random.default_rng(0).integers(SIZES["vocab_size"], size=700).tolist()
    prompts = [tokens[:length] for length in (1, 14, 301, 654, 700)]
    with Model(qwen4.gguf) as model:
        alone = [[step[:2] for step in sampled(model, p, no_prefix_reuse=True)] for p in prompts]
        reply = [token for token, _ in alone[2]]
        at_once = model.logits(prompts[2] + reply[:-1], len(prompts[2]) - 1)
        assert (
            np.abs(log_softmax(at_once)[range(12), reply] - [p for _, p in alone[2]]).max() < 1e-5
        )
    with Model(qwen4.gguf, threads=3) as model:
        together = [sampled(model, prompt, no_prefix_reuse=True) for prompt in prompts]
        assert [[step[:2] for step in steps] for steps in together] == alone
        in_turn = [list(sampled(model, prompt)) for prompt in prompts]
        assert [[step[:2] for step in steps] for steps in in_turn] == alone
        assert in_turn[-1][-1][2] > 600


def test_qwen4_takes_draft_tokens_back(qwen4, tmp_path):
    """Its draft is another model, whose tokens agree only where the random numbers decide."""
    other = save_model(make_model("llama", num_hidden_layers=1), tmp_path / "draft")

    def reply(**options):
        with Model(qwen4.gguf, no_lookup=True, **options) as model:
            request = model.request([5, 9, 40], max_tokens=90, temperature=1, seed=1, logprobs=True)
            request.ignore_stop_tokens = True
            stream = model.start("lathe_generate", request)
            events = [(e.token, e.logprob, e.drafted_tokens - e.accepted_tokens) for e in stream]
        return [event[:2] for event in events], events[-1][2]

    drafted, rejected = reply(draft=bytes(other))
    assert rejected > 0 and drafted == reply()[0]


def test_qwen4_quantised_with_an_8_bit_cache(qwen4, lathe, tmp_path):
    lathe("convert", qwen4.folder, tmp_path / "q8.gguf", "--type", "q8_0", "--threads", 1)
    lathe("verify", tmp_path / "q8.gguf", "--device", "cpu", "--kv-type", "q8")


def test_qwen4_is_declined_by_mlx(qwen4):
    with pytest.raises(LatheError, match="cannot run the streams op"):
        Model(qwen4.folder, "mlx")


def test_qwen4_from_a_gguf_that_lost_its_group_size(qwen4, tmp_path):
    with mock.patch.object(qwen4.oracle.config, "indexer_compress_ratio", 0):
        assert_runs(qwen4, write_gguf(qwen4, tmp_path / "zeros.gguf"))


def test_a_preview_fetches_the_places_of_the_heads(qwen4, lathe, tmp_path):
    with mock_hub() as hub:
        hub.publish("acme/m", {path.name: path.read_bytes() for path in qwen4.folder.iterdir()})
        settings = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "no_proxy": "127.0.0.1"}
        report = lathe("inspect", "acme/m", "--json", env=settings).stdout
        assert not any("safetensors" in str(each) for each in hub.downloads)
    assert json.loads(report)["family"] == "qwen4_exp"


def test_gguf_cannot_state_another_gate(lathe, tmp_path):
    save_model(make_qwen4(output_gate_type="silu"), tmp_path / "silu")
    refusal = lathe("convert", tmp_path / "silu", tmp_path / "x.gguf", status=1).stderr
    assert "no way to state" in refusal


@pytest.mark.parametrize(
    ("settings", "tensor", "cause"),
    [
        ({"indexer_compress_ratio": 3}, None, "does not divide 32"),
        ({"indexer_budget": 13}, None, "a whole number of groups"),
        ({"indexer_head_dim": 4}, None, "indexer_head_dim"),
        ({"hc_count": 1}, None, "fewer than 2 streams"),
        ({"ngram_size": 9}, None, "more than 8 tokens"),
        ({"eos_token_id": None}, None, "lacks eos_token_id"),
        ({}, "ngram_heads_offsets", "n-gram head 0 claims"),
        ({}, "ngram_heads_vocab_sizes", "n-gram head 0 claims"),
    ],
)
def test_qwen4_with_bad_settings(qwen4, settings, tensor, cause, lathe, tmp_path):
    save_model(qwen4.oracle, tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    for name in filter(lambda name: name.split(".")[-1] == tensor, tensors):
        tensors[name] += 1 << 40
    save_file(tensors, tmp_path / "model.safetensors")
    assert cause in one_line(lathe("run", tmp_path, *GREEDY, status=1))

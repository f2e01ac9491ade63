"""DeepSeek's design and GLM's: latent attention, and routers with sigmoid scores and groups."""

import copy
import json
import re
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from conftest import finish_gguf, full
from expert_ties import typical_error
from gguf_files import add_rotary, add_tokenizer, quantise, stack_experts
from library import LatheError, Model, log_softmax, relative_error
from quantised_files import SCHEMES
from safetensors.torch import load_file, save_file
from test_cuda import GREEDY, SHIM
from test_families import TOKENS, TOLERANCE
from test_relatives import assert_converts_to_a_folder, assert_llama_cpp_agrees, assert_runs
from tiny_models import SIZES, edit_json, randomise, rotary, save_model, transformers_logits

MIXTURE = SIZES | {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 32}
MIXTURE |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
MIXTURE |= {"num_hidden_layers": 3, "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1}
# llama.cpp gives the norms inside latent attention the model's epsilon, and transformers 1e-6.
LATENT = MIXTURE | {"rms_norm_eps": 1e-4, "num_key_value_heads": 4, "q_lora_rank": 96}
LATENT |= {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 96}
GROUPS = {"n_group": 4, "topk_group": 2}


def yarn(strength):
    stretch = {"factor": 32.0, "original_max_position_embeddings": 64}
    return rotary("yarn", mscale=strength, mscale_all_dim=strength, **stretch)


MODELS = {
    "deepseek_v3": LATENT | GROUPS | yarn(1.0),
    "deepseek_v2": LATENT | yarn(0.707) | {"q_lora_rank": None, "n_shared_experts": 2},
    "glm4_moe_lite": LATENT,
    "glm4_moe": MIXTURE | {"head_dim": 48, "attention_bias": True, "use_qk_norm": True},
}


def make(family, folder, **changes):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(MODELS[family] | changes))
    oracle = randomise(transformers.AutoModelForCausalLM.from_config(config))
    generator = torch.Generator().manual_seed(2)
    for name, buffer in oracle.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.3, generator=generator)
    return SimpleNamespace(
        family=family,
        oracle=oracle,
        folder=save_model(oracle, folder / "saved"),
        tokens=TOKENS[:70],
        logits=transformers_logits(oracle, TOKENS[:70]),
    )


def tensors_of(model):
    return {name: t.clone() for name, t in load_file(model.folder / "model.safetensors").items()}


# ---- GGUF, as llama.cpp's conversion/deepseek.py and glm.py write it ----

SETTINGS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "rms_norm_eps": "layer_norm_rms_eps",
    "vocab_size": "vocab_size",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_rope_head_dim": "rope_dimension_count",
}


def add_heads(writer, config, form):
    if config.model_type == "glm4_moe":
        heads, sizes = config.num_key_value_heads, [config.head_dim] * 2
        writer.add_rope_dimension_count(config.head_dim // 2)
    else:
        heads, sizes = config.num_attention_heads, [config.qk_head_dim, config.v_head_dim]
        others = [config.kv_lora_rank + config.qk_rope_head_dim, config.kv_lora_rank]
        if form == "split":
            heads, sizes, others = 1, others, sizes
        if form != "unsplit":
            writer.add_key_length_mla(others[0])
            writer.add_value_length_mla(others[1])
    writer.add_head_count_kv(heads)
    writer.add_key_length(sizes[0])
    writer.add_value_length(sizes[1])


def add_tensors(writer, model, architecture, form):
    config = model.oracle.config
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = stack_experts({name: t.numpy() for name, t in tensors_of(model).items()})
    for name in [name for name in tensors if "kv_b_proj" in name and form != "unsplit"]:
        both = tensors.pop(name).reshape(config.num_attention_heads, -1, config.kv_lora_rank)
        keys, values = np.split(both, [config.qk_nope_head_dim], axis=1)
        tensors[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2)
        tensors[name.replace("kv_b", "v_b")] = values
    for name, values in tensors.items():
        known = names.get_name(
            name.replace("correction_bias", "correction.bias"), (".weight", ".bias")
        )
        writer.add_tensor(known, np.ascontiguousarray(values))


def write_gguf(model, path, form="split", prediction_layers=0):
    """Files from before April 2025 are "unsplit". Ollama's convert_glm4moelite.go has its own."""
    config = model.oracle.config
    is_latent = config.model_type != "glm4_moe"
    architecture = gguf.MODEL_ARCH.DEEPSEEK2 if is_latent else gguf.MODEL_ARCH.GLM4_MOE
    name = "glm4moelite" if form == "ollama" else gguf.MODEL_ARCH_NAMES[architecture]
    writer = gguf.GGUFWriter(path, name)
    writer.add_block_count(config.num_hidden_layers + prediction_layers)
    for key, method in SETTINGS.items():
        if value := config.to_dict().get(key):
            getattr(writer, f"add_{method}")(value)
    if config.model_type in ("deepseek_v3", "glm4_moe"):
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if strength := config.rope_parameters.get("mscale_all_dim"):
        writer.add_rope_scaling_yarn_log_mul(0.1 * strength)
    if prediction_layers:
        writer.add_nextn_predict_layers(prediction_layers)
        writer.add_tensor(f"blk.{config.num_hidden_layers}.nextn.enorm.weight", np.ones(8, "f"))
    add_heads(writer, config, form)
    add_rotary(writer, config)
    add_tokenizer(writer, model.folder, "gpt-2")
    add_tensors(writer, model, architecture, form)
    finish_gguf(writer)
    return path


@pytest.fixture(scope="module", params=[full(m) if m == "deepseek_v2" else m for m in MODELS])
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = make(request.param, folder)
    model.gguf = write_gguf(model, folder / "model.gguf")
    return model


def error_on(model, path, device="cpu", **options):
    """Rounding may rightly turn a router's near tie, so this is that of the usual position."""
    with Model(path, device, **options) as loaded:
        return typical_error(model.logits, loaded.logits(model.tokens))


# ---- Running ----


def test_both_formats(tiny):
    for path in tiny.folder, tiny.gguf:
        assert_runs(tiny, path)
        assert error_on(tiny, path) < TOLERANCE["cpu"]


def test_an_8_bit_cache(tiny):
    assert TOLERANCE["cpu"] < error_on(tiny, tiny.gguf, kv_type=b"q8") < 0.04


def test_cached_decoding(tiny):
    with Model(tiny.folder, "reference") as model:
        reply, logprobs = zip(*model.generate(TOKENS[:10], 30), strict=True)
    expected = log_softmax(transformers_logits(tiny.oracle, [*TOKENS[:10], *reply]))
    assert np.abs(expected[np.arange(9, 39), reply] - logprobs).max() < 4 * TOLERANCE["reference"]


def test_a_cached_prefix_gives_the_same_bits(tiny):
    with Model(tiny.gguf) as model:
        assert list(model.generate(TOKENS[:70], 5)) == list(model.generate(TOKENS[:70], 5))


def test_only_the_latent_is_cached_and_verify_agrees(lathe, tmp_path):
    model = make("deepseek_v3", tmp_path)
    report = json.loads(lathe("inspect", model.folder, "--json").stdout)
    assert report["kv_bytes_per_token"] == 3 * (64 + 16) * 2
    assert "4 heads on one latent of 64" in lathe("inspect", model.folder).stdout
    lathe("verify", model.folder, "--device", "cpu", "--threads", 1)


def test_mlx_runs_or_declines(tiny):
    if tiny.family == "glm4_moe":
        assert error_on(tiny, tiny.folder, "mlx") < TOLERANCE["mlx"]
        return
    with pytest.raises(LatheError, match="no kernel for latent attention"):
        Model(tiny.folder, "mlx")


@pytest.mark.full
def test_cuda_over_the_shim(tiny, lathe):
    for path in tiny.folder, tiny.gguf:
        on_gpu = lathe("run", path, *GREEDY, "--device", "cuda", env=SHIM)
        assert on_gpu.stdout == lathe("run", path, *GREEDY, "--device", "cpu").stdout
        assert "warning" not in on_gpu.stderr


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 1e-2}),
        ("deepseek_v3", {"norm_topk_prob": False, "q_lora_rank": None, "first_k_dense_replace": 0}),
        ("deepseek_v2", GROUPS | {"topk_method": "group_limited_greedy"}),
        pytest.param("deepseek_v2", GROUPS, marks=pytest.mark.full),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "dense", "sparse"]}),
        pytest.param(
            "glm4_moe",
            GROUPS | {"attention_bias": False, "use_qk_norm": False},
            marks=pytest.mark.full,
        ),
    ],
)
def test_other_settings_survive_both_conversions(family, changes, lathe, tmp_path):
    model = make(family, tmp_path, **changes)
    assert_runs(model, model.folder)
    lathe("convert", model.folder, tmp_path / "model.gguf", "--threads", 1)
    assert_runs(model, tmp_path / "model.gguf")
    assert_converts_to_a_folder(lathe, model, tmp_path / "model.gguf", tmp_path / "back")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scoring_func": "softmax"}, "does not implement those scores"),
        ({"n_group": 5}, "n_group = 5, which should be a number of equal groups"),
        ({"topk_group": 1, "num_experts_per_tok": 4}, "topk_group = 1, which should be enough"),
        ({"qk_rope_head_dim": 15}, "qk_rope_head_dim = 15, which should be even"),
        ({"v_head_dim": 64}, "kv_b_proj.weight has shape"),
    ],
)
def test_bad_settings_are_named(settings, message, tmp_path):
    edit_json(make("deepseek_v3", tmp_path).folder / "config.json", **settings)
    with pytest.raises(LatheError, match=message):
        Model(tmp_path / "saved")


# ---- Other published forms ----


@pytest.mark.parametrize(
    ("family", "form"), [("deepseek_v2", "unsplit"), ("glm4_moe_lite", "ollama")]
)
def test_other_ggufs(family, form, lathe, tmp_path):
    model = make(family, tmp_path)
    path = write_gguf(model, tmp_path / "model.gguf", form)
    assert_runs(model, path)
    assert_converts_to_a_folder(lathe, model, path, tmp_path / "back")


@pytest.mark.parametrize("form", [full("split"), "unsplit"])
def test_quantised_by_llama_cpp(form, llama_cpp, lathe, tmp_path):
    model = make("deepseek_v3", tmp_path)
    path = quantise(llama_cpp, write_gguf(model, tmp_path / "model.gguf", form), "Q8_0")
    assert error_on(model, path) < 0.08
    lathe("verify", path, "--device", "cpu", "--threads", 1)
    lathe("convert", path, tmp_path / "back", "--type", "f32", "--threads", 1)
    assert error_on(model, tmp_path / "back", "reference") < 0.08


def test_prediction_layers_are_passed_over_without_a_word(tiny, lathe, tmp_path):
    save_model(tiny.oracle, tmp_path)
    extra = {"model.layers.3.enorm.weight": torch.ones(8)}
    save_file(tensors_of(tiny) | extra, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", ["num_mtp_layers"], num_nextn_predict_layers=1)
    path = write_gguf(tiny, tmp_path.with_suffix(".gguf"), prediction_layers=1)
    for source in tmp_path, path:
        assert_runs(tiny, source)
        assert "enorm" not in lathe("run", source, *GREEDY).stderr


def test_fp8_blocks_as_deepseek_publishes_them(lathe, tmp_path):
    """A tile of 128 rows of kv_b_proj holds parts of two heads, as in GLM-4.7-Flash."""
    model = make("deepseek_v3", tmp_path, kv_lora_rank=256, qk_nope_head_dim=64)
    scheme, tensors, floats = SCHEMES["fp8-deepseek"], tensors_of(model), tensors_of(model)
    for name in [name for name in tensors if re.search("_proj(_with_mqa)?.weight", name)]:
        parts, floats[name] = scheme.quantise(tensors.pop(name))
        tensors |= {name.replace("weight", part): t.contiguous() for part, t in parts.items()}
    save_file(
        {name: t.contiguous() for name, t in floats.items()}, model.folder / "model.safetensors"
    )
    twin = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    model.logits = transformers_logits(twin, model.tokens)
    save_file(tensors, model.folder / "model.safetensors")
    edit_json(model.folder / "config.json", quantization_config=scheme.settings)
    for device in "reference", "cpu":  # the keys' matrices pass through 16 bits
        assert error_on(model, model.folder, device) < TOLERANCE["cpu"]
    lathe("convert", model.folder, tmp_path / "model.gguf", "--type", "f32", "--threads", 1)
    assert error_on(model, tmp_path / "model.gguf", "reference") < TOLERANCE["cpu"]


@pytest.mark.full
def test_as_mlx_lm_saves_it(tmp_path):
    utils = pytest.importorskip("mlx_lm.utils")
    model = make("deepseek_v3", tmp_path, **rotary("default"))
    edit_json(model.folder / "config.json", rope_theta=50000.0)
    loaded, _ = utils.load_model(model.folder)
    (model.folder / "model.safetensors").rename(tmp_path / "original")
    utils.save_model(model.folder, loaded)
    assert any("embed_q" in name for name in tensors_of(model))
    assert_runs(model, model.folder)


@pytest.mark.parametrize("model_type", [full("kimi_k2"), "kimi_k25"])
def test_kimi_is_deepseek_v3_by_another_name(model_type, tmp_path):
    model = make("deepseek_v3", tmp_path)
    path = model.folder / "config.json"
    edit_json(path, model_type="kimi_k2")
    if model_type == "kimi_k25":
        text = json.loads(path.read_text())
        path.write_text(json.dumps({"model_type": model_type, "text_config": text}))
        tensors = {f"language_model.{name}": t for name, t in tensors_of(model).items()}
        save_file(tensors, model.folder / "model.safetensors")
    assert_runs(model, model.folder)


# ---- Converting ----


def test_to_gguf(tiny, lathe, llama_cpp, tmp_path):
    lathe("convert", tiny.folder, tmp_path / "ours.gguf", "--threads", 1)
    assert_runs(tiny, tmp_path / "ours.gguf")
    assert_llama_cpp_agrees(llama_cpp, tiny, tmp_path / "ours.gguf")
    ours, theirs = (
        {t.name: t.data for t in gguf.GGUFReader(path).tensors}
        for path in (tmp_path / "ours.gguf", tiny.gguf)
    )
    assert ours.keys() == theirs.keys()
    assert all(relative_error(theirs[name], ours[name]) == 0 for name in theirs)


@pytest.mark.parametrize("source", ["gguf", full("folder")])
def test_to_a_folder(tiny, source, lathe, tmp_path):
    assert_converts_to_a_folder(lathe, tiny, getattr(tiny, source), tmp_path / "back")


@pytest.mark.full
@pytest.mark.parametrize("name", ["model.apr", "model.gguf"])
def test_to_8_bits(tiny, name, lathe, tmp_path):
    lathe("convert", tiny.folder, tmp_path / name, "--type", "q8_0", "--threads", 1)
    assert error_on(tiny, tmp_path / name) < 0.08

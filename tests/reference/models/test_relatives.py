"""Families that differ from others in a few ops, and other ways to store a family's tensors."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from conftest import full
from expert_ties import typical_error, without_near_ties
from gguf_files import llama_cpp_logits, rewrite_gguf, write_gguf
from library import EVENT_TOKEN, LatheError, Model, log_softmax, relative_error
from safetensors.torch import load_file, save_file
from test_convert import EXACT, load_in_transformers
from test_cuda import GREEDY, SHIM
from test_families import TOKENS, TOLERANCE, assert_matches
from tiny_models import (
    EXPERTS,
    NARROW,
    PROSE,
    RELATIVES,
    edit_json,
    make_config,
    make_model,
    randomise,
    rotary,
    save_model,
    tokenizer,
    transformers_logits,
)

LONG_FORMS = {"granite", "granitemoe", "granitemoehybrid-experts"}
LONG_FORMS |= {"granitemoehybrid-mamba", "granitemoehybrid-mamba-experts", "lfm2_moe"}
LONG_FORMS |= {"nemotron_h", "nemotron_h-latent", "gemma"}
NOT_ON_MLX = {"gemma2": "capped scores", "ministral3": "scores that grow"}


def saved(oracle, folder, **options):
    tokens = without_near_ties(oracle, TOKENS[:50])
    return SimpleNamespace(
        oracle=oracle,
        folder=save_model(oracle, folder / "saved", **options),
        tokens=tokens,
        logits=transformers_logits(oracle, tokens),
    )


def assert_runs(model, path, device="reference", **options):
    with Model(path, device, **options) as loaded:
        assert relative_error(model.logits, loaded.logits(model.tokens)) < TOLERANCE[device]


def assert_converts_to_a_folder(lathe, model, source, folder):
    lathe("convert", source, folder, "--threads", 1)
    logits = transformers_logits(load_in_transformers(folder), model.tokens)
    assert relative_error(model.logits, logits) < EXACT


def assert_llama_cpp_agrees(llama_cpp, model, path):
    tokens, logits = llama_cpp_logits(llama_cpp, path, PROSE[:150])
    assert typical_error(transformers_logits(model.oracle, tokens), logits) < 5e-3  # an F16 cache


@pytest.fixture(scope="module", params=[full(v) if v in LONG_FORMS else v for v in RELATIVES])
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = saved(make_model(request.param), folder)
    model.gguf = write_gguf(model.folder, folder / "model.gguf")
    model.family = request.param
    return model


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_both_formats(tiny, device):
    for path in tiny.folder, tiny.gguf:
        assert_runs(tiny, path, device)


def test_cached_decoding(tiny):
    with Model(tiny.folder, "reference") as model:
        reply, logprobs = zip(*model.generate(TOKENS[:10], 30), strict=True)
    expected = log_softmax(transformers_logits(tiny.oracle, [*TOKENS[:10], *reply]))
    assert np.abs(expected[np.arange(9, 39), reply] - logprobs).max() < 4 * TOLERANCE["reference"]


@pytest.mark.parametrize("variant", ["lfm2", "nemotron_h"])
def test_a_saved_state_gives_the_bits_of_a_fresh_start(variant, tmp_path):
    text = tokenizer().encode(PROSE)
    with Model(save_model(make_model(variant), tmp_path)) as model:
        for length, least_reused in (200, 0), (240, 160):
            request = model.request(text[:length], max_tokens=8, temperature=1, seed=1)
            request.logprobs = request.ignore_stop_tokens = True
            reply = []
            for event in model.start("lathe_generate", request):
                reply += [(event.token, event.logprob)] * (event.kind == EVENT_TOKEN)
                reused = event.cached_tokens
            assert reused >= least_reused
            assert reply == list(model.generate(text[:length], 8))


def test_mlx_runs_or_declines(tiny):
    if tiny.family not in NOT_ON_MLX:
        assert_runs(tiny, tiny.folder, "mlx")
        return
    with pytest.raises(LatheError, match=NOT_ON_MLX[tiny.family]):
        Model(tiny.folder, "mlx")


@pytest.mark.full
def test_cuda_over_the_shim(tiny, lathe):
    on_gpu = lathe("run", tiny.gguf, *GREEDY, "--device", "cuda", env=SHIM)
    assert on_gpu.stdout == lathe("run", tiny.gguf, *GREEDY, "--device", "cpu").stdout


def test_to_gguf(tiny, lathe, llama_cpp, tmp_path):
    lathe("convert", tiny.folder, tmp_path / "ours.gguf", "--threads", 1)
    assert_runs(tiny, tmp_path / "ours.gguf")
    assert_llama_cpp_agrees(llama_cpp, tiny, tmp_path / "ours.gguf")


@pytest.mark.full
def test_llama_cpp_reads_the_published_form(tiny, llama_cpp):
    assert_llama_cpp_agrees(llama_cpp, tiny, tiny.gguf)


@pytest.mark.parametrize("source", ["gguf", full("folder")])
def test_to_a_folder(tiny, source, lathe, tmp_path):
    assert_converts_to_a_folder(lathe, tiny, getattr(tiny, source), tmp_path / "back")


@pytest.mark.full
def test_to_apr(tiny, lathe, tmp_path):
    lathe("convert", tiny.folder, tmp_path / "model.apr", "--threads", 1)
    assert_runs(tiny, tmp_path / "model.apr")


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("granitemoeshared", {}),
        ("granitemoehybrid-mamba", {"mamba_proj_bias": True, "mamba_conv_bias": False}),
        ("nemotron_h-experts", {"n_group": 3, "topk_group": 2, "norm_topk_prob": False}),
        ("lfm2_moe", {"conv_bias": True, "use_expert_bias": False, "routed_scaling_factor": 1.5}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0, 1]}),
        ("gemma", {"attention_bias": True}),
        ("gemma2", {"attn_logit_softcapping": None, "query_pre_attn_scalar": 50}),
        ("qwen3_next", {"norm_topk_prob": False, "linear_value_head_dim": 48}),
    ],
)
def test_other_settings_under_transformers_5_names(variant, changes, tmp_path):
    model = saved(make_model(variant, **changes), tmp_path, save_original_format=False)
    assert_runs(model, model.folder)


def test_as_many_experts_for_a_token_as_nemotron_3_super(tmp_path):
    model = saved(
        make_model("nemotron_h-latent", n_routed_experts=26, num_experts_per_tok=22), tmp_path
    )
    for device in "reference", "cpu", "mlx":
        assert_runs(model, model.folder, device)


def test_nemotron_as_nvidia_publishes_it(tmp_path):
    model = saved(make_model("nemotron_h"), tmp_path)
    older = {"hybrid_override_pattern": "M-*M-", "attention_head_dim": 64}
    older |= {"time_step_limit": [0.0, float("inf")], "num_hidden_layers": 5}
    edit_json(model.folder / "config.json", ["layers_block_type", "head_dim"], **older)
    assert "backbone.embeddings.weight" in load_file(model.folder / "model.safetensors")
    assert_runs(model, model.folder)


@pytest.mark.parametrize(
    ("variant", "renamed"),
    [
        ("lfm2", {"token_embd_norm": "output_norm"}),
        ("nemotron_h-latent", {"latent_down": "latent_in", "latent_up": "latent_out"}),
    ],
)
def test_hybrids_under_ollamas_names(variant, renamed, tmp_path):
    """As its llama/compat/llama-ollama-compat.cpp describes them."""

    def rename(tensors):
        for usual, other in renamed.items():
            (name,) = (name for name in tensors if usual in name)
            tensors[name.replace(usual, other)] = tensors.pop(name)

    model = saved(make_model(variant), tmp_path)
    usual = write_gguf(model.folder, tmp_path / "usual.gguf")
    assert_runs(model, rewrite_gguf(usual, tmp_path / "ollama.gguf", rename))


def test_lfm2_as_first_published(tmp_path):
    model = saved(make_model("lfm2", block_ffn_dim_multiplier=1.5), tmp_path)
    newer = ["layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"]
    edit_json(model.folder / "config.json", newer, full_attn_idxs=[1], block_ff_dim=130)
    assert_runs(model, model.folder)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("nemotron_h", {"time_step_limit": [0.1, 2]}, "limits on Mamba's time step"),
        ("gemma", {"hidden_act": "silu"}, "that activation"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "that activation"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, "of layer"),
        ("granitemoehybrid-mamba", {"mamba_n_groups": 3}, "8 Mamba heads in 3 groups"),
        ("lfm2", {"layer_types": ["conv", "mamba", "conv"]}, "that kind of layer"),
    ],
)
def test_hybrids_with_other_mathematics_are_refused(variant, changes, message, tmp_path):
    save_model(make_model(variant), tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(LatheError, match=message):
        Model(tmp_path)


def test_ministral_runs_on_mlx_within_its_original_context(tmp_path):
    oracle = make_model("ministral3")
    with Model(save_model(oracle, tmp_path), "mlx", context=16) as model:
        error = relative_error(transformers_logits(oracle, TOKENS[:15]), model.logits(TOKENS[:15]))
    assert error < TOLERANCE["mlx"]


# ---- Text models beside a vision tower ----

PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
PIXTRAL |= {"num_attention_heads": 2, "model_type": "pixtral"}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
QWEN_TOWER |= {"embed_dim": 16}
SECTIONS = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 32}
SECTIONS |= rotary("default", mrope_section=[6, 5, 5])
FEW_EXPERTS = EXPERTS | {"num_experts": 3, "num_experts_per_tok": 2}  # and so few near ties
# The whole model's type, the text model's, and the variant whose settings that takes.
TOWERED = {
    "Mistral Small": ("mistral3", "mistral", "mistral", NARROW),
    "Ministral": ("mistral3", "ministral3", "ministral3", {}),
    # llama.cpp's build 9222 does not read this architecture's epsilon.
    "Qwen2.5-VL": ("qwen2_5_vl", "qwen2_5_vl_text", "qwen2", SECTIONS | {"rms_norm_eps": 1e-7}),
    "Qwen2-VL": ("qwen2_vl", "qwen2_vl_text", "qwen2", SECTIONS | {"rms_norm_eps": 1e-7}),
    "Qwen3-VL": ("qwen3_vl", "qwen3_vl_text", "qwen3", SECTIONS),
    "Qwen3-VL-MoE": ("qwen3_vl_moe", "qwen3_vl_moe_text", "qwen3_moe", SECTIONS | FEW_EXPERTS),
}


def with_tower(name, folder):
    whole, text_type, variant, changes = TOWERED[name]
    text = make_config(variant, **changes).to_dict() | {"model_type": text_type}
    text.pop("norm_topk_prob", None)
    tower = PIXTRAL if whole == "mistral3" else QWEN_TOWER
    config = transformers.AutoConfig.for_model(
        whole, text_config=text, vision_config=dict(tower), tie_word_embeddings=False
    )
    config.text_config.tie_word_embeddings = False
    return saved(randomise(transformers.AutoModelForImageTextToText.from_config(config)), folder)


@pytest.mark.parametrize("name", [n if n.startswith("Mistral") else full(n) for n in TOWERED])
def test_text_part(name, lathe, llama_cpp, tmp_path):
    model, path = with_tower(name, tmp_path), tmp_path / "model.gguf"
    assert_runs(model, model.folder, "cpu")
    lathe("convert", model.folder, path, "--threads", 1)
    assert_runs(model, path)
    assert_llama_cpp_agrees(llama_cpp, model, path)
    assert_converts_to_a_folder(lathe, model, path, tmp_path / "from gguf")
    assert_converts_to_a_folder(lathe, model, model.folder, tmp_path / "from folder")


def test_qwen2_5_vl_with_flat_settings_as_published(tmp_path):
    model = with_tower("Qwen2.5-VL", tmp_path)
    path = model.folder / "config.json"
    config = json.loads(path.read_text())
    text = config.pop("text_config")
    scaling = text.pop("rope_parameters")
    older = {"type": "mrope", "mrope_section": scaling["mrope_section"]}
    path.write_text(json.dumps(text | config | {"rope_theta": 50000.0, "rope_scaling": older}))
    assert_runs(model, model.folder)


@pytest.mark.parametrize("by_columns", [True, False])
def test_qwen3_vl_experts_either_way_round(by_columns, tmp_path):
    model = with_tower("Qwen3-VL-MoE", tmp_path)
    tensors = {name: t.clone() for name, t in load_file(model.folder / "model.safetensors").items()}
    for name, stack in model.oracle.named_parameters():
        if ".experts." in name:
            assert name in tensors
            tensors[name] = (stack.data.mT if by_columns else stack.data).contiguous()
    save_file(tensors, model.folder / "model.safetensors")
    for device in TOLERANCE:
        assert_runs(model, model.folder, device)


# ---- Tensors that llama.cpp's converter fuses ----

FUSIONS = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
}


def fuse(tensors):
    count = len(tensors)
    for whole, parts in FUSIONS.items():
        for name in list(tensors):
            pieces = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
            if f".{parts[0]}." in name and all(piece in tensors for piece in pieces):
                joined = np.concatenate([tensors.pop(piece) for piece in pieces])
                tensors[name.replace(parts[0], whole)] = joined
    assert len(tensors) < count


@pytest.mark.parametrize(
    "variant",
    [
        "llama-bias",
        "qwen3_5_text",
        *map(full, ["qwen2", "gpt_oss", "gemma4_text-small", "qwen3_next"]),
    ],
)
def test_fused_tensors(variant, lathe, tmp_path):
    model = saved(make_model(variant, **NARROW), tmp_path)
    apart = write_gguf(model.folder, tmp_path / "apart.gguf")
    path = rewrite_gguf(apart, tmp_path / "fused.gguf", fuse)
    for device in TOLERANCE:
        assert_runs(model, path, device)
    lathe("convert", path, tmp_path / "copy.gguf", "--threads", 1)
    assert_runs(model, tmp_path / "copy.gguf")
    assert_converts_to_a_folder(lathe, model, path, tmp_path / "back")


# ---- What trainers leave beside the weights ----


def with_tensor(folder, name):
    oracle = make_model("qwen2", **NARROW)
    path = save_model(oracle, folder) / "model.safetensors"
    save_file({n: t.clone() for n, t in load_file(path).items()} | {name: torch.ones(96)}, path)
    return oracle


@pytest.mark.parametrize(
    "name", ["v_head.summary.weight", "medusa_head.0.bias", "model.layers.1.probe.weight"]
)
def test_a_trainers_tensor_is_passed_over_with_a_word(name, lathe, tmp_path):
    assert_matches(tmp_path, with_tensor(tmp_path, name))
    assert name in lathe("run", tmp_path, *GREEDY).stderr


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("model.layers.1.mlp.up_proj.bias", {}),
        ("model.layers.1.probe.weight", {"auto_map": {"AutoModel": "modeling.Own"}}),
        ("score.weight", {"architectures": ["Qwen2ForSequenceClassification"]}),
    ],
)
def test_a_tensor_that_implies_other_mathematics_is_refused(name, settings, tmp_path):
    with_tensor(tmp_path, name)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(LatheError, match=f"{re.escape(name)} has no place"):
        Model(tmp_path)

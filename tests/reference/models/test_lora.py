"""LoRA adapters against peft: in the library, the command and the server."""

import contextlib
import copy
import ctypes as c
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import BUILD, full, one_line
from gguf_files import write_gguf
from library import EVENT_TOKEN, LatheError, Model, call, relative_error
from safetensors.numpy import load_file, save_file
from serving import serve
from tiny_adapters import make_adapter, write_gguf_adapter
from tiny_models import edit_json, make_model, save_model, tokenizer, transformers_logits

TOKENS = np.random.default_rng(0).integers(3, 512, 40).tolist()
PROMPT = "It was the first day of the year, and the river"
GREEDY = ["--raw", "--temperature", 0, "--repeat-penalty", 1, "-n", 8, PROMPT]
# An adapter is kept in f16, as are the CPU's cache and all of CUDA's products.
BOUNDS = {"reference": 2e-3, "cpu": 5e-3, "cuda": 1e-2}
# No width is a multiple of a panel's or a vector's, and some of the inner one fills CUDA's slices.
ODD = {"hidden_size": 72, "intermediate_size": 164, "head_dim": 24}
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model.model."


def adapt(base, path):
    adapted = copy.copy(base)
    adapted.handle = c.c_void_p()
    call("lathe_model_adapt", base.handle, os.fsencode(path), c.byref(adapted.handle))
    return adapted


def check_logits(base, path, truth, device="cpu"):
    with Model(base, device) as model, adapt(model, path) as adapted:
        assert relative_error(truth, model.logits(TOKENS)) > 0.1
        assert relative_error(truth, adapted.logits(TOKENS)) < BOUNDS[device]


def greedy_reply(model):
    tokens = tokenizer().encode(PROMPT)
    for _ in range(8):
        tokens.append(int(transformers_logits(model, tokens)[-1].argmax()))
    return tokenizer().decode(tokens[-8:])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    model = make_model("llama-tied", **ODD)
    made = SimpleNamespace(base=save_model(model, root / "base"), a=root / "a", b=root / "b")
    made.models = {
        "base": model,
        "a": make_adapter(model, made.a),
        "b": make_adapter(model, made.b, 1, r=16, target_modules=["v_proj", "up_proj", "lm_head"]),
    }
    return made


@pytest.fixture
def cuda(monkeypatch):
    if sys.platform == "darwin":
        pytest.skip("macOS has neither CUDA nor its host shim")
    monkeypatch.setenv("LATHE_CUDA_PLUGIN", str(BUILD / "liblathe-cuda-shim.so"))


# Every matrix but the routed experts', and those that transformers uses without calling them.
DENSE = r".*(_proj\w*|shared_mlp.\w+_linear|shared_expert_gate|\.w\d|lm_head)"
NO_EXPERTS = {
    "target_modules": DENSE,
    "exclude_modules": r".*(\.experts\.|(mixer|mamba).out|norm).*",
}
# For this family, peft takes any mention of a feed-forward's matrices to mean the experts' too.
NEXT = {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]}


@pytest.mark.parametrize(
    "variant",
    [
        "granitemoeshared",  # Q and K are permuted, and gate and up are one matrix in folders
        "qwen3_5_text",  # value heads are tiled
        "qwen3_next",  # two matrices are mingled in folders
        *map(full, ["phi3", "llama-bias", "qwen3", "gemma3_text", "gemma4_text-small", "smollm3"]),
        *map(full, ["lfm2", "nemotron_h", "granitemoehybrid-mamba", "qwen3_5_moe_text"]),
    ],
)
def test_each_mix_of_formats_gives_pefts_logits(tmp_path, variant):
    model = make_model(variant, num_experts_per_tok=6)  # all, so that rounding breaks no tie
    folder = save_model(model, tmp_path / "base")
    targets = NEXT if variant == "qwen3_next" else NO_EXPERTS
    truth = transformers_logits(make_adapter(model, tmp_path / "peft", **targets), TOKENS)
    file = write_gguf(folder, tmp_path / "base.gguf")
    converted = write_gguf_adapter(model.config, tmp_path / "peft", tmp_path / "lora.gguf")
    check_logits(file, tmp_path / "peft", truth)
    check_logits(file, converted, truth)
    check_logits(folder, tmp_path / "peft", truth, "reference")
    if variant != "qwen3_next":
        check_logits(folder, converted, truth)
        return
    with pytest.raises(LatheError, match="attn_gate"):  # two pairs for what is one matrix here
        check_logits(folder, converted, truth)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "lora_alpha": 4},
        {
            "rank_pattern": {"q_proj": 1, r"1\.mlp\..*": 10},
            "alpha_pattern": {"^model.layers.0.mlp.up_proj": 20, "(o|up)_proj": 2, "proj": 99},
        },
        {"r": 300, "lora_alpha": 500, "layers_to_transform": [1], "target_modules": ["up_proj"]},
    ],
)
def test_settings_that_change_the_scale(llama, tmp_path, settings):
    adapted = make_adapter(llama.models["base"], tmp_path, **settings)
    check_logits(llama.base, tmp_path, transformers_logits(adapted, TOKENS))


@pytest.mark.parametrize("level", ["plain", "avx2", "avx512"])
def test_bits_do_not_depend_on_neighbours_or_threads(llama, monkeypatch, level):
    monkeypatch.setenv("LATHE_CPU", level)
    truth = transformers_logits(llama.models["b"], TOKENS)
    results = []
    for threads, gather in (1, lambda streams: streams), (3, list):
        with (
            Model(llama.base, threads=threads) as base,
            adapt(base, llama.a) as a,
            adapt(base, llama.b) as b,
        ):
            assert relative_error(truth, b.logits(TOKENS)) < BOUNDS["cpu"]
            models = [a, base, b, a, a, b]
            streams = gather(m.generate(TOKENS[: 5 + 6 * i], 40) for i, m in enumerate(models))
            results.append([list(stream) for stream in streams])
    assert results[0] == results[1]


def test_a_prefix_belongs_to_the_adapters_contents(llama, tmp_path):
    def cached(model):
        stream = model.start("lathe_generate", model.request(TOKENS, max_tokens=1))
        return [event.cached_tokens for event in stream if event.kind == EVENT_TOKEN] != [0]

    same = shutil.copytree(llama.a, tmp_path / "same")
    with Model(llama.base) as base:
        assert [cached(base), cached(base)] == [False, True]
        for path, expected in (llama.a, False), (llama.b, False), (same, True):
            with adapt(base, path) as adapted:
                assert cached(adapted) == expected
        edit_json(same / "adapter_config.json", lora_alpha=10)
        with adapt(base, same) as adapted:
            assert not cached(adapted)


def test_an_adapter_outlives_its_handle_while_a_cancelled_request_runs(llama):
    with Model(llama.base) as base:
        expected = list(base.generate(TOKENS, 5))
        for _ in range(10):
            with adapt(base, llama.a) as a, contextlib.closing(a.generate(TOKENS, 999)) as stream:
                next(stream)
        assert list(base.generate(TOKENS, 5)) == expected


def test_speculation_changes_nothing(llama):
    def reply(**options):
        with Model(llama.base, **options) as base, adapt(base, llama.a) as a:
            request = a.request(TOKENS, max_tokens=60, temperature=0, logprobs=True)
            request.ignore_stop_tokens = True
            stream = a.start("lathe_generate", request)
            events = [(e.token, e.logprob, e.drafted_tokens) for e in stream]
        return [event[:2] for event in events], events[-1][2]

    drafted, count = reply(draft=os.fsencode(llama.base))
    assert count > 0 and drafted == reply(no_lookup=True)[0]


@pytest.mark.usefixtures("cuda")
def test_cuda_runs_a_mixed_batch(llama):
    with Model(llama.base, "cuda") as base:
        before = list(base.generate(TOKENS[:5], 4))
        with adapt(base, llama.a) as a, adapt(base, llama.b) as b:
            models = {"a": a, "base": base, "b": b}
            streams = {name: model.generate(TOKENS[:12], 4) for name, model in models.items()}
            for name, stream in streams.items():
                tokens, logprobs = zip(*stream, strict=True)
                rows = transformers_logits(llama.models[name], [*TOKENS[:12], *tokens])[11:-1]
                truth = rows[range(4), tokens] - np.log(np.exp(rows).sum(-1))
                np.testing.assert_allclose(logprobs, truth, atol=0.02)
            assert list(base.generate(TOKENS[:5], 4)) == before


@pytest.mark.full
@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("variant", ["qwen3_5_text", "nemotron_h", "gemma3_text", "llama-bias"])
def test_cuda_gives_pefts_logits(tmp_path, variant):
    model = make_model(variant)
    truth = transformers_logits(make_adapter(model, tmp_path / "peft", **NO_EXPERTS), TOKENS)
    check_logits(save_model(model, tmp_path / "base"), tmp_path / "peft", truth, "cuda")


@pytest.mark.full
@pytest.mark.usefixtures("cuda")
def test_cuda_adapts_gates_and_ups_of_two_types_and_layers_on_the_cpu(lathe, llama, tmp_path):
    base = shutil.copytree(llama.base, tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    tensors |= {name: tensors[name].astype(np.float16) for name in tensors if "gate_proj" in name}
    save_file(tensors, base / "model.safetensors")
    check_logits(base, llama.a, transformers_logits(llama.models["a"], TOKENS), "cuda")
    result = lathe("run", base, "--lora", llama.a, "--device", "cuda", "--cpu-layers", 1, *GREEDY)
    assert result.stdout.strip() == greedy_reply(llama.models["a"]).strip()


Q = f"{PREFIX}layers.0.self_attn.q_proj"
ZEROS = np.zeros((6, 72), np.float32)


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        *(({key: True}, {}, key) for key in ["use_dora", "lora_bias", "next_years_idea"]),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"layer_replication": [[0, 1]]}, {}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, {}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"lora_alpha": "8"}, {}, "lora_alpha is not"),
        ({"lora_alpha": 1e300}, {}, "impossibly large"),
        ({"alpha_pattern": {"(": 1}}, {}, "no regular expression"),
        ({}, {f"{Q}.lora_A.weight": None}, "only one"),
        ({}, {f"{Q}.lora_A.weight": ZEROS[:, :8].copy()}, r"A \[6, 8\].*\[96, 72\]"),
        ({}, {f"{Q}.lora_A.weight": ZEROS + np.nan}, "NaN"),
        ({}, {f"{Q}.base_layer.bias": ZEROS}, "base_layer.bias"),
        ({}, {f"{PREFIX}embed_tokens.lora_embedding_A": ZEROS}, "embeddings"),
        ({}, {f"{PREFIX}layers.0.mlp.experts.lora_A.weight": ZEROS}, "routed experts"),
        ({}, {f"{PREFIX}layers.2.mlp.up_proj.lora_A.weight": ZEROS}, "layers.2.*no such matrix"),
    ],
)
def test_what_cannot_be_obeyed_is_named(llama, tmp_path, settings, tensors, cause):
    folder = shutil.copytree(llama.a, tmp_path / "a")
    edit_json(folder / "adapter_config.json", **settings)
    tensors = load_file(folder / WEIGHTS) | tensors
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / WEIGHTS)
    with Model(llama.base) as base, pytest.raises(LatheError, match=cause):
        adapt(base, folder)


def test_the_command(lathe, llama, tmp_path):
    result = lathe("run", llama.base, "--lora", llama.a / WEIGHTS, *GREEDY)
    assert result.stdout.strip() == greedy_reply(llama.models["a"]).strip()
    figures = [
        json.loads(lathe("perplexity", llama.base, "-", "--json", *flags, stdin=PROMPT).stdout)
        for flags in ([], ["--lora", llama.b])
    ]
    assert figures[0]["perplexity"] != figures[1]["perplexity"]
    for arguments, cause in [
        ([llama.base, "--lora", llama.a, "--lora", llama.b], "second adapter"),
        ([llama.base, "--lora", llama.base], "no adapter_config.json"),
        ([llama.base, "--lora", tmp_path / "absent"], "no such file"),
        ([llama.a], "--lora"),
    ]:
        assert cause in one_line(lathe("run", *arguments, "Hi", status=1))


def test_a_server_has_one_base_for_all_adapters(lathe, llama, tmp_path):
    store = {"LATHE_HOME": str(tmp_path / "store")}
    for name, line in ("plain", ""), ("tuned", f"ADAPTER {llama.b}"):
        (tmp_path / "Modelfile").write_text(f"FROM {llama.base}\n{line}")
        lathe("create", name, "-f", tmp_path / "Modelfile", env=store)
    lathe("cp", "tuned", "copy", env=store)
    result = lathe("run", "copy", *GREEDY, env=store)
    assert result.stdout.strip() == greedy_reply(llama.models["b"]).strip()
    lathe("rm", "copy", env=store)
    for command in ["convert", "tuned", tmp_path / "out.gguf"], ["verify", "tuned"]:
        assert "adapter" in one_line(lathe(*command, status=1, env=store))
    live = shutil.copytree(llama.a, tmp_path / "live")
    truths = {name: greedy_reply(model) for name, model in llama.models.items()}
    assert len(set(truths.values())) == 3
    served = {"plain": "base", "tuned": "b", "live": "a", "other": "b"}
    flags = ["--lora", live, "--lora", f"other={llama.b}", "--max-loaded", 1]
    with serve("plain", *flags, env=store) as server:

        def reply(name):
            return server.complete(PROMPT, model=name, max_tokens=8)

        listed = {each["id"].split(":")[0] for each in server.json("/v1/models")["data"]}
        assert listed == set(served)
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(reply, [*served] * 2))
        assert replies == [truths[name] for name in served.values()] * 2
        shutil.copytree(llama.b, live, dirs_exist_ok=True)  # as a trainer saves again
        assert reply("live") == truths["b"]
        log = server.log_path.read_text()
        assert log.count("loaded the adapter") == 4 and "unloaded" not in log


def test_a_back_end_without_adapters_refuses_them(llama, monkeypatch):
    monkeypatch.setenv("LATHE_CUDA_PLUGIN", str(BUILD / "liblathe-scripted.so"))
    with Model(llama.base, "cuda") as base, pytest.raises(LatheError, match="does not run LoRA"):
        adapt(base, llama.a)

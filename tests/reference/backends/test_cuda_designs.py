"""Models with experts, windows or recurrent layers on the CUDA back end, over the host shim: whole,
and shared with the CPU."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from expert_ties import without_near_ties
from library import log_softmax
from serving import serve
from test_cuda import SHIM, check_agreement, check_drafts_change_no_reply
from tiny_models import DESIGNS, PROSE, make_model, save_model, tokenizer, transformers_logits

ONE_OF_EACH = ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "gemma4_text-small"]
REPLY_TOKENS = 6
GREEDY = ["--raw", "--temperature", 0, "--repeat-penalty", 1, "-n", REPLY_TOKENS]
PROMPT = PROSE[:90]  # more tokens than a window or a block holds
TOLERANCE = 0.02  # of a log-probability, after 16-bit products; logits have a spread of about 1


def saved(folder, variant, **changes):
    oracle = make_model(variant, **changes)
    return SimpleNamespace(oracle=oracle, folder=save_model(oracle, folder))


@pytest.fixture(
    scope="module",
    params=[pytest.param(v, marks=[] if v in ONE_OF_EACH else pytest.mark.full) for v in DESIGNS],
)
def tiny(request, tmp_path_factory):
    return saved(tmp_path_factory.mktemp(request.param), request.param)


def greedy_reply(oracle):
    prompt, reply = tokenizer().encode(PROMPT), []
    while len(reply) < REPLY_TOKENS and tokenizer().eos_token_id not in reply:
        reply.append(int(transformers_logits(oracle, prompt + reply)[-1].argmax()))
    return tokenizer().decode(reply, skip_special_tokens=True).strip()


def test_run_says_what_transformers_does(lathe, tiny):
    result = lathe("run", tiny.folder, "--device", "cuda", *GREEDY, PROMPT, env=SHIM)
    assert result.stdout.strip() == greedy_reply(tiny.oracle)


@pytest.mark.full
@pytest.mark.parametrize("shared", [[], ["--cpu-layers", 1]])
def test_a_draft_changes_no_reply(lathe, tiny, tmp_path, shared):
    stranger = saved(tmp_path, "qwen3", hidden_size=32).folder
    reply = check_drafts_change_no_reply(lathe, tiny.folder, stranger, *shared, prompt=PROMPT)
    assert reply.startswith(greedy_reply(tiny.oracle).rstrip("\ufffd"))


def test_verify_agrees(lathe, tiny):
    check_agreement(lathe, tiny.folder)


@pytest.mark.full
def test_verify_agrees_when_the_cpu_has_a_share(lathe, tiny):
    options = ["--device", "cuda", "--cpu-experts", 2, "--cpu-layers", 1, "--json"]
    report = json.loads(lathe("verify", tiny.folder, *options, env=SHIM).stdout)
    assert report["agree"]
    assert report["device"].startswith("cuda (host shim) + cpu")


def heads(count, kv_count, size):
    return {"num_attention_heads": count, "num_key_value_heads": kv_count, "head_dim": size}


# The heads and routers of the published models, on a narrow stream.
PUBLISHED = {
    "qwen3_moe": heads(32, 4, 128) | {"num_experts": 128, "num_experts_per_tok": 8},
    "gpt_oss": heads(64, 8, 64) | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "qwen3_5_moe_text": heads(16, 2, 256)
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_hidden_layers": 2}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"num_experts": 256, "num_experts_per_tok": 8},
    "gemma4_text-experts": heads(16, 8, 256)
    | {"global_head_dim": 512, "num_global_key_value_heads": 2}
    | {"num_experts": 128, "top_k_experts": 8},
}


@pytest.mark.full
@pytest.mark.parametrize("variant", PUBLISHED)
def test_verify_agrees_on_published_shapes_and_a_large_gpu(lathe, tmp_path, variant):
    folder = saved(tmp_path, variant, **PUBLISHED[variant]).folder
    check_agreement(lathe, folder, env={"LATHE_SHIM_MULTIPROCESSORS": "132"})


def check_next_token(server, oracle, prompt):
    """Returns how many of the prompt's tokens were found in the cache."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 3}
    reply = server.json("/v1/completions", body)
    expected = sorted(log_softmax(transformers_logits(oracle, prompt))[-1], reverse=True)
    best = reply["choices"][0]["logprobs"]["token_logprobs"][0]
    assert best == pytest.approx(expected[0], abs=TOLERANCE)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    "shared", [[], pytest.param(["--cpu-experts", 9, "--cpu-layers", 1], marks=pytest.mark.full)]
)
def test_serve_batches_and_reuses_prefixes(tiny, shared):
    text = tokenizer().encode(PROSE)
    first = without_near_ties(tiny.oracle, text[:50])
    others = [without_near_ties(tiny.oracle, text[at : at + 5]) for at in (100, 200)]
    with (
        serve(tiny.folder, "--device", "cuda", *shared, env=SHIM) as server,
        ThreadPoolExecutor() as pool,
    ):
        prompts = [first[:40], *others]
        assert not any(pool.map(lambda p: check_next_token(server, tiny.oracle, p), prompts))
        assert check_next_token(server, tiny.oracle, first) >= 32


# ---- A model larger than the GPU ----


@pytest.fixture(scope="module")
def bulky(tmp_path_factory):
    """Each of its two layers has 7.1 MB of experts. On a GPU, as f16 with rows of 96 padded to
    128, they take 4.3 MB, and the rest of the model 0.6 MB."""
    return saved(tmp_path_factory.mktemp("bulky"), "qwen3_moe", moe_intermediate_size=1024)


def test_experts_move_to_the_cpu_when_the_gpu_is_short(lathe, bulky):
    command = ["run", bulky.folder, "--context", 64, *GREEDY, PROMPT]
    pinned = [*command, "--device", "cuda", "--cpu-experts", 0]
    refused = lathe(*pinned, env=SHIM | {"LATHE_SHIM_MEGABYTES": "280"}, status=1)
    assert "a larger --cpu-experts or --cpu-layers" in refused.stderr
    needs = re.search(r"needs (\d+) MB for weights and (\d+) MB", refused.stderr)
    assert int(needs[1]) == 9
    # Short by 1 to 3 MB, as both are rounded: less than one layer's experts.
    short = SHIM | {"LATHE_SHIM_MEGABYTES": str(int(needs[1]) + int(needs[2]) - 2)}
    result = lathe(*command, env=short | {"LATHE_CUDA_CONVEYOR": "0"})
    assert "the GPU is too small for the whole model: 7 of 12 MB" in result.stderr
    assert "(--cpu-experts 1 --cpu-layers 0)" in result.stderr
    assert result.stdout.strip() == greedy_reply(bulky.oracle)
    # The experts that come over for a prompt need the room of a layer's.
    result = lathe(*command, "--verbose", env=short | {"LATHE_CUDA_TUNE": "convey_from=16"})
    assert "(--cpu-experts 2 --cpu-layers 0)" in result.stderr
    assert "prompts of 16 tokens or more bring them to the GPU" in result.stderr
    assert result.stdout.strip() == greedy_reply(bulky.oracle)


def test_flags_say_what_runs_on_the_cpu(lathe, bulky):
    flags = ["--device", "cuda", "--cpu-experts", 999, "--cpu-layers", 1, "--verbose"]
    result = lathe("run", bulky.folder, *flags, *GREEDY, PROMPT, env=SHIM)
    assert "(--cpu-experts 2 --cpu-layers 1)" in result.stderr
    assert "too small" not in result.stderr
    assert result.stdout.strip() == greedy_reply(bulky.oracle)

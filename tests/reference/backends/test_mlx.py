"""The command and the server on the MLX back end. The family tests run on it too."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import full
from expert_ties import without_near_ties
from library import log_softmax
from serving import serve
from test_cuda_designs import (
    GREEDY,
    ONE_OF_EACH,
    PROMPT,
    TOLERANCE,
    check_next_token,
    greedy_reply,
    saved,
)
from tiny_models import DESIGNS, PROSE, tokenizer, transformers_logits

MLX = ["--device", "mlx"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(variant, marks=[] if variant in ONE_OF_EACH else pytest.mark.full)
        for variant in ["qwen3", *DESIGNS]
    ],
)
def tiny(request, tmp_path_factory):
    return saved(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("dense"), "qwen3", hidden_size=32)


@pytest.mark.parametrize("cache", ["f16", full("q8")])
def test_verify_agrees(lathe, tiny, cache):
    options = [*MLX, "--kv-type", cache, "--json", "--prompt", PROMPT * 2]
    report = json.loads(lathe("verify", tiny.folder, *options).stdout)
    assert report["agree"]
    assert report["device"].startswith("mlx (")
    assert report["values_compared"] > 0


@pytest.mark.full
def test_drafts_change_no_reply(lathe, tiny, dense):
    """The model's own draft tokens are right, and a stranger's are taken back."""
    expected = greedy_reply(tiny.oracle)
    for draft in (tiny, dense):
        result = lathe("run", tiny.folder, *MLX, "--draft", draft.folder, *GREEDY, PROMPT)
        assert result.stdout.strip() == expected


def test_serve_batches_and_reuses_prefixes(tiny):
    text = tokenizer().encode(PROSE)
    first = without_near_ties(tiny.oracle, text[:50])
    others = [without_near_ties(tiny.oracle, text[at : at + 5]) for at in (100, 200)]
    with serve(tiny.folder, *MLX) as server, ThreadPoolExecutor() as pool:
        prompts = [first[:40], *others]
        assert not any(pool.map(lambda p: check_next_token(server, tiny.oracle, p), prompts))
        assert all(
            n >= 32
            for n in pool.map(check_next_token, [server] * 3, [tiny.oracle] * 3, [first] * 3)
        )


def test_replies_that_run_ahead_say_what_transformers_does(dense):
    """A batch starts to run ahead after 16 steps, and then crosses into its next block."""
    prompt, expected = tokenizer().encode(PROSE)[:10], []
    body = {"prompt": list(prompt), "temperature": 0, "max_tokens": 28, "logprobs": 1}
    for _ in range(body["max_tokens"]):
        logprobs = log_softmax(transformers_logits(dense.oracle, prompt))[-1]
        prompt.append(int(logprobs.argmax()))
        expected.append(logprobs.max())
    with serve(dense.folder, *MLX, "--no-lookup") as server:
        for count in (1, 3):
            reply = server.json("/v1/completions", body | {"n": count, "ignore_eos": True})
            actual = [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]
            assert actual == [pytest.approx(expected, abs=TOLERANCE)] * count


@pytest.mark.full
def test_two_models_take_turns(tiny, dense):
    def reply(model):
        return server.complete(PROMPT, model=model.folder.name, max_tokens=30)

    with serve(tiny.folder, dense.folder, *MLX) as server, ThreadPoolExecutor() as pool:
        alone = [reply(model) for model in (tiny, dense)]
        assert list(pool.map(reply, (tiny, dense))) == alone


def test_auto_takes_it_only_on_a_mac(lathe, dense):
    log = lathe("run", dense.folder, "--verbose", *GREEDY, PROMPT).stderr
    assert ("weights on mlx (" in log) == (sys.platform == "darwin")


def test_asked_for_by_name_it_never_falls_back(lathe, dense, tmp_path):
    absent = {"LATHE_MLX_PLUGIN": str(tmp_path / "absent.so")}
    failed = lathe("run", dense.folder, *MLX, *GREEDY, PROMPT, env=absent, status=1)
    assert "cannot use the device mlx" in failed.stderr
    assert "absent.so" in failed.stderr

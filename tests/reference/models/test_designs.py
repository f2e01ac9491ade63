"""Tiny random models with experts, windows or recurrent layers, against transformers."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from expert_ties import first_near_tie, typical_error, without_near_ties
from gguf_files import llama_cpp_logits, quantise, write_gguf
from library import EVENT_TOKEN, Model, log_softmax, relative_error
from serving import serve
from test_cuda import GREEDY, PROMPT, SHIM, check_agreement
from test_families import TOKENS, TOLERANCE, assert_matches
from tiny_models import (
    DESIGNS,
    PROSE,
    make_model,
    rotary,
    save_model,
    tokenizer,
    transformers_logits,
)


@pytest.fixture(scope="module", params=DESIGNS)
def tiny(request, tmp_path_factory):
    oracle = make_model(request.param)
    folder = save_model(oracle, tmp_path_factory.mktemp(request.param))
    gguf = write_gguf(folder, folder / "model.gguf")
    tokens = without_near_ties(oracle, TOKENS)
    return SimpleNamespace(oracle=oracle, folder=folder, gguf=gguf, tokens=tokens)


@pytest.mark.parametrize("device", TOLERANCE)
def test_prompt_longer_than_the_window(tiny, device):
    for path in (tiny.folder, tiny.gguf):
        assert_matches(path, tiny.oracle, device, tiny.tokens)


@pytest.mark.parametrize("device", TOLERANCE)
def test_cached_decoding(tiny, device):
    with Model(tiny.folder, device) as model:
        for start in range(80):
            prompt = TOKENS[start : start + 10]
            reply, logprobs = zip(*model.generate(prompt, 40), strict=True)
            if device == "reference" or first_near_tie(tiny.oracle, [*prompt, *reply]) is None:
                break
    expected = log_softmax(transformers_logits(tiny.oracle, [*prompt, *reply]))
    assert np.abs(expected[np.arange(9, 49), reply] - logprobs).max() < 4 * TOLERANCE[device]


def test_mixed_batch(tiny):
    """Prompts of several lengths join replies under way, and change no bit of either."""
    prompts = [tiny.tokens[:length] for length in (100, 3, 33, 70)]
    with Model(tiny.folder) as model:
        alone = model.logits(tiny.tokens)
        replies = [list(model.generate(prompt, 150)) for prompt in prompts[1:]]
    with Model(tiny.folder, threads=2) as model, ThreadPoolExecutor(len(prompts)) as pool:
        streams = [model.generate(prompt, 150) for prompt in prompts[1:]]
        together = list(pool.map(model.logits, prompts))
        assert [list(stream) for stream in streams] == replies
    assert all(np.array_equal(logits, alone[: len(logits)]) for logits in together)
    expected = transformers_logits(tiny.oracle, tiny.tokens)
    assert relative_error(expected, together[0]) < TOLERANCE["cpu"]


def test_a_reused_prefix_gives_what_a_fresh_start_does(tiny):
    """A second turn, a branch from before the window, another text, and the first again."""
    text = tokenizer().encode(PROSE)
    prompts = [text[:300], text[:340], text[:70] + text[500:520], text[600:700], text[:300]]
    with Model(tiny.folder) as model:
        for prompt in prompts:
            request = model.request(prompt, max_tokens=8, temperature=1, seed=1, logprobs=True)
            request.ignore_stop_tokens = True
            events = model.start("lathe_generate", request)
            reply = [(event.token, event.logprob) for event in events if event.kind == EVENT_TOKEN]
            assert reply == list(model.generate(prompt, 8))


def test_run_serve_and_verify(tiny, lathe):
    reply = lathe("run", tiny.folder, *GREEDY, "--device", "cpu", "--threads", 1).stdout
    assert reply.strip()
    with serve(tiny.gguf, "--device", "cpu") as server:
        assert server.complete(PROMPT, max_tokens=8).strip() == reply.strip()
    lathe("verify", tiny.gguf, "--device", "cpu", "--threads", 1)


@pytest.mark.full
def test_cuda_over_the_shim(tiny, lathe):
    check_agreement(lathe, tiny.folder)
    on_gpu = lathe("run", tiny.gguf, *GREEDY, "--device", "cuda", env=SHIM).stdout
    assert on_gpu == lathe("run", tiny.gguf, *GREEDY, "--device", "cpu").stdout


def typical_error_from_llama_cpp(llama_cpp, path, device):
    tokens, theirs = llama_cpp_logits(llama_cpp, path, PROSE[:150])
    with Model(path, device) as model:
        ours = model.logits(tokens)
    return typical_error(theirs, ours)


def test_llama_cpp_reads_the_same_file_alike(tiny, llama_cpp, tmp_path):
    path = tiny.gguf
    if (
        tiny.oracle.config.model_type == "gpt_oss"
    ):  # llama.cpp rounds YaRN's range; the model does not
        unscaled = save_model(make_model("gpt_oss", **rotary("default")), tmp_path)
        path = write_gguf(unscaled, tmp_path / "model.gguf")
    assert typical_error_from_llama_cpp(llama_cpp, path, "reference") < TOLERANCE["cpu"]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Q4_K_M", "MXFP4_MOE"])
@pytest.mark.parametrize("variant", DESIGNS)
def test_quantised_by_llama_cpp(variant, kind, llama_cpp, tmp_path):
    """Each engine rounds activations to 8 bits in its own way."""
    widths = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    if "moe_intermediate_size" not in DESIGNS[variant]:
        del widths["moe_intermediate_size"]
    folder = save_model(make_model(variant, **widths), tmp_path)
    path = quantise(llama_cpp, write_gguf(folder, folder / "model.gguf"), kind)
    for device in TOLERANCE:
        assert typical_error_from_llama_cpp(llama_cpp, path, device) < 0.1

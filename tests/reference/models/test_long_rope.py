"""Rotary scalings that depend on a sequence's length, against transformers with no cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import BUILD
from library import EVENT_TOKEN, LatheError, Model, log_softmax, relative_error
from test_families import TOKENS
from test_published_forms import reloaded, save_phi
from tiny_models import make_model, rotary, save_model, transformers_logits

ORIGINAL = 64  # positions, as save_phi has it
LOGPROB_TOLERANCE = 0.02  # after 16-bit products; the wrong factors cost ten times that
REPEATING = [*TOKENS[:7]] * 10


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    return save_phi("Phi-4-mini", folder)[0], reloaded(folder)


@pytest.fixture(params=["reference", "cpu", "mlx", "cuda"])
def model(request, phi, monkeypatch):
    monkeypatch.setenv("LATHE_CUDA_PLUGIN", str(BUILD / "liblathe-cuda-shim.so"))
    with Model(phi[0], request.param, context=128, max_running=4) as opened:
        yield opened


def check_reply(model, oracle, prompt, count):
    """Each token must have the probability that it has after a fresh pass over all before it.
    Returns how many of the prompt's were cached."""
    request = model.request(prompt, max_tokens=count, temperature=0, logprobs=True)
    request.ignore_stop_tokens = True
    tokens = list(prompt)
    for event in model.start("lathe_generate", request):
        if event.kind == EVENT_TOKEN:
            expected = log_softmax(transformers_logits(oracle, tokens)[-1])[event.token]
            assert event.logprob == pytest.approx(expected, abs=LOGPROB_TOLERANCE), len(tokens)
            tokens.append(event.token)
            cached = event.cached_tokens
    assert len(tokens) == len(prompt) + count
    return cached


def test_the_two_sets_of_factors_give_different_answers(phi):
    short, long = (transformers_logits(phi[1], TOKENS[:n]) for n in (ORIGINAL, ORIGINAL + 1))
    gaps = np.abs(log_softmax(short[-1]) - log_softmax(long[-2]))
    assert np.median(gaps) > 5 * LOGPROB_TOLERANCE


def test_a_reply_crosses_the_boundary_and_the_cache_keeps_both_forms(phi, model):
    assert check_reply(model, phi[1], TOKENS[: ORIGINAL - 4], 8) == 0
    assert check_reply(model, phi[1], TOKENS[:40], 1) == 39
    assert check_reply(model, phi[1], TOKENS[: ORIGINAL + 2], 1) >= ORIGINAL - 4


@pytest.mark.parametrize("device", ["reference", "cpu", "mlx"])
def test_logits_and_embeddings_on_either_side(phi, device):
    folder, oracle = phi
    with Model(folder, device) as model:
        for length in (ORIGINAL, ORIGINAL + 1, 40):
            tokens = TOKENS[:length]
            last = model.logits(tokens, length - 1)
            assert relative_error(transformers_logits(oracle, tokens)[-1:], last) < 3e-3
            with torch.no_grad():
                hidden = oracle.model(torch.tensor([tokens])).last_hidden_state[0, -1].numpy()
            assert relative_error(hidden / np.linalg.norm(hidden), model.embed(tokens)) < 3e-3


@pytest.mark.parametrize("drafts", [False, True])
def test_company_drafts_and_a_small_cache_change_no_reply(phi, drafts):
    prompts = [REPEATING[:50], REPEATING[:66], TOKENS[:55], TOKENS[:20]]
    with Model(phi[0], no_lookup=True) as model:
        alone = [list(model.generate(prompt, 30)) for prompt in prompts]
    options = {"draft": bytes(phi[0])} if drafts else {}
    with Model(phi[0], context=96, kv_tokens=192, **options) as model, ThreadPoolExecutor() as pool:
        assert [list(model.generate(prompt, 30)) for prompt in prompts] == alone
        assert list(pool.map(list, [model.generate(prompt, 30) for prompt in prompts])) == alone


def test_dynamic_scaling_is_refused_past_the_stated_context(tmp_path):
    oracle = make_model("llama", max_position_embeddings=64, **rotary("dynamic", factor=2.0))
    save_model(oracle, tmp_path)
    with Model(tmp_path, "reference", context=64) as model:
        expected = transformers_logits(oracle, TOKENS[:64])
        assert relative_error(expected, model.logits(TOKENS[:64])) < 5e-5
    with pytest.raises(LatheError, match=r"dynamic rotary scaling.* 64 tokens"):
        Model(tmp_path, context=65)

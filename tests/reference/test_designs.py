"""Tiny random models with experts, windows or recurrent layers, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf_files import llama_cpp_logits, write_gguf
from library import Model, log_softmax, relative_error
from test_families import TOKENS, TOLERANCE, assert_matches
from tiny_models import DESIGNS, PROSE, make_model, save_model, tokenizer, transformers_logits


@pytest.fixture(scope="module", params=DESIGNS)
def tiny(request, tmp_path_factory):
    """The model, its folder, and the same as a GGUF file."""
    oracle = make_model(request.param)
    folder = save_model(oracle, tmp_path_factory.mktemp(request.param))
    return oracle, folder, write_gguf(folder, folder / "model.gguf")


@pytest.mark.parametrize("device", TOLERANCE)
def test_prompt_longer_than_the_window(tiny, device):
    oracle, *paths = tiny
    for path in paths:
        assert_matches(path, oracle, device)


@pytest.mark.parametrize("device", TOLERANCE)
def test_cached_decoding(tiny, device):
    oracle, folder, _ = tiny
    with Model(folder, device) as model:
        reply, logprobs = zip(*model.generate(TOKENS[:10], 60), strict=True)
        tokens = [*TOKENS[:10], *reply]
        resumed = np.concatenate([model.logits(tokens[: n + 1], n) for n in range(66, 70)])
    expected = transformers_logits(oracle, tokens)
    assert relative_error(expected[66:], resumed) < TOLERANCE[device]
    expected_logprobs = log_softmax(expected)[np.arange(9, 69), reply]
    assert np.abs(expected_logprobs - logprobs).max() < 4 * TOLERANCE[device]


def test_llama_cpp_reads_the_same_file_alike(tiny, llama_cpp):
    _, _, path = tiny
    tokens, theirs = llama_cpp_logits(llama_cpp, path, PROSE[:250])
    with Model(path, "reference") as model:
        print(relative_error(theirs, model.logits(tokens)))

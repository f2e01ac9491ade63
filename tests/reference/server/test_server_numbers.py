"""The numbers that the server returns for a trained model, against transformers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from serving import serve, user
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 0.02  # in log-probability; lathe's cache holds 16-bit floats

# The openai package calls its own completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def server(real_model):
    with serve(real_model, "--alias", "real", "--context", 256) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="module")
def reference(real_model):
    return AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32).requires_grad_(
        False
    )


def logprobs_after_each(reference, ids):
    return reference(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_prompt_logprobs(server, tokenizer, reference):
    text = "Water boils at 100 degrees, and ice melts at zero."
    ids = tokenizer.encode(text)
    rows = logprobs_after_each(reference, ids)[:-1]
    request = {"model": "real", "prompt": text, "echo": True, "max_tokens": 0, "logprobs": 3}
    scores = server.openai(strict=False).completions.create(**request).choices[0].logprobs
    assert scores.tokens == [tokenizer.decode(token) for token in ids]
    expected = rows[range(len(rows)), ids[1:]]
    np.testing.assert_allclose(scores.token_logprobs[1:], expected, atol=TOLERANCE)
    likeliest = [sorted(top.values(), reverse=True)[:3] for top in scores.top_logprobs[1:]]
    np.testing.assert_allclose(likeliest, rows.topk(3).values, atol=TOLERANCE)


def test_a_greedy_chat_and_its_logprobs(server, tokenizer, reference):
    messages = user("What is the capital of France?")
    choice = (
        server.openai()
        .chat.completions.create(
            model="real", messages=messages, temperature=0, max_tokens=20, logprobs=True
        )
        .choices[0]
    )
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = [*tokenizer.encode(choice.message.content), tokenizer.eos_token_id]
    best = logprobs_after_each(reference, prompt + reply)[len(prompt) - 1 : -1].max(-1)
    assert best.indices.tolist() == reply
    returned = [entry.logprob for entry in choice.logprobs.content]
    np.testing.assert_allclose(returned, best.values, atol=TOLERANCE)


def test_embeddings_are_the_last_hidden_state(server, tokenizer, reference):
    texts = ["A heron by the river", "def add(a, b):"]
    items = server.openai(strict=False).embeddings.create(model="real", input=texts).data
    for text, item in zip(texts, items, strict=True):
        state = reference.model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0, -1]
        assert np.linalg.norm(item.embedding - (state / state.norm()).numpy()) < 0.005


@pytest.mark.full
def test_lm_evaluation_harness_scores_a_task(server, real_model, tokenizer, reference, tmp_path):
    pytest.importorskip("lm_eval", reason="install tests/requirements-full.txt")
    questions = [
        {"text": "The capital of France is", "choices": ["Rome", "Paris"], "answer": 1},
        {"text": "Cats like to chase", "choices": ["mice", "tall buildings"], "answer": 0},
        {"text": "One, two, three,", "choices": ["purple", "four"], "answer": 1},
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    settings = f"model=real,base_url={server.url}/v1/completions,tokenizer={real_model}"
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--tasks", "local"]
    command += ["--model_args", settings, "--include_path", tmp_path, "--batch_size", "4"]
    command += ["--output_path", tmp_path / "out", "--log_samples"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    subprocess.run(command, env=os.environ | offline, cwd=tmp_path, check=True)

    results = json.loads(next(tmp_path.glob("out/*/results_*.json")).read_text())
    assert results["results"]["local"]["acc,none"] == 1
    samples = next(tmp_path.glob("out/*/samples_*.jsonl")).read_text().splitlines()
    assert len(samples) == len(questions)
    for sample in map(json.loads, samples):
        text, choices = sample["doc"]["text"], sample["doc"]["choices"]
        for choice, (score, _) in zip(choices, sample["filtered_resps"], strict=True):
            ids, start = tokenizer.encode(f"{text} {choice}"), len(tokenizer.encode(text))
            rows = logprobs_after_each(reference, ids)[start - 1 : -1]
            expected = rows[range(len(rows)), ids[start:]].sum().item()
            assert float(score) == pytest.approx(expected, abs=2 * TOLERANCE)


@pytest.mark.full
def test_token_rules_are_those_of_transformers(server, real_model):
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    question = user("What is the capital of France?")
    ids = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    words = ["Paris", "capital of"]
    banned = [tokenizer.encode(space + word) for word in words for space in ["", " "]]
    allowed = list(range(3, 3000, 2))
    replies = {server.complete(ids, max_tokens=12)}
    for ours, theirs in [
        ({"bad_words": words}, {"bad_words_ids": banned}),
        ({"min_tokens": 10}, {"min_new_tokens": 10}),
        ({"allowed_token_ids": allowed}, {"prefix_allowed_tokens_fn": lambda *_: allowed}),
    ]:
        made = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12, **theirs)
        expected = tokenizer.decode(made[0, len(ids) :], skip_special_tokens=True)
        assert server.complete(ids, max_tokens=12, **ours) == expected
        replies.add(expected)
    assert len(replies) == 4

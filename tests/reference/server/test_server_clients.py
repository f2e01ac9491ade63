"""Each API through its official client, streamed and not."""

import math

import anthropic
import numpy as np
import ollama
import openai
import pytest
import serving
from byte_models import (
    FIM_MIDDLE,
    FIM_PREFIX,
    FIM_SUFFIX,
    SCRIPT,
    SCRIPT_TEXT,
    TURN_END,
    WIDTH,
    write_model,
)
from prometheus_client.parser import text_string_to_metric_families
from serving import serve, user

PROMPT_TOKENS = len("user\nHi\nassistant\n") + 3  # of user("Hi"): its bytes, and three controls

# The openai package calls its own completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = [write_model(folder / "a.gguf"), write_model(folder / "b.gguf", scripted=True)]
    with serve(*models, "--alias", "random", "--alias", "team/script", "--context", 512) as server:
        yield server


def test_openai_models(server):
    client = server.openai()
    assert [model.id for model in client.models.list()] == ["random", "team/script"]
    assert client.models.retrieve("team/script").id == "team/script"
    assert [model.id for model in server.anthropic().models.list()] == ["random", "team/script"]
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("absent")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_openai_chat(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    reply = server.openai().chat.completions.create(model="team/script", messages=parts)
    choice = reply.choices[0]
    assert (choice.message.content, choice.finish_reason) == (SCRIPT_TEXT, "stop")
    assert reply.usage.prompt_tokens == PROMPT_TOKENS
    assert reply.usage.completion_tokens == len(SCRIPT)


def test_openai_streamed_choices_equal_whole_ones(server):
    chat = server.openai().chat.completions
    request = {"model": "random", "messages": user("Hi"), "n": 3, "seed": 7, "temperature": 1}
    request |= {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3}
    whole = chat.create(**request)
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.usage.prompt_tokens == PROMPT_TOKENS

    chunks = list(chat.create(**request, stream=True, stream_options={"include_usage": True}))
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks[:-1] if c.choices[0].index == choice.index]
        assert [part.delta.role for part in parts[:2]] == ["assistant", None]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [entry for p in parts for entry in p.logprobs.content] == choice.logprobs.content
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
        assert all(len(entry.top_logprobs) == 3 for entry in choice.logprobs.content)
    assert chat.create(**request | {"seed": 8}).choices != whole.choices


def test_logprobs_carry_the_bytes_of_split_characters(server):
    chat = server.openai().chat.completions
    reply = chat.create(model="team/script", messages=user("Hi"), logprobs=True)
    entries = reply.choices[0].logprobs.content
    assert [bytes(entry.bytes) for entry in entries] == SCRIPT
    assert entries[7].token == r"bytes:\xf0"


def test_sampling_fields_take_effect(server):
    def sample(**fields):
        return server.complete("Once", model="random", max_tokens=60, seed=1, **fields)

    greedy = sample()
    assert sample(temperature=2) != greedy
    for narrow in [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}]:
        assert sample(temperature=2, **narrow) == greedy
    for name in ["presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty"]:
        assert len(set(sample(**{name: 2}))) > len(set(greedy))
    assert sample(logit_bias={ord("z"): 100}) == "z" * 60
    assert greedy[0] not in sample(logit_bias={ord(greedy[0]): -100})


def test_openai_completions_in_a_batch_beyond_the_window(server):
    create = server.openai().completions.create
    prompts = [f"prompt {number}" for number in range(40)]
    request = {"model": "random", "temperature": 0, "max_tokens": 4, "n": 2}
    texts = [choice.text for choice in create(prompt=prompts, **request).choices]
    alone = [server.complete(prompt, model="random", max_tokens=4) for prompt in prompts]
    assert texts == [text for text in alone for _ in range(2)]
    by_ids = create(prompt=[list(prompt.encode()) for prompt in prompts], **request)
    assert [choice.text for choice in by_ids.choices] == texts
    assert by_ids.usage.prompt_tokens == len("".join(prompts))

    streamed = [""] * len(texts)
    lenient = server.openai(strict=False)  # the client's type allows no null finish_reason here
    for chunk in lenient.completions.create(prompt=prompts, stream=True, **request):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    assert len(server.complete("Once", model="random")) == 16


def test_echo_scores_the_prompt_as_it_would_a_reply(server):
    def score(prompt, **fields):
        body = {"model": "random", "prompt": prompt, "temperature": 0, "logprobs": 2, "echo": True}
        return server.json("/v1/completions", body | fields)["choices"]

    first, second = score("Once", max_tokens=6, n=2)
    scores = first["logprobs"]
    assert first["text"].startswith("Once") and second["logprobs"] == scores
    assert scores["tokens"] == list(first["text"]) and scores["text_offset"] == list(range(10))
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    (again,) = score(list(first["text"].encode()), max_tokens=0)
    assert (again["text"], again["logprobs"]) == (first["text"], scores)


def test_suffix_builds_the_infill_prompt(server):
    ids = [FIM_PREFIX, *b"def f(", FIM_SUFFIX, *b"): pass", FIM_MIDDLE]
    expected = server.complete(ids, model="random")
    assert server.complete("def f(", suffix="): pass", model="random") == expected
    options = {"temperature": 0, "num_predict": 16}
    reply = server.ollama().generate("random", "def f(", suffix="): pass", options=options)
    assert reply.response == expected


def test_embeddings(server):
    def embed(texts, **fields):
        reply = server.openai(strict=False).embeddings.create(model="random", input=texts, **fields)
        return np.array([item.embedding for item in reply.data], np.float32)

    texts = ["one", "two words"]
    vectors = embed(texts)  # the client asks for base64, and decodes it
    assert vectors.shape == (2, WIDTH) and not np.allclose(*vectors)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    np.testing.assert_array_equal(embed(texts, encoding_format="float"), vectors)
    np.testing.assert_array_equal(embed(list(b"one")), vectors[:1])
    short = vectors[:, :7] / np.linalg.norm(vectors[:, :7], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(texts, dimensions=7), short, atol=1e-6)

    client = server.ollama()
    np.testing.assert_array_equal(np.float32(client.embed("random", texts).embeddings), vectors)
    np.testing.assert_allclose(client.embed("random", texts, dimensions=7).embeddings, short, 1e-5)
    np.testing.assert_array_equal(
        np.float32(client.embeddings("random", "one").embedding), vectors[0]
    )


def test_ollama_chat(server):
    client = server.ollama()
    whole = client.chat("team/script:latest", user("Hi"), logprobs=True, top_logprobs=2)
    assert (whole.message.content, whole.done, whole.done_reason) == (SCRIPT_TEXT, True, "stop")
    assert (whole.prompt_eval_count, whole.eval_count) == (PROMPT_TOKENS, len(SCRIPT))
    assert whole.total_duration > whole.eval_duration > 0
    assert [len(entry.top_logprobs) for entry in whole.logprobs] == [2] * len(SCRIPT)

    parts = list(client.chat("team/script", user("Hi"), stream=True, options={"num_predict": 2}))
    assert [(p.message.content, p.done) for p in parts] == [(" 4", 0), (", 5", 0), ("", 1)]
    assert parts[-1].done_reason == "length"
    with pytest.raises(ollama.ResponseError, match="not found") as caught:
        client.chat("absent", user("Hi"))
    assert caught.value.status_code == 404


def test_ollama_generate(server):
    client, options = server.ollama(), {"temperature": 0, "num_predict": 16}
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    reply = client.generate("random", "Hi", system="Be brief.", options=options)
    assert reply.response == client.chat("random", messages, options=options).message.content
    parts = client.generate("random", "Hi", raw=True, stream=True, options=options)
    assert "".join(part.response for part in parts) == server.complete("Hi", model="random")

    later = client.generate("random", "Hi", context=reply.context, options=options)
    assert later.prompt_eval_count == reply.prompt_eval_count + 16 + PROMPT_TOKENS
    assert later.context[: len(reply.context)] == reply.context


def test_anthropic_messages(server):
    messages = server.anthropic().messages
    request = {"model": "team/script", "messages": user("Hi")}
    whole = messages.create(**request, max_tokens=50)
    assert (whole.content[0].text, whole.stop_reason) == (SCRIPT_TEXT, "end_turn")
    assert whole.usage.input_tokens + whole.usage.cache_read_input_tokens == PROMPT_TOKENS
    assert messages.count_tokens(**request).input_tokens == PROMPT_TOKENS
    assert messages.count_tokens(**request, system="").input_tokens == PROMPT_TOKENS
    system = [{"type": "text", "text": "abc", "cache_control": {"type": "ephemeral"}}]
    counted = messages.count_tokens(**request, system=system).input_tokens
    assert counted == PROMPT_TOKENS + len("system\nabc\n") + 2
    assert messages.create(**request, max_tokens=2).stop_reason == "max_tokens"

    with messages.stream(**request, max_tokens=50, stop_sequences=["6, 7"]) as stream:
        assert "".join(stream.text_stream) == " 4, 5, "
        final = stream.get_final_message()
    assert (final.stop_reason, final.stop_sequence) == ("stop_sequence", "6, 7")
    assert final.usage.output_tokens == 6
    with pytest.raises(anthropic.NotFoundError):
        messages.create(**request | {"model": "absent"}, max_tokens=1)


@pytest.mark.parametrize("dialect", ["ollama", "anthropic"])
def test_a_last_assistant_message_is_continued(server, dialect):
    messages = [*user("Hi"), {"role": "assistant", "content": "Count: 6"}]
    assert serving.chat_pieces(server, dialect, "team/script", messages, False) == [", 7, 8😀中"]


def test_the_second_turn_reports_the_reused_prefix(server):
    chat = server.openai().chat.completions
    turns = user("A long opening. " * 12)
    first = chat.create(model="random", messages=turns, max_tokens=8, temperature=0)
    assert first.usage.prompt_tokens_details.cached_tokens <= len("_user\n")  # all chats share that
    turns += [{"role": "assistant", "content": first.choices[0].message.content}, *user("Go on")]
    usage = chat.create(model="random", messages=turns, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 64
    reply = server.anthropic().messages.create(model="random", messages=turns, max_tokens=1)
    assert reply.usage.cache_read_input_tokens >= usage.prompt_tokens_details.cached_tokens
    ollama_reply = server.json(*serving.chat_request("ollama", "random", turns, False))
    assert ollama_reply["prompt_eval_cached_count"] == reply.usage.cache_read_input_tokens


def test_tokenize_and_detokenize(server):
    text = 'é"\\\n\x00\u2028<|im_end|>'
    ids = [*text.removesuffix("<|im_end|>").encode(), TURN_END]
    for key in ["prompt", "content"]:
        assert server.json("/tokenize", {"model": "random", key: text})["tokens"] == ids
        assert server.json("/detokenize", {"model": "random", "tokens": ids})[key] == text
    assert server.json("/detokenize", {"model": "random", "tokens": []})["prompt"] == ""


def test_fields_without_effect_are_named_in_a_header(server):
    body = {"model": "random", "prompt": "a", "options": {"num_gpu": 1, "num_predict": 1}}
    response = server.call("/api/generate", body | {"odd\r\nname": 1, "unset": None})
    assert response.headers["X-Ignored-Fields"] == "options.num_gpu, odd??name"
    message = {"role": "user", "c": "Ann", "content": [{"type": "text", "text": "a", "b": 1}]}
    body = {"model": "random", "messages": [message] * 12, "max_tokens": 1, "name": "chat"}
    response = server.call("/v1/chat/completions", body)
    assert response.headers["X-Ignored-Fields"] == "messages[].content[].b, messages[].c, name"
    response = server.call("/v1/chat/completions", body | {f"key{i}": 1 for i in range(500)})
    assert response.headers["X-Ignored-Fields"].endswith(", ...")


def test_a_seed_keeps_every_digit_however_it_is_written(server):
    def sample(seed):
        return server.complete("Once", model="random", temperature=2, seed=seed)

    assert sample(42) == sample(42.0)
    assert sample(2**63 + 1) == sample(2**63 + 1) != sample(2**63 + 2)


def test_metrics_are_what_prometheus_reads(server):
    def scrape():
        families = text_string_to_metric_families(server.call("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = scrape()
    server.complete("abc", model="random", max_tokens=5)
    server.wait_until_idle()
    after = scrape()
    for key, change in {
        ("vllm:prompt_tokens_total",): 3,
        ("vllm:generation_tokens_total",): 5,
        ("vllm:time_to_first_token_seconds_count",): 1,
        ("vllm:inter_token_latency_seconds_bucket", "+Inf"): 4,
        ("vllm:e2e_request_latency_seconds_count",): 1,
    }.items():
        assert after[key] - before[key] == change, key
    for gauge in ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"]:
        assert after[f"vllm:{gauge}", "random"] == 0
    block, blocks = next(key[2:] for key in after if key[0] == "vllm:cache_config_info")
    assert math.prod(map(int, (block, blocks))) >= 512
    assert server.json("/health") == {"status": "ok"}


def test_the_clients_send_their_keys(tmp_path):
    with serve(write_model(tmp_path / "tiny"), "--api-key", "sesame") as server:
        request = {"model": "tiny", "messages": user("Hi"), "max_tokens": 1}
        server.openai("sesame").chat.completions.create(**request)
        server.anthropic("sesame").messages.create(**request)
        with pytest.raises(openai.AuthenticationError):
            server.openai("sesam").chat.completions.create(**request)
        with pytest.raises(anthropic.AuthenticationError):
            server.anthropic("sesame2").messages.create(**request)

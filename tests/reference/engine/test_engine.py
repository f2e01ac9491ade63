"""Prefix reuse and speculation on tiny models of each design: neither may change a reply's bits."""

import json
import re
import shutil

import pytest
from byte_models import write_model
from serving import serve, user
from tiny_models import PROSE, make_model, save_model
from transformers import AutoTokenizer

# Full attention; windows; windows with sinks and experts; borrowed caches; recurrent layers.
DESIGNS = ["llama", "gemma3_text", "gpt_oss", "gemma4_text-small", "qwen3_5_text"]
TURN_MARKUP = 48  # tokens; a checkpoint this close to another is not made
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def make(design):
        model = make_model(design, max_position_embeddings=2048)
        return save_model(model, tmp_path_factory.mktemp(design))

    return {design: make(design) for design in DESIGNS}


def ask(server, messages, **fields):
    """The choices, with each token's log-probability, and the usage."""
    body = {"messages": messages, "max_tokens": 12, "temperature": 1, "seed": 3, "logprobs": True}
    reply = server.json("/v1/chat/completions", body | {"ignore_eos": True} | fields)
    return reply["choices"], reply["usage"]


def ask_afresh(model, messages, *flags, **fields):
    with serve(model, "--no-lookup", *flags) as server:
        return ask(server, messages, **fields)[0]


def tokens_run(usage):
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def answered(choices):
    return [{"role": "assistant", "content": choices[0]["message"]["content"]}]


@pytest.mark.parametrize("design", DESIGNS[1:])
def test_a_chat_resumes_and_gives_what_a_fresh_server_does(models, design):
    with serve(models[design]) as server:

        def check(messages, new_text):
            choices, usage = ask(server, messages)
            assert choices == ask_afresh(models[design], messages)
            new_tokens = len(server.json("/tokenize", {"content": new_text})["tokens"])
            assert tokens_run(usage) <= new_tokens + TURN_MARKUP
            return answered(choices)

        system = [{"role": "system", "content": PROSE[:500]}]
        history = system + user(PROSE[500:1000])
        history += check(history, PROSE[:1000])
        check(history + user(PROSE[1000:1400]), PROSE[1000:1400] + history[-1]["content"])
        check(history + user(PROSE[1000:1400]), "")  # regenerated
        check(history + user(PROSE[1000:1100] + "?"), PROSE[1000:1100])  # edited
        check(system + user("Why?"), "Why?")  # another chat
        check([{"role": "system", "content": PROSE[:200]}, *user("Why?")], PROSE[:200])  # a branch
        check(user(PROSE[1400:1800]), PROSE[1400:1800])  # unrelated
        assert server.metric("lathe:checkpoint_bytes") > 0


@pytest.mark.parametrize(
    ("design", "name"),
    [
        ("qwen3_5_text", "Qwen3.5-4B"),
        ("gemma4_text-dense", "google-gemma-4-31B-it"),
        ("gpt_oss", "openai-gpt-oss-120b"),
    ],
)
def test_a_chat_resumes_under_its_makers_template(design, name, shared_data, tmp_path):
    """Each of these opens a reply in one way, and writes it in another once it is over."""
    template = (shared_data / "chat-templates" / f"{name}.jinja").read_text()
    extended = AutoTokenizer.from_pretrained(
        save_model(make_model(design, vocab_size=576), tmp_path)
    )
    markers = sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>", template)))
    extended.add_tokens(markers, special_tokens=True)
    extended.bos_token, extended.chat_template = "<|endoftext|>", template
    extended.save_pretrained(tmp_path)

    system = [{"role": "system", "content": PROSE[:500]}]
    first = system + user(PROSE[500:1000])
    history = [*first, {"role": "assistant", "content": "Yes."}]
    chats = [
        (history + user(PROSE[1000:1400]), "Yes." + PROSE[1000:1400]),
        (history + user(PROSE[1000:1400]), ""),
        (history + user("Why?"), "Why?"),
        (system + user("How?"), "How?"),
    ]
    with serve(tmp_path) as server, serve(tmp_path, "--checkpoint-mb", 0) as forgetful:
        ask(server, first)
        for messages, new_text in chats:
            choices, usage = ask(server, messages)
            assert choices == ask(forgetful, messages)[0]
            assert tokens_run(usage) <= len(extended.encode(new_text)) + TURN_MARKUP


@pytest.mark.full
def test_the_second_turn_of_a_long_chat_with_a_hybrid_model(models):
    model, flags = models["qwen3_5_text"], ["--context", 20000]
    with serve(model, *flags) as server:
        tokens = len(server.json("/tokenize", {"content": PROSE})["tokens"])
        messages = user((PROSE * 50)[: len(PROSE) * 15500 // tokens])
        choices, usage = ask(server, messages)
        assert usage["prompt_tokens"] > 15000
        messages += answered(choices) + user("Why?")
        choices, usage = ask(server, messages)
    assert tokens_run(usage) < 2 * TURN_MARKUP
    assert choices == ask_afresh(model, messages, *flags)


@pytest.mark.parametrize("megabytes", [0, 1])
def test_the_flag_bounds_the_checkpoints(models, megabytes):
    with serve(models["qwen3_5_text"], "--checkpoint-mb", megabytes) as server:
        for start in range(0, 900, 30):
            messages = user(PROSE[start : start + 150])
            ask(server, messages, max_tokens=1)
        assert (tokens_run(ask(server, messages)[1]) < TURN_MARKUP) == (megabytes > 0)
        assert 0.9e6 * megabytes <= server.metric("lathe:checkpoint_bytes") <= 1e6 * megabytes


@pytest.mark.parametrize("design", ["gemma3_text", "qwen3_5_text"])
def test_choices_survive_preemption(models, design):
    fields = {"n": 4, "max_tokens": 120}
    with serve(models[design], "--kv-tokens", 320) as server:
        choices, _ = ask(server, user(PROSE[:150]), **fields)
        assert server.metric("vllm:num_preemptions_total") > 0
    assert choices == ask_afresh(models[design], user(PROSE[:150]), **fields)


# Mostly one token, with another now and then: many draft tokens are right, and some are wrong.
REPETITIVE = {"logit_bias": {"70": 50, "71": 48}, "max_tokens": 150, "n": 2, "top_logprobs": 2}


@pytest.mark.parametrize("design", DESIGNS)
def test_lookup_changes_no_bit(models, design):
    with serve(models[design]) as server:
        choices, _ = ask(server, user(PROSE[:100]), **REPETITIVE)
        assert 0 < server.metric(ACCEPTED) <= server.metric(DRAFTED)
    assert choices == ask_afresh(models[design], user(PROSE[:100]), **REPETITIVE)


@pytest.mark.parametrize("design", ["gpt_oss", "qwen3_5_text"])
def test_drafts_keep_to_a_schema(models, design):
    items = {"enum": ["1234567890", "1234509876"]}
    schema = {"type": "array", "items": items, "minItems": 10, "maxItems": 10}
    form = {"type": "json_schema", "json_schema": {"name": "codes", "schema": schema}}
    fields = {"response_format": form, "max_tokens": 400, "ignore_eos": False}
    expected = ask_afresh(models[design], user("Hi"), **fields)
    assert len(json.loads(expected[0]["message"]["content"])) == 10
    for flags in [[], ["--no-lookup", "--draft", models["llama"]]]:
        with serve(models[design], *flags) as server:
            assert ask(server, user("Hi"), **fields)[0] == expected
            assert server.metric(DRAFTED) > 0


@pytest.mark.parametrize(
    ("design", "draft"), [("llama", "qwen3_5_text"), ("qwen3_5_text", "gemma3_text")]
)
def test_a_draft_of_another_design_changes_no_bit(models, design, draft):
    with serve(models[design], "--no-lookup", "--draft", models[draft]) as server:
        choices, _ = ask(server, user(PROSE[:100]), **REPETITIVE)
        assert server.metric(DRAFTED) > 0
    assert choices == ask_afresh(models[design], user(PROSE[:100]), **REPETITIVE)


@pytest.mark.parametrize("design", ["gemma3_text", "qwen3_5_text"])
def test_a_model_is_its_own_perfect_draft(lathe, models, design):
    command = ["run", models[design], PROSE[:100], "-n", 100, "--seed", 1, "--temperature", 1]
    command += ["--threads", 1, "--no-lookup"]
    plain, drafted = lathe(*command), lathe(*command, "--draft", models[design])
    assert drafted.stdout == plain.stdout
    assert "guessed" not in plain.stderr
    words = drafted.stderr.split("guessed: ")[1].split()
    assert words[0] == words[2]


def test_a_draft_that_does_not_fit_is_refused_by_name(lathe, models, tmp_path):
    model = models["llama"]
    other = write_model(tmp_path / "other.gguf")
    refusal = lathe("run", model, "Hi", "--draft", other, status=1).stderr
    assert f"cannot use the draft {other}: its vocabulary" in refusal

    swapped = shutil.copytree(model, tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    refusal = lathe("run", model, "Hi", "--draft", swapped, status=1).stderr
    assert f"token {ids['b']} differs" in refusal

    assert "--draft" in lathe("run", model, "Hi", "--draft", tmp_path / "no.gguf", status=1).stderr
    assert "needs a MODEL" in lathe("serve", "--draft", model, status=2).stderr
    assert "--draft" in lathe("bench", model, "--draft", model, status=2).stderr

"""Each dialect's defaults, and the fields that change a reply: obeyed, or refused by name."""

import json
import subprocess

import pytest
import requests
from byte_models import SCRIPT_TEXT, TURN_END, VOCABULARY, start_model, tiny_weights, write_model
from conftest import finish_gguf
from scripted import CALLING_TEMPLATE, QWEN_TOKENS, staged
from serving import PATIENCE, Endpoint, free_port, read_events, serve, user, wait_until

COMPLETE, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
MESSAGES, OLLAMA = "/v1/messages", "/api/chat"
CHATS = [CHAT, RESPONSES, MESSAGES, OLLAMA]
ROUTES = [COMPLETE, *CHATS]
COMMA = VOCABULARY.index(b",")
MARKERS = ["<|channel|>", "<|message|>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]"]
HUGE = "字 " * 2**19  # two mebibytes, and as many tokens


def write_advised_model(path):
    writer, size = start_model(path)
    writer.add_float32("general.sampling.temp", 0.5)
    writer.add_int32("general.sampling.top_k", 3)
    for name, values in tiny_weights(0, False, size).items():
        writer.add_tensor(f"{name}.weight", values)
    finish_gguf(writer)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder):
    paths = [write_model(folder / "random"), write_model(folder / "script", scripted=True)]
    paths.append(write_advised_model(folder / "advised"))
    with serve(*paths, "--context", 1024, "--max-loaded", 3) as server:
        yield server


@pytest.fixture(scope="module")
def stage(folder):
    model = write_model(
        folder / "model", template=CALLING_TEMPLATE, added=QWEN_TOKENS, controls=MARKERS
    )
    with staged(folder, model, "--context", 4096) as stage:
        yield stage


def body_for(path, model, length=40, **fields):
    if path == OLLAMA:
        options = {"num_predict": length} | fields
        return {"model": model, "messages": user("Hi"), "stream": False, "options": options}
    if path == RESPONSES:
        return {"model": model, "input": "Hi", "max_output_tokens": length} | fields
    given = {"prompt": "Hi"} if path == COMPLETE else {"messages": user("Hi")}
    if path == MESSAGES and "stop" in fields:
        fields["stop_sequences"] = fields.pop("stop")
    return {"model": model, "max_tokens": length} | given | fields


def say(server, path, model, length=40, **fields):
    reply = server.json(path, body_for(path, model, length, **fields))
    if path == OLLAMA:
        return reply["message"]["content"]
    if path in (RESPONSES, MESSAGES):
        return (reply["output"][0] if path == RESPONSES else reply)["content"][0]["text"]
    (choice,) = reply["choices"]
    return choice["text"] if path == COMPLETE else choice["message"]["content"]


def recite(server, path, **fields):
    return say(server, path, "script", temperature=0, **fields)


def refusal(server, path, body):
    error = server.json(path, body, status=400)["error"]
    return error if path.startswith("/api/") else error["message"]


# ---- Defaults ----


@pytest.mark.parametrize("path", ROUTES)
def test_an_omitted_setting_is_the_models_or_else_the_dialects(server, path):
    def draw(model, **fields):
        return say(server, path, model, 200, seed=1, **fields)

    # Ollama's api/types.go, and vLLM's _DEFAULT_SAMPLING_PARAMS.
    own = {"temperature": 1, "top_k": 0, "top_p": 1}
    if path == OLLAMA:
        own = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
    assert draw("random") == draw("random", **own)
    assert draw("random") != draw("random", temperature=0.7, top_k=40, top_p=0.95)
    assert draw("advised") == draw("random", **own | {"temperature": 0.5, "top_k": 3})
    hot = {"temperature": 5, "top_p": 1}
    assert (draw("random", **hot) == draw("random", **hot, top_k=40)) == (path == OLLAMA)


@pytest.fixture(scope="module")
def llama_server(server, folder, llama_cpp):
    port = free_port()
    command = [llama_cpp / "llama-server", "-m", folder / "random", "--port", port, "-t", 1]
    command += ["-c", 512, "--host", "127.0.0.1"]

    def is_up():
        assert process.poll() is None
        try:
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=PATIENCE).ok
        except requests.ConnectionError:
            return False

    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_up, "llama-server")
            yield Endpoint(port)
        finally:
            process.kill()


def test_windowed_penalties_are_llama_servers(server, llama_server):
    prompt = "the quick brown fox, the lazy dog"
    replies = set()
    for window in [0, 4, 64]:
        fields = {"presence_penalty": 1.5, "frequency_penalty": 1, "temperature": 0}
        stated = fields | {"repeat_last_n": window}
        body = {"prompt": prompt, "n_predict": 40} | stated
        expected = llama_server.json("/completion", body)["content"]
        assert server.complete(model="random", **body) == expected
        options = (fields if window == 64 else stated) | {"num_predict": 40}
        body = {"model": "random", "prompt": prompt, "raw": True, "options": options}
        reply = server.json("/api/generate", body | {"stream": False})
        assert reply["response"] == expected
        replies.add(expected)
    replies.add(server.complete(prompt, model="random", max_tokens=40, **fields))
    assert len(replies) == 4


@pytest.mark.parametrize("cut", [{"top_p": 0.8, "min_p": 0}, {"top_p": 1, "min_p": 0.05}])
def test_ollamas_routes_cut_before_temperature_as_llama_server_does(server, llama_server, cut):
    settings = {"temperature": 50, "top_k": 40} | cut
    asked = {"prompt": "the fox", "n_predict": 1, "n_probs": 40, "post_sampling_probs": True}
    (first,) = llama_server.json("/completion", asked | settings)["completion_probabilities"]
    kept = {each["token"] for each in first["top_probs"] if each["prob"] > 0}
    body = {"model": "random", "prompt": "the fox", "raw": True, "stream": False}
    options = [settings | {"num_predict": 1, "seed": seed} for seed in range(150)]
    drawn = {server.json("/api/generate", body | {"options": o})["response"] for o in options}
    assert drawn == kept and len(kept) > 1
    asked = {"model": "random", "max_tokens": 1}
    assert {server.complete("the fox", seed=seed, **asked | settings) for seed in range(30)} - kept


# ---- Obeyed ----


@pytest.mark.parametrize("path", ROUTES)
def test_stops(server, path):
    assert recite(server, path) == SCRIPT_TEXT
    assert recite(server, path, stop_token_ids=[COMMA]) == " 4, 5, 6"
    assert recite(server, path, stop_token_ids=[COMMA], ignore_eos=True) == " 4, 5, 6"
    keep = {"include_stop_str_in_output": True}
    assert recite(server, path, stop_token_ids=[COMMA], **keep) == " 4, 5, 6,"
    assert recite(server, path, stop=["5,"], **keep) == " 4, 5,"
    spelled = {"stop": ["<|im_end|>"], "ignore_eos": True}
    assert recite(server, path, **spelled, **keep) == SCRIPT_TEXT + "<|im_end|>"
    assert recite(server, path, **keep) == SCRIPT_TEXT
    assert recite(server, path, skip_special_tokens=False) == SCRIPT_TEXT
    assert recite(server, path, skip_special_tokens=False, **keep) == SCRIPT_TEXT + "<|im_end|>"


@pytest.mark.parametrize("path", ROUTES)
def test_min_tokens_holds_off_every_kind_of_stop(server, path):
    assert recite(server, path, min_tokens=14) == SCRIPT_TEXT  # which has 14 tokens
    assert recite(server, path, min_tokens=15).startswith(SCRIPT_TEXT + "\0 4")
    assert recite(server, path, min_tokens=1, stop=[","]) == " 4"
    assert recite(server, path, min_tokens=2, stop=[","]) == " 4, 5"
    # As in vLLM, a stop string counts if it ends past the minimum, wherever it began.
    assert recite(server, path, min_tokens=2, stop=["5, "]) == " 4, "
    assert recite(server, path, min_tokens=3, stop=["5, "]) == SCRIPT_TEXT
    assert recite(server, path, min_tokens=4, stop_token_ids=[COMMA]) == " 4, 5, 6"
    assert recite(server, path, min_tokens=5, stop_token_ids=[COMMA]) == " 4, 5, 6\0 4, 5, 6"


@pytest.mark.parametrize("path", ROUTES)
def test_allowed_tokens_and_bad_words(server, path):
    text = say(server, path, "random", 200, temperature=50, allowed_token_ids=[97, 98])
    assert set(text) == {"a", "b"}
    # Only the last token is forbidden, and only after the others.
    assert recite(server, path, length=6, bad_words=["6,"]) == " 4, 5, 6\0 4"
    assert recite(server, path, length=6, bad_words=["5,"]) == " 4, 5, 6, 7"
    rules = {"allowed_token_ids": [97, 98, 99], "bad_words": ["aa", "bcb"], "temperature": 50}
    text = say(server, path, "random", 400, seed=1, **rules)
    assert "aa" not in text and "bcb" not in text and "bca" in text and "bb" in text


def test_token_rules_join_a_pattern_or_say_that_nothing_is_left(server):
    rules = {"regex": "[a-z]{30}", "allowed_token_ids": [48, 97, 98, TURN_END], "bad_words": ["aa"]}
    text = say(server, COMPLETE, "random", temperature=50, **rules)
    assert len(text) == 30 and set(text) == {"a", "b"} and "aa" not in text
    for clash in [{"allowed_token_ids": [48]}, {"bad_words": ["a"]}]:
        body = body_for(COMPLETE, "random", regex="a", **clash)
        assert "no token can follow" in refusal(server, COMPLETE, body)
    body = body_for(COMPLETE, "random", regex="a,b", stop_token_ids=[COMMA])
    assert refusal(server, COMPLETE, body).startswith("stop_token_ids[0]: ")


@pytest.mark.parametrize("path", [COMPLETE, CHAT])
def test_llama_servers_lengths_and_counts(server, path):
    assert recite(server, path, n_predict=2) == " 4, 5"
    assert recite(server, path, max_completion_tokens=1) == " 4"
    assert len(server.json(path, body_for(path, "script", n_cmpl=3))["choices"]) == 3


def test_prompt_logprobs_are_those_of_an_echo(server):
    chat = server.json(CHAT, body_for(CHAT, "random", 1, prompt_logprobs=2, logprobs=True))
    assert chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"] == []
    ids = server.json("/tokenize", {"model": "random", "messages": user("Hi")})["tokens"]
    body = body_for(COMPLETE, "random", 0, prompt=ids, echo=True, logprobs=2)
    echoed = server.json(COMPLETE, body)["choices"][0]["logprobs"]
    first, *scored = chat["prompt_logprobs"]
    assert first is None and len(scored) == len(ids) - 1
    for i, entries in enumerate(scored, 1):
        assert entries[str(ids[i])]["logprob"] == echoed["token_logprobs"][i]
        named = {each["decoded_token"]: each["logprob"] for each in entries.values()}
        assert named == echoed["top_logprobs"][i]
        ranked = sorted(entries.values(), key=lambda each: -each["logprob"])
        assert [each["rank"] for each in ranked] == [1, 2, None][: len(ranked)]
    body = body_for(COMPLETE, "random", 1, prompt=["other", ids], n=2, prompt_logprobs=2)
    lists = [choice["prompt_logprobs"] for choice in server.json(COMPLETE, body)["choices"]]
    assert lists[2:] == [chat["prompt_logprobs"]] * 2 and len(lists[0]) == len(lists[1]) == 5


def test_a_raw_reply_keeps_the_markers_of_reasoning(stage):
    marked = "".join(f"{marker}{i}" for i, marker in enumerate(MARKERS))
    stage.script(f"{marked}<|fim_prefix|>.<|im_end|>")
    server = stage.server
    assert say(server, COMPLETE, "model") == f"{marked}."
    assert say(server, COMPLETE, "model", skip_special_tokens=True) == "012345."
    assert say(server, CHAT, "model") == "012345."
    for path in [COMPLETE, CHAT]:
        assert say(server, path, "model", skip_special_tokens=False) == f"{marked}<|fim_prefix|>."
    lines = server.call("/api/generate", {"prompt": "Hi", "raw": True}).text.encode().splitlines()
    assert "".join(event["response"] for event in read_events(lines)) == f"{marked}."


def test_fields_of_a_reply_that_reasons(stage):
    stage.script("<think>\nHm.\n</think>\n\nOne, two.<|im_end|>")

    def message(**fields):
        reply = stage.server.json(CHAT, body_for(CHAT, "model", **fields))["choices"][0]["message"]
        return reply.get("reasoning_content"), reply["content"]

    assert message(stop_token_ids=[COMMA]) == ("Hm.", "One")
    assert message(stop_token_ids=[COMMA], include_stop_str_in_output=True) == ("Hm.", "One,")
    assert message(include_reasoning=False) == (None, "One, two.")
    for budget in [{"thinking_budget_tokens": 2}, {"reasoning": {"max_tokens": 2}}]:
        assert message(**budget)[0] == "H"


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "/a"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "insert", "path": "/a", "insert_line": 0, "insert_text": "b"},
        ),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "/a", "new_path": "/b"}),
    ],
)
def test_anthropics_own_tools_reach_the_model(stage, kind, name, arguments):
    call = json.dumps({"name": name, "arguments": arguments})
    stage.script(f"<tool_call>\n{call}\n</tool_call><|im_end|>")
    body = body_for(MESSAGES, "model", 300, tools=[{"type": kind, "name": name}])
    response = stage.server.call(MESSAGES, body)
    (block,) = json.loads(response.text)["content"]
    assert (block["name"], block["input"]) == (name, arguments)
    assert response.headers["X-Ignored-Fields"] is None
    shown = json.loads(stage.transcript().splitlines()[2])
    assert shown["name"] == name and set(arguments) <= set(shown["parameters"]["properties"])


# ---- Refused ----

# A field, a value that asks for nothing, and one that would change the reply.
NEUTRAL_AND_NOT = [
    ("use_beam_search", False, True),
    ("logprob_token_ids", [], [1]),
    ("return_token_ids", False, True),
    ("chat_template", "", "{{ 1 }}"),
    ("repetition_detection", None, {"max_pattern_size": 3}),
    ("adaptive_target", -1, 0),
    ("t_max_predict_ms", -1, 100),
    ("lora", [], [{"id": 0, "scale": 1}]),
    ("reasoning_format", "auto", "none"),
    ("separate_reasoning", True, False),
]
# The same, for fields that lathe obeys, with a value that is wrong.
NEUTRAL_AND_WRONG = [
    ("mirostat", 0, 3),
    ("top_n_sigma", -1, "1"),
    ("min_keep", 1, 0.5),
    ("xtc_probability", 0.0, 1.5),
    ("stop_token_ids", [], [len(VOCABULARY)]),
    ("stop_token_ids", None, ["1"]),
    ("allowed_token_ids", None, []),
    ("allowed_token_ids", None, [2**40]),
    ("bad_words", [], [""]),
    ("bad_words", None, [1]),
    ("bad_words", None, ["a" * 257]),
    ("bad_words", None, ["a"] * 257),
    ("min_tokens", 0, 41),
    ("logit_bias", [], [[1, True]]),
]


@pytest.mark.parametrize("path", ROUTES)
def test_a_field_is_refused_by_name_unless_it_asks_for_nothing(server, path):
    neutral = {name: value for name, value, _ in reversed(NEUTRAL_AND_NOT + NEUTRAL_AND_WRONG)}
    assert recite(server, path, **neutral) == SCRIPT_TEXT
    for name, _, value in NEUTRAL_AND_WRONG + (NEUTRAL_AND_NOT if path != OLLAMA else []):
        message = refusal(server, path, body_for(path, "script", **{name: value}))
        assert message.removeprefix("options.").startswith(name), message


def test_options_that_ollama_passes_over_are_named(server):
    options = {"logit_bias": "5:2, 6:-100", "tfs_z": 0.9}  # as Open WebUI sends them
    options |= {name: value for name, _, value in NEUTRAL_AND_NOT}
    response = server.call(OLLAMA, body_for(OLLAMA, "script", **options))
    assert json.loads(response.text)["message"]["content"] == SCRIPT_TEXT
    assert response.headers["X-Ignored-Fields"] == ", ".join(f"options.{name}" for name in options)


def test_fields_of_one_route_are_refused_by_name(server):
    computer = {"type": "computer_20250124", "name": "computer"}
    for path, fields, name in [
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"verbosity": "some"}, "verbosity"),
        (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (RESPONSES, {"text": {"verbosity": "some"}}, "text.verbosity"),
        (MESSAGES, {"tools": [computer]}, "tools[0].type"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
    ]:
        assert refusal(server, path, body_for(path, "script", **fields)).startswith(f"{name}: ")


@pytest.mark.parametrize("path", CHATS)
def test_a_message_needs_its_content(server, path):
    key = "input" if path == RESPONSES else "messages"
    for message in [{"role": "user"}, {"role": "user", "content": None}, {"role": "system"}]:
        body = body_for(path, "script") | {key: [message | {"text": "Go."}, *user("Hi")]}
        assert refusal(server, path, body) == f"{key}[0].content: is required"


def test_ollamas_client_may_send_an_empty_system_prompt(server):
    messages = [{"role": "system", "content": ""}, *user("Hi")]
    assert server.ollama().chat("script", messages).message.content == SCRIPT_TEXT


# ---- Limits ----


def test_the_scores_of_echoed_prompts_are_bounded(server):
    body = body_for(COMPLETE, "random", 1, prompt="a" * 1000, n=128)
    for fields in [{"echo": True, "logprobs": 20}, {"prompt_logprobs": 20}]:
        assert "would give 2688000 log-probabilities" in refusal(server, COMPLETE, body | fields)


def test_a_huge_text_is_refused_uncounted_in_any_field(stage):
    def after(**message):
        return {"messages": [*user("Hi"), {"role": "assistant"} | message, *user("Hi")]}

    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"a": HUGE})}}
    for path, fields in [
        (CHAT, after(content=HUGE)),
        (CHAT, after(content="a", reasoning_content=HUGE)),
        (CHAT, after(tool_calls=[call])),
        (CHAT, {"tools": [{"function": {"name": "f", "description": HUGE}}]}),
        (CHAT, {"chat_template_kwargs": {"reasoning_effort": HUGE}}),
        (MESSAGES, after(content=HUGE)),
        (COMPLETE, {"suffix": HUGE}),
    ]:
        assert "over 4096 tokens" in refusal(stage.server, path, body_for(path, "model") | fields)


def test_a_huge_pattern_is_refused_unread(server):
    for name, value in {"regex": HUGE, "guided_choice": ["a" * 2**10] * 2**11}.items():
        message = refusal(server, CHAT, body_for(CHAT, "script", **{name: value}))
        assert message == f"{name}: is limited to 1048576 bytes"


def test_what_the_template_drops_does_not_count(server):
    earlier = {"role": "assistant", "content": "a", "reasoning_content": HUGE}
    assert recite(server, CHAT, messages=[*user("Hi"), earlier, *user("Hi")]) == SCRIPT_TEXT

"""What agents send, and models write, that fits no template: efforts, pictures from tools, other
providers' history, tools on a model that was not given a place for them, and untagged calls."""

import json

import pytest
from byte_models import CHATML, write_model
from scripted import CALLING_TEMPLATE, QWEN_TOKENS, staged
from serving import read_events, serve, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PARAMETERS = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
TOOLS = [{"type": "function", "function": {"name": "grep", "parameters": PARAMETERS}}]
CALL = '{"name": "grep", "arguments": {"q": "a}\\"b"}}'
NOTE = "[A picture was left out here, as you can read only text.]"


def insisting_on(words):
    check = f"{{% if reasoning_effort and reasoning_effort not in {words} %}}"
    return check + "{{ raise_exception('unknown effort') }}{% endif %}" + CALLING_TEMPLATE


TEMPLATES = {
    "model": CALLING_TEMPLATE,
    "xml": CALLING_TEMPLATE.replace("Call a function as", "<parameter="),
    "three": insisting_on(["low", "medium", "xhigh"]),  # Qwen3.8's words
    "two": insisting_on(["none", "high"]).replace("enable_thinking", "unread"),
    "plain": CHATML,
    "base": "",
}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    paths = [
        write_model(folder / name, template=template, added=QWEN_TOKENS)
        for name, template in TEMPLATES.items()
    ]
    with staged(folder, *paths, "--context", 2048, "--max-loaded", len(paths)) as stage:
        yield stage


def prompt_and_ignored(stage, path, model="model", **body):
    stage.script("Ok<|im_end|>", model=model)
    response = stage.server.call(path, {"model": model, "stream": False} | body)
    return stage.transcript(), (response.headers["X-Ignored-Fields"] or "").split(", ")


@pytest.mark.parametrize(
    ("model", "given"),
    [
        ("model", [None, "low", "low", "medium", "high", "high", "high"]),
        ("three", [None, "low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
        ("two", ["none", "high", "high", "high", "high", "high", "high"]),
    ],
)
def test_an_effort_becomes_the_templates_nearest(stage, model, given):
    asked = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    for effort, word in zip(asked, given, strict=True):
        body = {"messages": user("Hi"), "max_tokens": 9, "output_config": {"effort": effort}}
        prompt, _ = prompt_and_ignored(stage, MESSAGES, model, **body)
        assert f"Effort: {word}<" in prompt if word else "Effort" not in prompt


def test_a_picture_from_a_tool_is_left_out_and_both_sides_are_told(stage):
    parts = [{"type": "text", "text": "Saved."}, {"type": "image", "source": {"type": "base64"}}]
    anthropic = user([{"type": "tool_result", "tool_use_id": "a", "content": parts}])
    output = [{"type": "input_text", "text": "Saved."}, {"type": "input_image", "image_url": "x"}]
    codex = [{"type": "function_call_output", "call_id": "a", "output": output}]
    ollama = [{"role": "tool", "content": "Saved.", "images": ["AA=="]}]
    for path, body, name in [
        (
            MESSAGES,
            {"messages": anthropic, "max_tokens": 9},
            "messages[].content[].content[].image",
        ),
        (RESPONSES, {"input": codex}, "input[].output[].input_image"),
        ("/api/chat", {"messages": ollama}, "messages[].images"),
    ]:
        prompt, ignored = prompt_and_ignored(stage, path, **body)
        assert f"Saved.\n\n{NOTE}<|im_end|>" in prompt and ignored == [name]


def test_what_a_provider_did_itself_is_passed_over(stage):
    answer = {"role": "assistant", "content": "Twice."}
    plain, _ = prompt_and_ignored(stage, RESPONSES, input=[*user("a"), answer, *user("b")])
    kinds = ["web_search_call", "mcp_list_tools", "image_generation_call", "compaction"]
    items = [*user("a"), *({"type": kind, "id": "x"} for kind in kinds), answer, *user("b")]
    names = [f"input[].{kind}" for kind in kinds]
    assert prompt_and_ignored(stage, RESPONSES, input=items) == (plain, names)
    kinds = ["server_tool_use", "web_search_tool_result"]
    blocks = [*({"type": kind} for kind in kinds), {"type": "text", "text": "Twice."}]
    messages = [*user("a"), {"role": "assistant", "content": blocks}, *user("b")]
    names = [f"messages[].content[].{kind}" for kind in kinds]
    assert prompt_and_ignored(stage, MESSAGES, messages=messages, max_tokens=9) == (plain, names)


def test_history_that_holds_text_reaches_the_model(stage):
    shell = {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}}
    result = {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a.py"}]}
    prompt, _ = prompt_and_ignored(stage, RESPONSES, input=[*user("a"), shell, result])
    assert '{"name": "shell", "arguments": {"commands": ["ls"]}}' in prompt and "a.py" in prompt
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}}
    found = {"type": "search_result", "source": "S", "content": [{"type": "text", "text": "Hit"}]}
    body = {"messages": user([document, found]), "max_tokens": 9}
    assert "user\nT\n\nBody\n\nS\n\nHit<|im_end|>" in prompt_and_ignored(stage, MESSAGES, **body)[0]


def test_a_model_without_a_template_continues_the_prompt(stage):
    assert prompt_and_ignored(stage, "/api/generate", "base", prompt="Once") == ("OnceOk", [""])


def test_ollama_takes_a_role_in_any_case(stage):
    prompt, _ = prompt_and_ignored(stage, "/api/chat", messages=[{"role": "User", "content": "a"}])
    assert prompt.startswith("<|im_start|>user\na")


def test_codex_finds_the_version_that_it_needs(stage):
    assert list(map(int, stage.server.json("/api/version")["version"].split("."))) >= [0, 13, 4]


def turn(stage, model, reply, messages=None, **fields):
    """The text and the calls, which must be the same when streamed."""
    stage.script(reply + "<|im_end|>", model=model)
    body = {"model": model, "messages": messages or user("Go"), "tools": TOOLS} | fields
    (choice,) = stage.server.json(CHAT, body)["choices"]
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    assert (choice["finish_reason"] == "tool_calls") == bool(calls)
    connection = stage.server.send(CHAT, body | {"stream": True})
    deltas = [event["choices"][0]["delta"] for event in read_events(connection.getresponse())]
    connection.close()
    text = choice["message"]["content"] or ""
    assert text == "".join(delta["content"] or "" for delta in deltas)
    pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
    assert "".join(p["arguments"] for p in pieces) == "".join(c["arguments"] for c in calls)
    return text, [(call["name"], json.loads(call["arguments"])) for call in calls]


GREP = ("grep", {"q": 'a}"b'})


@pytest.mark.parametrize("model", ["model", "xml", "plain"])
def test_an_answer_that_is_only_untagged_calls_is_calls(stage, model):
    as_text = json.dumps({"name": "grep", "parameters": json.dumps(GREP[1])}, indent=2)
    for reply, count in [
        (CALL, 1),
        (f"<think>\nHm.\n</think>\n\n```json\n{CALL}\n```\n", 1),
        (f"<tools>\n{CALL}\n</tools>", 1),
        (as_text, 1),
        (f"{CALL}\n{CALL}", 2),
        (f"[{CALL}, {CALL}]", 2),
    ]:
        assert turn(stage, model, reply) == ("", [GREP] * count), reply
    assert turn(stage, model, CALL * 2, parallel_tool_calls=False) == ("", [GREP])


def test_json_that_is_not_just_a_call_stays_text(stage):
    for reply in [
        CALL + " is how to call it.",
        "Try " + CALL,
        CALL[:-1],
        CALL.replace("grep", "find"),
        '{"name": "grep", "arguments": {"q": 1}}',
        '{"name": "grep", "description": "It searches"}',
        f"```json\n{CALL}\n```\nLike that.",
    ]:
        assert turn(stage, "model", reply) == (reply, [])
    assert turn(stage, "model", CALL, tool_choice="none") == (CALL, [])
    assert turn(stage, "model", f"{CALL} So:\n<tool_call>{CALL}</tool_call>") == (
        f"{CALL} So:",
        [GREP],
    )


def test_tools_are_written_into_a_template_that_has_no_place_for_them(stage):
    written = '<tool_call>\n{"name": "grep", "arguments": {"q":"x"}}\n</tool_call>'
    assert turn(stage, "plain", "Wait.\n" + written) == ("Wait.", [("grep", {"q": "x"})])
    calls = [{"id": i, "function": {"name": "grep", "arguments": '{"q": "x"}'}} for i in "ab"]
    results = [{"role": "tool", "tool_call_id": i, "content": f"{i}<|im_end|>"} for i in "ba"]
    asked = [{"role": "system", "content": "Be kind."}, *user("Go")]
    turn(stage, "plain", "Ok", [*asked, {"role": "assistant", "tool_calls": calls}, *results])
    system, rest = stage.transcript().split("<|im_end|>\n", 1)
    assert system.startswith("<|im_start|>system\nBe kind.\n\n") and "<tool_call>" in system
    assert json.dumps(TOOLS[0], separators=(",", ":")) in system
    told = "\n".join(f"<tool_response>\n{i}<|im_end|>\n</tool_response>" for i in "ab")
    assert rest == (
        f"<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n{written}\n{written}<|im_end|>\n"
        f"<|im_start|>user\n{told}<|im_end|>\n<|im_start|>assistant\nOk"
    )


def test_calls_are_not_asked_for_in_one_format_and_read_in_another(tmp_path):
    with serve(write_model(tmp_path / "m", template=CHATML), "--reply-format", "llama3") as server:
        body = {"messages": user("Go"), "max_tokens": 1}
        server.json(CHAT, body)
        refusal = server.json(CHAT, body | {"tools": TOOLS}, status=400)
    assert "leave out --reply-format" in refusal["error"]["message"]

"""Tool calls, reasoning and structured output in every dialect, with a scripted model."""

import copy
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from agent_clients import KINDS, WEATHER, WRITE, Reply, every_client, function
from byte_models import write_model
from openai.types.responses import ResponseErrorEvent
from pydantic import BaseModel
from scripted import CALLING_TEMPLATE, FAILURE, QWEN_TOKENS, staged
from serving import read_events, user

CHAT, RESPONSES, MESSAGES, OLLAMA = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/api/chat",
)
PATHS = [CHAT, RESPONSES, MESSAGES, OLLAMA]
END = "<|im_end|>"
FEW = {"num_predict": 200}
FUNCTIONS = [WEATHER, WRITE]
CALLS = [("weather", {"city": "Zürich 中", "days": 2}), ("write", {"text": '    "a"\\\n'})]


def think(text):
    return f"<think>\n{text}\n</think>\n\n"


def markup(*calls):
    objects = [json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls]
    return "".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


def request(path, stream=False, functions=(), schema=None, max_tokens=1000, **fields):
    """The body of one question, for tests of what is on the wire."""
    body = {"model": "model", "stream": stream}
    body["input" if path == RESPONSES else "messages"] = user("Hi")
    if path == CHAT:
        body |= {"max_tokens": max_tokens, "tools": [{"function": f} for f in functions]}
        wanted = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    elif path == RESPONSES:
        body["max_output_tokens"] = max_tokens
        body["tools"] = [{"type": "function"} | f for f in functions]
        wanted = {"text": {"format": {"type": "json_schema", "schema": schema}}}
    elif path == MESSAGES:
        body["max_tokens"] = max_tokens
        body["tools"] = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions]
        wanted = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    else:
        body["options"] = {"num_predict": max_tokens}
        body["tools"] = [{"function": f} for f in functions]
        wanted = {"format": schema}
    return body | (wanted if schema else {}) | fields


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    model = write_model(folder / "model", template=CALLING_TEMPLATE, added=QWEN_TOKENS)
    with staged(folder, model, write_model(folder / "plain")) as stage:
        yield stage


def events(stage, path, **fields):
    connection = stage.server.send(path, request(path, stream=True, **fields))
    found = list(read_events(connection.getresponse()))
    connection.close()
    return found


# ---- Calls ----


@every_client
def test_a_loop_of_calls_results_and_answer(stage, kind, stream):
    first = think("Two things.") + "Looking." + markup(*CALLS) + END
    stage.script(first, {"SAVED": think("Done.") + "It will rain." + END})
    chat = kind(stage.server, stream, functions=FUNCTIONS)
    assert chat.ask() == Reply("Looking.", "Two things.", CALLS, "calls")
    assert len(set(chat.call_ids)) == 2
    chat.give("RAIN", "SAVED")
    assert chat.ask() == Reply("It will rain.", "Done.")

    declared, turns = stage.transcript().split("<|im_start|>user\n")
    assert '"name": "weather", "description": "The forecast"' in declared
    results = "".join(f"<|im_start|>tool\n{result}{END}\n" for result in ["RAIN", "SAVED"])
    assert turns.startswith(f"Hi{END}\n<|im_start|>assistant\n{first}\n{results}")


@every_client
def test_tool_choice(stage, kind, stream):
    lamp = function("lamp", "Switches it", on={"type": "boolean"})
    fan = function("fan", "Sets it", speed={"type": "string", "enum": ["low", "high"]})
    calls = [("lamp", {"on": True}), ("fan", {"speed": "low"})]

    def ask(**settings):
        return kind(stage.server, stream, functions=[lamp, fan]).ask(**settings)

    stage.script(markup(*calls) + END)
    assert ask().calls == calls
    assert ask(parallel=False) == Reply(calls=calls[:1], finish="calls")
    assert [name for name, _ in ask(choice="fan", effort="none").calls] == ["fan"]

    stage.script("No." + END, {"<|im_start|>assistant\nNo": "No." + markup(*calls) + END})
    assert ask().calls == calls
    stage.script("No." + END)
    assert ask() == Reply("No.")
    required = ask(choice="required", parallel=False, effort="none")
    assert (len(required.calls), required.text, required.finish) == (1, "", "calls")


@pytest.mark.parametrize("path", PATHS)
def test_a_tool_choice_of_none_makes_no_call(stage, path):
    stage.script(markup(*CALLS) + END)
    choice = {"type": "none"} if path == MESSAGES else "none"
    body = request(path, functions=FUNCTIONS, tool_choice=choice, max_tokens=120, temperature=0)
    reply = stage.server.call(path, body).text
    assert not re.search('<tool_call>|"tool_calls"|"tool_use"|"function_call"', reply)


def test_allowed_tools_narrow_the_choice(stage):
    stage.script(markup(CALLS[1]) + END)
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "write"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    stage.server.call(CHAT, request(CHAT, functions=FUNCTIONS, tool_choice=choice))
    assert "write" in stage.transcript() and "weather" not in stage.transcript()


def test_streamed_calls_have_indexes_ids_and_fragments(stage):
    stage.script(markup(*CALLS) + END)
    choices = [event["choices"][0] for event in events(stage, CHAT, functions=FUNCTIONS, n=2)]
    ids = set()
    for choice in range(2):
        deltas = [each["delta"] for each in choices if each["index"] == choice]
        pieces = [piece for delta in deltas for piece in delta.get("tool_calls", [])]
        for index, (name, arguments) in enumerate(CALLS):
            first, *rest = own = [piece for piece in pieces if piece["index"] == index]
            assert (first["type"], first["function"]["name"]) == ("function", name)
            assert len(rest) > 5 and not any("id" in piece for piece in rest)
            assert json.loads("".join(p["function"]["arguments"] for p in own)) == arguments
            ids.add(first["id"])
    assert len(ids) == 4


@every_client
def test_a_call_inside_unclosed_reasoning_is_a_call(stage, kind, stream):
    stage.script("<think>\nI will look." + markup(CALLS[0]) + END)
    reply = kind(stage.server, stream, functions=FUNCTIONS).ask()
    assert reply == Reply("", "I will look.", CALLS[:1], "calls")


@pytest.mark.parametrize("path", PATHS)
def test_unusual_functions_are_accepted(stage, path):
    nested = {"type": "object", "properties": {"body": {"type": "string", "maxLength": 65536}}}
    unenforceable = {"type": "array", "uniqueItems": True, "items": {"not": {"const": 1}}}
    functions = [function("now", "No properties"), function("post", "Long", page=nested)]
    functions += [function("odd", "Loose", list=unenforceable) | {"strict": False}]
    functions += [function(f"f{i}", "One of dozens", a={"type": "number"}) for i in range(40)]
    stage.script(markup(("now", {}), ("post", {"page": {"body": "x"}})) + END)
    reply = stage.server.call(path, request(path, functions=functions)).text
    assert '"name":"now"' in reply.split('"output":')[-1] and "body" in reply.split('"post"')[-1]


def test_a_call_cut_short_is_never_given_as_whole(stage):
    stage.script(markup(CALLS[0]) + END)

    def cut(path):
        return stage.server.json(path, request(path, functions=FUNCTIONS, max_tokens=45))

    (choice,) = cut(CHAT)["choices"]
    assert choice["finish_reason"] == "length"
    response = cut(RESPONSES)
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    message = cut(MESSAGES)
    assert message["stop_reason"] == "max_tokens" and message["content"] == []
    reply = cut(OLLAMA)
    assert reply["done_reason"] == "length" and "tool_calls" not in reply["message"]

    (call,) = choice["message"]["tool_calls"]  # an agent sends it back, and must be able to go on
    result = {"role": "tool", "tool_call_id": call["id"], "content": "That is not JSON."}
    body = request(CHAT, functions=FUNCTIONS, messages=[*user("Hi"), choice["message"], result])
    ignored = stage.server.call(CHAT, body).headers["X-Ignored-Fields"]
    assert ignored == "messages[].tool_calls[].function.arguments"


def test_the_ollama_client_declares_python_functions(stage):
    def weather(city: str | int, days: int | None = None):
        """Its schema has types such as "string, integer"."""

    stage.script(markup(CALLS[0]) + END)
    (call,) = (
        stage.server.ollama()
        .chat("model", user("Hi"), tools=[weather], options=FEW)
        .message.tool_calls
    )
    assert (call.function.name, call.function.arguments) == CALLS[0]


# ---- Reasoning ----


@every_client
def test_reasoning_is_apart_and_can_be_steered(stage, kind, stream):
    stage.script(think("One two three.") + "Four." + END, {"</think>": "</think>\n\nFour." + END})

    def ask(**settings):
        return kind(stage.server, stream).ask(**settings)

    assert ask() == Reply("Four.", "One two three.")
    assert ask(effort="none") == Reply("Four.") and think("") in stage.transcript()
    assert ask(effort="low").reasoning and "Effort: low" in stage.transcript()
    cut = ask(budget=8)
    assert cut.text == "Four." and cut.reasoning in ("One two", "One two ")


def test_reasoning_tokens_are_counted(stage):
    stage.script(think("abcdef") + "x" + END)
    counts = [
        stage.server.json(path, request(path))["usage"][details][name]
        for path, details, name in [
            (CHAT, "completion_tokens_details", "reasoning_tokens"),
            (RESPONSES, "output_tokens_details", "reasoning_tokens"),
            (MESSAGES, "output_tokens_details", "thinking_tokens"),
        ]
    ]
    assert counts == [len("\nabcdef\n")] * 3


def test_omitted_thinking_comes_back_by_its_signature(stage):
    stage.script(think("Private.") + markup(CALLS[0]) + END, {"RAIN": "Wet." + END})
    body = request(
        MESSAGES, functions=FUNCTIONS, thinking={"type": "adaptive", "display": "omitted"}
    )
    thinking, call = content = stage.server.json(MESSAGES, body)["content"]
    assert thinking["thinking"] == ""
    body["messages"] += [{"role": "assistant", "content": content}]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "RAIN", "is_error": True}
    stage.server.call(MESSAGES, body | {"messages": body["messages"] + user([result])})
    assert think("Private.") in stage.transcript() and "failed.\n\nRAIN" in stage.transcript()


def test_ollama_generate_reasons_and_takes_a_format(stage):
    stage.script(think("Hm.") + '{"a": 1}' + END)
    reply = stage.server.ollama().generate("model", "Hi", think=True, format="json")
    assert (reply.thinking, reply.response) == ("Hm.", '{"a": 1}')
    assert {"tools", "thinking"} <= set(stage.server.ollama().show("model").capabilities)


def test_reasoning_asked_of_a_model_without_it_is_reported(stage):
    stage.script("Plain." + END, model="plain")
    for path, name, value in [(CHAT, "reasoning_effort", "high"), (OLLAMA, "think", True)]:
        response = stage.server.call(path, request(path, model="plain") | {name: value})
        assert response.headers["X-Ignored-Fields"] == name


# ---- Structured output ----


class Verdict(BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


@every_client
def test_a_schema_binds_the_answer_but_not_the_reasoning(stage, kind, stream):
    stage.script(think("Free {text") + '{"mood": "sad", "sure": true}' + END)
    chat = kind(stage.server, stream)
    assert chat.ask(shape=Verdict).reasoning == "Free {text"
    assert chat.parsed == Verdict(mood="sad", sure=True)

    stage.script("I will not write JSON." + END)
    chat = kind(stage.server, stream)
    chat.ask(shape=Verdict, effort="none")
    assert isinstance(chat.parsed, Verdict)


@pytest.mark.parametrize("kind", KINDS)
def test_a_schema_leaves_room_for_calls(stage, kind):
    stage.script(markup(CALLS[0]) + END, {"RAIN": '{"mood": "sad", "sure": false}' + END})
    chat = kind(stage.server, True, functions=FUNCTIONS)
    assert chat.ask(shape=Verdict).calls == CALLS[:1]
    chat.give("RAIN")
    chat.ask(shape=Verdict)
    assert chat.parsed == Verdict(mood="sad", sure=False)


@every_client
def test_a_regex_binds_the_answer(stage, kind, stream):
    stage.script("Words." + END)
    reply = kind(stage.server, stream).ask(effort="none", extra={"regex": r"\d{3}-[a-c]{2}"})
    assert re.fullmatch(r"\d{3}-[a-c]{2}", reply.text) and reply.finish == "stop"


def test_the_spellings_of_vllm_and_llama_server(stage):
    stage.script("Words." + END, model="plain")
    words, schema = ["a.b", "é|"], {"enum": [[1], [2]]}
    for fields, allowed in [
        ({"structured_outputs": {"choice": words}}, words),
        ({"guided_choice": words}, words),
        ({"structured_outputs": {"regex": "x|y"}}, "xy"),
        ({"guided_regex": "x|y"}, "xy"),
        ({"structured_outputs": {"json": schema}}, ["[1]", "[2]"]),
        ({"guided_json": schema}, ["[1]", "[2]"]),
        ({"json_schema": schema}, ["[1]", "[2]"]),
        ({"response_format": {"type": "json_object", "schema": schema}}, ["[1]", "[2]"]),
    ]:
        text = stage.server.complete("Hi", model="plain", max_tokens=200, **fields)
        assert "".join(text.split()) in allowed


def test_json_mode_takes_only_an_object(stage):
    stage.script('{"a": [1]}' + END, model="plain")
    body = request(CHAT, model="plain", response_format={"type": "json_object"}, max_tokens=20)
    assert stage.server.json(CHAT, body)["choices"][0]["message"]["content"] == '{"a": [1]}'
    stage.script("[1]" + END, model="plain")
    assert stage.server.json(CHAT, body)["choices"][0]["message"]["content"].lstrip()[0] == "{"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, "response_format.json_schema.schema"),
        (RESPONSES, "text.format.schema"),
        (MESSAGES, "output_config.format.schema"),
        (OLLAMA, "format"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named(stage, path, field, stream):
    for keyword, rule in [
        ("pattern", {"type": "string", "pattern": r"^(a+)\1$"}),
        ("contains", {"type": "array", "contains": {"const": 1}}),
    ]:
        schema = {"type": "object", "properties": {"serial": rule}, "required": ["serial"]}
        error = stage.server.json(path, request(path, stream, schema=schema), status=400)["error"]
        message = error if path == OLLAMA else error["message"]
        assert message.startswith(f"{field}: ") and "serial" in message and keyword in message


# ---- The Responses API ----


def test_responses_events_are_numbered_and_nested(stage):
    stage.script(think("a") + "b" + markup(CALLS[0]) + END)
    found = events(stage, RESPONSES, functions=FUNCTIONS)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    types = [event["type"].removeprefix("response.") for event in found]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def content(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    assert [now for before, now in zip([None, *types], types) if now != before] == [
        *["created", "in_progress", *content("reasoning_text"), *content("output_text")],
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    done = [event["item"] for event in found if event["type"] == "response.output_item.done"]
    assert done == found[-1]["response"]["output"]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_take_namespaces_and_custom_tools(stage, stream):
    patch = "*** Begin\n+x\n"
    calls = markup(("sky__weather", CALLS[0][1]), ("patch", {"input": patch}))
    stage.script(calls + END, {"PATCHED": "Done." + END})
    group = {"type": "namespace", "name": "sky", "description": "Weather"}
    tools = [group | {"tools": [{"type": "function"} | WEATHER]}]
    tools += [{"type": "custom", "name": "patch"}, {"type": "web_search"}]
    responses = stage.server.openai().responses

    def create(history):
        settings = {"model": "model", "instructions": "Be brief.", "tools": tools, "stream": stream}
        reply = responses.with_raw_response.create(input=history, **settings)
        assert "tools[].web_search" in reply.headers["X-Ignored-Fields"]
        return list(reply.parse())[-1].response if stream else reply.parse()

    weather, custom = output = create("Hi").output
    assert (weather.namespace, weather.name) == ("sky", "weather")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": text}
        for call, text in zip(output, ["RAIN", "PATCHED"], strict=True)
    ]
    answer = create([*user("Hi"), *output, *results])
    assert answer.output_text == "Done." and answer.usage.input_tokens_details.cached_tokens > 0
    assert calls in stage.transcript() and "system\nBe brief." in stage.transcript()


def test_token_counts_include_the_functions(stage):
    stage.script("a" + END)
    for path, counter in [(RESPONSES, "/input_tokens"), (MESSAGES, "/count_tokens")]:
        body = request(path, functions=FUNCTIONS)
        usage = stage.server.json(path, body)["usage"]
        total = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        assert stage.server.json(path + counter, body)["input_tokens"] == total > 300


# ---- Bad input ----


def places_in(value):
    """Each (container, key) beneath a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else []
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize(("path", "kind"), list(zip(PATHS, KINDS, strict=True)))
def test_any_value_anywhere_in_an_agents_request_gets_an_answer(stage, path, kind):
    stage.script(think("Hm.") + "Looking." + markup(*CALLS) + END)
    chat = kind(stage.server, False, functions=FUNCTIONS)
    chat.ask()
    chat.give("RAIN", "SAVED")
    whole = request(path, functions=FUNCTIONS, schema=Verdict.model_json_schema(), max_tokens=3)
    history = json.dumps(chat.history, default=lambda item: item.model_dump(exclude_none=True))
    whole["input" if path == RESPONSES else "messages"] = json.loads(history)
    named = {"type": "tool" if path == MESSAGES else "function", "name": "write"}
    whole |= {"tool_choice": named, "reasoning": {"effort": "low"}, "thinking": {"type": "enabled"}}
    stage.server.call(path, whole)

    stage.script(markup(CALLS[1]) + END)  # which ends, should the limit on tokens be replaced
    values = [None, True, -1, 2.5, "", "a\0", "text", "é" * 300, [], [[]], [None], {}, [{}]]
    choose = random.Random(0).choice
    for _ in range(150):
        body = copy.deepcopy(whole)
        container, key = choose(list(places_in(body)))
        container[key] = choose(values)
        connection = stage.server.send(path, body)
        response = connection.getresponse()
        assert response.status in (200, 400, 404), (body, response.read())
        assert response.read().decode()
        connection.close()


# ---- Streams that fail or wait ----


@pytest.mark.parametrize("path", PATHS)
def test_a_failure_is_a_streams_last_event(stage, path):
    stage.script("Going well" + FAILURE)
    *earlier, last = events(stage, path)
    assert "the script says to fail" in str(last["error"]) and len(earlier) >= 5
    if path == RESPONSES:
        assert earlier[-1]["response"]["status"] == "failed"
        assert ResponseErrorEvent.model_validate(last).sequence_number == len(earlier)


@pytest.mark.full
def test_a_quiet_stream_shows_signs_of_life(stage):
    """The model is held until each stream has sent a line, which takes ten seconds."""
    stage.script(think("Slow.") + "Here." + END)
    stage.pause_path.touch()
    with ThreadPoolExecutor(len(KINDS)) as pool:
        replies = [pool.submit(kind(stage.server, True).ask) for kind in KINDS]
        try:
            stage.server.wait_for_metric("lathe:model_requests", len(KINDS))
            for connection in [stage.server.send(path, request(path, True)) for path in PATHS]:
                assert connection.getresponse().readline().strip()
                connection.close()
        finally:
            stage.pause_path.unlink()
        assert [reply.result() for reply in replies] == [Reply("Here.", "Slow.")] * len(KINDS)

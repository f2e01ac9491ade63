"""The prompts of the renderers that Ollama's manifests name, against what Ollama makes."""

import hashlib
import itertools
import json
import re

import gguf
import pytest
from byte_models import start_model
from conftest import finish_gguf
from library import LatheError
from text_support import LatheTokenizer

# Keys are in the order of Ollama's structs, as it prints a tool from those and lathe as it came.
FIELDS = {
    "city": {"type": "string", "description": "Where", "enum": ["Ås", "Rome"]},
    "days": {"type": "array", "items": {"type": "integer"}},
    "at": {"type": "object", "properties": {"hour": {"type": "integer", "description": "0-23"}}},
    "wet": {"type": "boolean"},
}
SCHEMA = {"type": "object", "required": ["city"], "properties": FIELDS}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}
    for name, about, schema in [
        ("sky", "The weather.", SCHEMA),
        ("clock.now", 'The "time".', {"type": "object", "properties": {}}),
    ]
]
ARGUMENTS = {"wet": True, "city": "Ås\n", "days": [1, 2.5], "at": {"hour": 3, "zone": None}}
CALLS = [
    {"id": "a", "type": "function", "function": {"name": "sky", "arguments": ARGUMENTS}},
    {"id": "b", "type": "function", "function": {"name": "clock.now", "arguments": {}}},
]
RESULTS = [
    {"role": "tool", "tool_call_id": "a", "content": " rain\n"},
    {"role": "tool", "tool_call_id": "b", "content": "noon"},
]


def says(role, content, thought=None, calls=None):
    more = {"reasoning_content": thought, "tool_calls": calls}
    return {"role": role, "content": content} | {key: value for key, value in more.items() if value}


ASKS = says("user", " Weather?\n")
CHATS = [
    [ASKS],
    [ASKS, says("assistant", "Wet.\n", "Hm."), says("user", "Sure? /no_think")],
    [ASKS, says("assistant", "Wet."), ASKS, says("assistant", "Dry.", "So.\n"), ASKS],
    [ASKS, says("assistant", "", calls=CALLS[:1]), RESULTS[0]],
    [ASKS, says("assistant", "I will look.", "Hm.", CALLS), *RESULTS],
    [ASKS, says("assistant", "", "Hm.", CALLS), *RESULTS, says("assistant", "Wet."), ASKS],
    [ASKS, *[says("assistant", "", calls=CALLS[:1]), RESULTS[0]] * 2],
]
SYSTEMS = [[], [says("system", "Be brief. ")]]
THINKING = [True, False, "low", "medium", "high"]


def requests():
    for chat, system, think in itertools.product(CHATS, SYSTEMS, THINKING):
        has_calls = any("tool_calls" in message for message in chat)
        for tools in [TOOLS] if has_calls else [None, TOOLS]:
            yield system + chat, tools, think


def prompt(tokenizer, messages, tools=None, think=None):
    key = "reasoning_effort" if isinstance(think, str) else "enable_thinking"
    variables = {"messages": messages, "tools": tools} | ({} if think is None else {key: think})
    return tokenizer.render(**variables, add_generation_prompt=True)


def digest(prompts):
    text = re.sub(r"Current date: [-\d]+", "", json.dumps(prompts))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def with_renderer(folder, name, keys=None, **settings):
    writer, _ = start_model(folder / "m.gguf", **settings)
    for key, value in ({"lathe.modelfile.renderer": name} | (keys or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    finish_gguf(writer)
    return LatheTokenizer(folder / "m.gguf")


# Of what RenderWithRenderer (model/renderers, at Ollama's commit fb30760) returns for requests().
# Ollama's server gives `think` only to a model that can reason.
DIGESTS = {
    "qwen3-coder": "c430981a2b9f1f27",
    "qwen3-vl-instruct": "4f183f21a586b253",
    "qwen3-vl-thinking": "be80c9d110de5a90",
    "qwen3.5": "7e325dbd258129e1",
    "ornith": "f283c1a2fb930008",
    "qwen3.8": "c419a50d26b0f654",
    "gemma4-small": "c9f19a38b9738831",
    "gemma4-large": "de561094cbe43a72",
    "glm-4.7": "50f38d9afd4b9d1d",
    "deepseek3.1": "f7d83a6c394281f2",
    "cogito": "be03d392ed9e4d0a",
    "lfm2": "be0f744cc3959786",
    "lfm2-thinking": "3fbacc55961a33f4",
    "glimmer": "b507b25546f8136b",
    "nemotron-3-nano": "6a19ee2200a33b16",
    "nemotron-3.5-nano": "b2caf6bc5d55d930",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_prompts_are_ollamas(tmp_path, name):
    tokenizer = with_renderer(tmp_path, name)
    assert digest([prompt(tokenizer, *request) for request in requests()]) == DIGESTS[name]
    assert prompt(tokenizer, [ASKS]) == prompt(tokenizer, [ASKS], think=True)


@pytest.mark.parametrize("name", DIGESTS)
def test_nothing_that_a_client_sends_is_lost(tmp_path, name):
    """Ollama drops some of these: a late instruction, and keywords that its structs lack."""
    place = {"type": "object", "properties": {"street": {"type": "string", "description": "Road"}}}
    fields = {"type": {"type": ["string", "null"], "description": "Kind"}, "any": True}
    schema = {"properties": fields | {"to": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": place}}
    tools = [{"type": "function", "function": {"name": "go", "parameters": schema}}]
    tools += [{"type": "function", "function": {"name": "rest"}}]
    parts = [{"type": "text", "text": "First"}, {"type": "text", "text": "Second"}]
    messages = [says("developer", "Early"), says("user", parts), says("assistant", None, "", CALLS)]
    messages += [*RESULTS, says("assistant", "Wet."), says("system", "Late"), ASKS]
    tokenizer = with_renderer(tmp_path, name)
    text = tokenizer.decode(tokenizer.chat(messages, tools=tools))
    assert all(word in text for word in ["Early", "First\nSecond", "Late", "Road", "Kind", "rest"])
    assert "developer" not in text


@pytest.mark.parametrize(("width", "variant"), [(256, "gemma4-small"), (0, "gemma4-large")])
def test_gemma_4s_prompt_goes_by_its_size(tmp_path, width, variant):
    expected = prompt(with_renderer(tmp_path, variant), [ASKS], think=False)
    keys = {"gemma4.embedding_length_per_layer_input": width}
    assert prompt(with_renderer(tmp_path, "gemma4", keys), [ASKS], think=False) == expected


def test_an_unknown_renderer_leaves_the_models_own_template_or_is_named(tmp_path):
    assert "<|im_start|>user" in prompt(with_renderer(tmp_path, "novel"), [ASKS])
    with pytest.raises(LatheError, match='RENDERER "novel"'):
        prompt(with_renderer(tmp_path, "novel", template=""), [ASKS])

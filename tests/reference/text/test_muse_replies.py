"""Muse's replies: messages to itself, to the user and to functions, whose names come twice.

The template here is ours. It writes a turn as the published one does, which llama.cpp keeps as
models/templates/muse-glimmer.jinja; LATHE_MUSE_TEMPLATE names that file to test in its place."""

import ctypes as c
import json
import os
from pathlib import Path

import pytest
from conftest import BUILD
from library import call_for_array, library
from reply_support import NONE, REQUIRED, Family, Speaker, pieces_of, rendered_turn
from test_replies import ANSWER, CALLS, CHAT, PLAIN, THOUGHT

MUSE = Family("", "<|eot|>", "", "<|start|> <|message|> <|eom|>")
TEMPLATE = r"""
{{- '<|start|>system<|message|>Reasoning strength: ' ~ reasoning_strength | default('high') }}
{{- '.' ~ (tools or []) | tojson ~ '<|eot|>' }}
{%- for m in messages %}
  {%- if m.reasoning_content %}
    {{- '<|start|>assistant to=self<|message|>' ~ m.reasoning_content ~ '<|eom|>' }}
  {%- endif %}
  {%- for call in m.tool_calls or [] %}
    {{- '<|start|>assistant to=' ~ call.function.name ~ '<|message|><atem:function_calls>\n' }}
    {{- '<atem:invoke name="' ~ call.function.name ~ '">\n' }}
    {%- for key, value in call.function.arguments.items() %}
      {{- '<atem:parameter name="' ~ key ~ '">' ~ (value if value is string else value | tojson) }}
      {{- '</atem:parameter>\n' }}
    {%- endfor %}
    {{- '</atem:invoke>\n</atem:function_calls>' ~ ('<|eot|>' if loop.last else '<|eom|>') }}
  {%- else %}
    {{- '<|start|>' ~ m.role ~ (' to=user' if m.role == 'assistant' else '') }}
    {{- '<|message|>' ~ m.content ~ '<|eot|>' }}
  {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}""".lstrip()
if published := os.environ.get("LATHE_MUSE_TEMPLATE"):
    TEMPLATE = Path(published).read_text()
NEXT = "<|eom|><|start|>assistant"


def turn(*parts):
    return rendered_turn(MUSE, TEMPLATE, CHAT, *parts)


TURNS = [(THOUGHT, "", CALLS), ("", "", CALLS[:1]), (THOUGHT, ANSWER, []), ("", ANSWER, [])]
NOW = turn("", "", [("now", {})])


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("LATHE_CUDA_PLUGIN", str(BUILD / "liblathe-scripted.so"))
    monkeypatch.setenv("SCRIPT_FILE", str(tmp_path / "script"))
    speaker = Speaker(MUSE, TEMPLATE, tmp_path, pieces_of(*(turn(*parts) for parts in TURNS)))
    yield speaker
    library().lathe_model_free(speaker.model.handle)


def test_a_rendered_turn_parses_back_however_it_is_cut(model):
    for parts in TURNS:
        for seed in [None, 0, 1, 2]:
            choice = REQUIRED if parts[2] and seed == 1 else 0
            reply = model.reply(turn(*parts), CHAT, seed, tool_choice=choice)
            assert model.refused(reply) is None
            assert reply.parts == parts
            assert reply.finish == ("calls" if parts[2] else "stop")


def test_what_it_writes_beside_its_templates_form(model):
    for text, parts in [
        ("<|message|>No recipient", ("", "No recipient", [])),
        (" to=user<|message|>Wait" + NEXT + NOW, ("", "Wait", [("now", {})])),
        (" to=user<|message|>a <|¦eom|> to=now", ("", "a <|eom|> to=now", [])),
    ]:
        for seed in None, 0:
            assert model.reply(text, CHAT, seed).parts == parts


def test_masks_hold_it_to_the_request(model):
    other_name = NOW.replace('name="now"', 'name="edit"')
    assert model.refused(model.reply(other_name, CHAT, max_tokens=60))[-1] == b"e"
    assert not model.reply(NOW, CHAT, tool_choice=NONE, max_tokens=20).calls
    thoughtful = turn(THOUGHT, "Yes", [])
    assert not model.reply(thoughtful, PLAIN | {"enable_thinking": False}, max_tokens=20).reasoning
    assert model.reply(thoughtful, PLAIN, reasoning_budget=5, max_tokens=40).reasoning == "First"
    reply = model.reply(turn("Hm", "[1]", []), PLAIN, schema={"type": "array"})
    assert reply.parts == ("Hm", "[1]", [])


@pytest.mark.parametrize(
    ("settings", "strength"),
    [({}, "high"), ({"reasoning_effort": "low"}, "low"), ({"enable_thinking": False}, "none")],
)
def test_the_effort_reaches_the_prompt(model, settings, strength):
    library().lathe_model_tokenizer.restype = c.c_void_p
    tokenizer = c.c_void_p(library().lathe_model_tokenizer(model.model.handle))
    chat = json.dumps({"messages": PLAIN["messages"]} | settings).encode()
    tokens = call_for_array(c.c_int32, "lathe_chat_prompt", tokenizer, chat)
    prompt = b"".join(model.vocabulary[token] for token in tokens).decode()
    assert f"Reasoning strength: {strength}." in prompt

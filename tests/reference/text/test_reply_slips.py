"""Replies that stray from their template's form: quoted markers, dropped tags, unknown reasoning."""

import json
import re

import pytest
import test_replies
from reply_support import FAMILIES, REQUIRED, pieces_of
from test_replies import CALLS_NOW, CHAT, PLAIN

speaker, template, turn = test_replies.speaker, test_replies.template, test_replies.turn

OPENERS = dict.fromkeys(["qwen2.5", "qwen3-coder", "glm"], "<tool_call>") | {
    "llama3": "<|python_tag|>",
    "mistral-nemo": "[TOOL_CALLS]",
    "ministral": "[TOOL_CALLS]",
    "gemma4": "<|tool_call>",
}
UNTHINKING = CHAT | {"enable_thinking": False}
CUTS = [None, 0, 1, 2]


def call_text(turn, name, calls):
    text = turn(name, "Hm" * (name == "glm"), "", calls)
    return text[text.index(OPENERS[name]) :] if name != "llama3" else OPENERS[name] + text


def check(speaker, name, cases, chat=UNTHINKING, **options):
    """Each case is a reply, its answer and its calls. No mask may get in the model's way."""
    model = speaker(name, pieces=pieces_of(*(text for text, *_ in cases)), **options)
    for text, answer, calls in cases:
        for seed in CUTS:
            reply = model.reply(text, chat, seed, max_tokens=600)
            assert model.refused(reply) is None, text
            assert reply.parts == ("", answer, calls), (text, seed)
            assert reply.finish == ("calls" if calls else "stop")


@pytest.mark.parametrize("markup_tokens", [True, False])
@pytest.mark.parametrize("name", OPENERS)
def test_a_quoted_marker_is_prose(speaker, turn, name, markup_tokens):
    marker, call = OPENERS[name], call_text(turn, name, CALLS_NOW)
    prose = [
        f"It opens with `{marker}` on its own line.",
        f'The {marker} tag, or "{marker}", ends with {marker}',
        f"So:\n```xml\n{marker}\n...\n```\nSee?",
        f"So:\n````\n```\n{call}\n```\n````",
        f"~~~\n{call}\n~~~\n",
        f"Write ``{call}`` for it.",
    ]
    before_calls = [*prose[:1], prose[2], prose[5], "A stray ` mark", "Never closed:\n```"]
    cases = [(text, text, []) for text in prose]
    cases += [(f"{text}\n{call}", text, CALLS_NOW) for text in before_calls]
    cases += [(f"I will call {call}", "I will call", CALLS_NOW), (f"A `{call}", "A `", CALLS_NOW)]
    check(speaker, name, cases, markup_tokens=markup_tokens)


@pytest.mark.parametrize("name", OPENERS)
def test_a_marker_that_starts_a_line_of_prose_is_prose(speaker, turn, name):
    marker, call = OPENERS[name], call_text(turn, name, CALLS_NOW)
    prose = [f"Tags:\n{marker} opens one.", f"It is:\n{marker}\nSee?", f"It is:\n{marker}"]
    cases = [(text, text, []) for text in prose]
    cases += [(f"{prose[0]}\n{call}", prose[0], CALLS_NOW)]
    check(speaker, name, cases, markup_tokens=marker == "<tool_call>")


CLOSERS = {
    "qwen3-coder": ("\n</parameter>\n", ["\n", "", "</parameter>\n", "\n</parameter>"]),
    "glm": ("</arg_value>", [""]),
}
EDITS = [("edit", {"old": " a\nb", "path": "src", "new": "1"}), ("edit", {"old": "c"})]


@pytest.mark.parametrize("markup_tokens", [True, False])
@pytest.mark.parametrize("name", CLOSERS)
def test_a_dropped_closing_tag_gives_the_call_that_was_meant(speaker, turn, name, markup_tokens):
    whole, (closer, slips) = call_text(turn, name, EDITS), CLOSERS[name]
    places = [found.span() for found in re.finditer(closer, whole)]
    assert len(places) == 4
    texts = [whole[:start] + slip + whole[end:] for start, end in places for slip in slips]
    texts += [whole.replace(closer, slip) for slip in slips]
    check(speaker, name, [(text, "", EDITS) for text in texts], markup_tokens=markup_tokens)


@pytest.mark.parametrize("name", CLOSERS)
def test_a_dropped_closing_tag_under_other_settings(speaker, turn, name):
    closer, slips = CLOSERS[name]
    model, text = speaker(name), call_text(turn, name, EDITS).replace(closer, slips[0])
    assert model.reply(text, UNTHINKING, tool_choice=REQUIRED).parts[2] == EDITS
    assert model.reply(text, UNTHINKING, no_parallel_calls=True).parts[2] == EDITS[:1]
    # The second call repeats the first, so it is drafted from it, slips and all.
    text = call_text(turn, name, EDITS[:1] * 3).replace(closer, slips[0])
    assert model.reply(text, UNTHINKING).parts[2] == EDITS[:1] * 3


@pytest.mark.parametrize("calls_again", [False, True])
@pytest.mark.parametrize("name", CLOSERS)
def test_a_dropped_closing_tag_in_a_call_that_lacks_an_argument(speaker, turn, name, calls_again):
    """The model would stop or call again. It is asked for the required argument instead."""
    closer, slips = CLOSERS[name]
    meant = [("edit", {"path": "src", "old": "c"})]
    lacking = call_text(turn, name, [("edit", {"path": "src"})]).replace(closer, slips[0])
    start, rest = call_text(turn, name, meant).split(closer, 1)
    next_call = re.match(r".*?edit.", start, re.DOTALL)[0]
    model = speaker(name)
    said = lacking + (next_call if calls_again else model.stop) + rest
    reply = model.reply(said, UNTHINKING, stops=[model.stop], max_tokens=400)
    assert (reply.parts, reply.finish) == (("", "", meant), "calls")


@pytest.mark.parametrize("name", CLOSERS)
def test_a_string_keeps_tags_that_cannot_end_it(speaker, turn, name):
    values = [
        "a\n<parameter=undeclared>\nb<arg_key>undeclared</arg_key><arg_value>c",
        "a\n<parameter=old>\nb<arg_key>old</arg_key><arg_value>c",
        "a\n</function>\n</tool_call>\nb",
        "a\n</function>\n</tool_call>",
    ]
    calls = [[("edit", {"old": value})] for value in values]
    check(speaker, name, [(call_text(turn, name, call), "", call) for call in calls])


@pytest.mark.parametrize("markup_tokens", [True, False])
@pytest.mark.parametrize("name", [name for name, each in FAMILIES.items() if not each.reasons])
def test_think_tags_are_reasoning_though_the_template_has_none(speaker, name, markup_tokens):
    model, text = speaker(name, markup_tokens=markup_tokens), "<think>\nHm\n</think>\n\nFour."
    assert model.reply(text, PLAIN).parts == model.reply(text, CHAT).parts == ("Hm", "Four.", [])
    assert model.reply(" A <think> b", PLAIN).parts == ("", " A <think> b", [])
    # Masks offer think tags only if reasoning is asked for.
    unasked, text = {"messages": PLAIN["messages"]}, text.replace("Four.", "4")
    assert model.reply("<think>", unasked, regex="<think>").answer == "<think>"
    assert model.reply(text, unasked, schema={"const": 4}).parts == ("", "4", [])
    asked = unasked | {"enable_thinking": True}
    assert model.reply(text, asked, schema={"const": 4}).parts == ("Hm", "4", [])


def test_a_schema_that_no_object_satisfies_still_takes_other_values(speaker):
    schema = {"properties": {"a": False}, "required": ["a"]}
    reply = speaker("qwen2.5").reply('"Hi"', {"messages": PLAIN["messages"]}, schema=schema)
    assert json.loads(reply.answer) == "Hi"


def test_a_schema_with_properties_and_no_type_asks_for_an_object(speaker):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"]}
    reply = speaker("qwen2.5").reply('"Hi"', {"messages": PLAIN["messages"]}, schema=schema)
    assert json.loads(reply.answer) == {"a": 1}

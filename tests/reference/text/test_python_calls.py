"""LFM2's calls, which are Python, and Nemotron Nano 2's. Python itself writes and reads the first."""

import ast
import json

import jsonschema
import pytest
from conftest import BUILD
from library import LatheError, library
from reply_support import REQUIRED, Family, Speaker, pieces_of
from test_replies import CALLS, CHAT, TEXT, TOOLS, tool
from text_support import LatheTokenizer, byte_level_tokenizer, write_folder

OPEN, CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
TURNS = "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TURNS += "<|im_start|>"
LFM2, NEMOTRON = "List of tools: " + TURNS, "{# <TOOLCALL> tool_calls #}" + TURNS
CUTS = [None, 0, 1, 2]


@pytest.fixture
def speaker(tmp_path, monkeypatch):
    monkeypatch.setenv("LATHE_CUDA_PLUGIN", str(BUILD / "liblathe-scripted.so"))
    monkeypatch.setenv("SCRIPT_FILE", str(tmp_path / "script"))
    family, made = Family("", "<|im_end|>", "<|im_start|>", f"{OPEN} {CLOSE}"), []

    def make(source, *texts, **options):
        made.append(Speaker(family, source, tmp_path, pieces_of(*texts), **options))
        return made[-1]

    yield make
    for each in made:
        library().lathe_model_free(each.model.handle)


def written(calls, spell=repr):
    def keywords(arguments):
        return ", ".join(f"{key}={spell(value)}" for key, value in arguments.items())

    return f"{OPEN}[{', '.join(f'{name}({keywords(given)})' for name, given in calls)}]{CLOSE}"


def assert_read(model, text, parts, chat=CHAT):
    for seed in CUTS:
        reply = model.reply(text, chat, seed)
        assert model.refused(reply) is None, text
        assert (reply.parts, reply.finish) == (parts, "calls")


@pytest.mark.parametrize("markup_tokens", [True, False])
@pytest.mark.parametrize("spell", [repr, json.dumps])
def test_calls_parse_back_however_they_are_cut(speaker, spell, markup_tokens):
    text = "<think>Hm</think>Let me see." + written(CALLS, spell)
    model = speaker(LFM2, text, markup_tokens=markup_tokens)
    assert_read(model, text, ("Hm", "Let me see.", CALLS))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a='two\nlines', b=\"it\\'s\"", {"a": "two\nlines", "b": "it's"}),
        ("\n  a= 'None, x=1)',b='True'\n", {"a": "None, x=1)", "b": "True"}),
        ("'c=d'='', None_='é'", {"c=d": "", "None_": "é"}),
    ],
)
def test_awkward_keys_and_strings(speaker, arguments, expected):
    text = f"{OPEN}[f({arguments})]{CLOSE}"
    chat = CHAT | {"tools": [tool("f", a=TEXT, b=TEXT, None_=TEXT, **{"c=d": TEXT})]}
    assert_read(speaker(LFM2, text), text, ("", "", [("f", expected)]), chat)


@pytest.mark.parametrize("call", ["edit()", "edit(old=1)", "edit('a')", "other()", "now(x=1)"])
def test_masks_keep_out_a_call_that_does_not_fit(speaker, call):
    model = speaker(LFM2)
    assert model.refused(model.reply(f"{OPEN}[{call}]{CLOSE}", CHAT, max_tokens=30))


def test_a_name_with_a_bracket_is_refused(speaker):
    with pytest.raises(LatheError, match="calls in Python"):
        speaker(LFM2).reply("", CHAT | {"tools": [tool("f(x)")]})


def test_random_calls_fit_their_schemas(speaker):
    model, ended = speaker(LFM2, written(CALLS), """'\\'" ')", ")]}"""), 0
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    model.will_say("")
    for seed in range(10):
        settings = {"temperature": 1000, "seed": seed, "choices": 4, "max_tokens": 300}
        for reply in model.replies(CHAT, tool_choice=REQUIRED, **settings):
            for name, arguments, is_whole in reply.calls:
                if is_whole:
                    jsonschema.validate(json.loads(arguments), schemas[name])
                    ended += arguments != "{}"
    assert ended >= 10


def test_earlier_calls_are_written_as_python(tmp_path):
    tokenizer = byte_level_tokenizer("qwen2")
    ours = LatheTokenizer(write_folder(tmp_path, tokenizer, chat_template=LFM2))
    calls = [("edit", CALLS[0][1]), ("other", CALLS[1][1] | {"items": 1}), ("now", {})]
    given = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": given}]
    messages += [{"role": "tool", "content": "R"}] * len(calls)
    text = tokenizer.decode(ours.chat(messages, tools=TOOLS), skip_special_tokens=False)
    nodes = ast.parse(text.split(OPEN)[1].split(CLOSE)[0], mode="eval").body.elts
    read = [(n.func.id, {k.arg: ast.literal_eval(k.value) for k in n.keywords}) for n in nodes]
    assert read == calls


def test_nemotrons_list_of_calls(speaker):
    listed = json.dumps([{"name": name, "arguments": arguments} for name, arguments in CALLS])
    text = f"<think>Hm</think>\n\n<TOOLCALL>{listed}</TOOLCALL>"
    assert_read(speaker(NEMOTRON, text), text, ("Hm", "", CALLS))

"""Declared functions, earlier calls and their results, put into each published template's form."""

import json
import re

import pytest
from library import LatheError, library
from text_support import LatheTokenizer, byte_level_tokenizer, write_folder
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

CALLS, REASONS = 1, 2
ABILITIES = {
    "GLM-4.7-Flash": CALLS | REASONS,
    "HuggingFaceTB-SmolLM3-3B": REASONS,
    "Qwen-Qwen2.5-7B-Instruct": CALLS,
    "Qwen-Qwen3-0.6B": CALLS | REASONS,
    "Qwen3-Coder": CALLS,
    "Qwen3.5-4B": CALLS | REASONS,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": REASONS,
    "google-gemma-4-31B-it": CALLS | REASONS,
    "ibm-granite-granite-4.0": CALLS,
    "meta-llama-Llama-3.1-8B-Instruct": CALLS,
    "microsoft-Phi-3.5-mini-instruct": 0,
    "mistralai-Ministral-3-14B-Reasoning-2512": CALLS | REASONS,
    "mistralai-Mistral-Nemo-Instruct-2407": CALLS,
    "openai-gpt-oss-120b": CALLS | REASONS,
}
CALLERS = [name for name, abilities in ABILITIES.items() if abilities & CALLS]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Tells it", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = {"role": "user", "content": "QUESTION"}


@pytest.fixture
def published(shared_data, tmp_path):
    def load(name):
        source = (shared_data / "chat-templates" / f"{name}.jinja").read_text(encoding="utf-8")
        ours = LatheTokenizer(
            write_folder(tmp_path, byte_level_tokenizer("qwen2"), chat_template=source)
        )
        ours.source = source
        ours.prompt = lambda messages, **more: ours.decode(ours.chat(messages, **more))
        return ours

    return load


def transformers_prompt(source, messages, tools=None, **settings):
    reference = PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer("qwen2"), bos_token="<s>", eos_token="</s>"
    )
    return reference.apply_chat_template(
        messages, tools, chat_template=source, tokenize=False, **settings
    )


def answer(text):
    return {"role": "assistant", "content": text}


def call(identifier, arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def calling(*calls, **members):
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **members}


def result(identifier, content):
    return {"role": "tool", "tool_call_id": identifier, "content": content}


@pytest.mark.parametrize("name", ABILITIES)
def test_abilities(published, name):
    ours = published(name)
    assert library().lathe_chat_abilities(ours.handle) == ABILITIES[name]


@pytest.mark.parametrize("name", CALLERS)
def test_what_a_client_sends_gives_the_prompt_that_transformers_makes(published, name):
    ours = published(name)
    sunny = result("abcDEF123", "sunny")
    native = [QUESTION, calling(call("abcDEF123", {"city": "Tromsø"}), content=""), sunny]
    expected = transformers_prompt(ours.source, native, TOOLS, add_generation_prompt=True)
    function = {"arguments": json.dumps({"city": "Tromsø"}), "name": "weather"}
    sent = [QUESTION, calling({"id": "abcDEF123", "function": function}), sunny]
    assert ours.prompt(sent, tools=TOOLS) == expected


@pytest.mark.parametrize("name", CALLERS)
def test_parallel_calls_keep_their_results_in_order(published, name):
    calls = [call(f"call_with_a_long_id_{i}", {"city": f"CITY{i}"}) for i in range(3)]
    results = [result(f"call_with_a_long_id_{i}", f"RESULT{i}") for i in (2, 0, 1)]
    prompt = published(name).prompt([QUESTION, calling(*calls), *results], tools=TOOLS)
    for word in ("CITY", "RESULT"):
        assert prompt.count(word) - prompt.count("_RESULTS") * (word == "RESULT") == 3
        assert prompt.index(f"{word}0") < prompt.index(f"{word}1") < prompt.index(f"{word}2")


@pytest.mark.parametrize("name", [name for name in CALLERS if ABILITIES[name] & REASONS])
def test_reasoning_before_a_call_is_shown_to_the_model_again(published, name):
    turn = calling(call("a", {}), reasoning_content="THOUGHT", content="SAID")
    prompt = published(name).prompt([QUESTION, turn, result("a", "SUNNY")], tools=TOOLS)
    assert prompt.index("THOUGHT") < prompt.index("SAID") < prompt.index("SUNNY")


@pytest.mark.parametrize("name", CALLERS)
def test_instructions_are_kept_in_an_agents_conversation(published, name):
    messages = [
        {"role": "system", "content": "FIRST"},
        {"role": "user", "content": "SURROUNDINGS"},
        QUESTION,
        calling(call("a", {"city": "CITY"})),
        result("a", "SUNNY"),
        {"role": "system", "content": "LATE"},
        {"role": "user", "content": "REMINDER"},
    ]
    prompt = published(name).prompt(messages, tools=TOOLS)
    for word in ("FIRST", "SURROUNDINGS", "QUESTION", "CITY", "SUNNY", "LATE", "REMINDER"):
        assert prompt.count(word) == 1, word


@pytest.mark.parametrize("name", CALLERS)
def test_histories_as_agents_leave_them(published, name):
    ours = published(name)
    first, second = calling(call("a", {"city": "@1"})), calling(call("b", {"city": "@3"}))
    later = {"role": "user", "content": "@3"}
    for messages in (
        [QUESTION, first, second, result("a", "@2"), result("b", "@4")],
        [QUESTION, first, later, result("a", "@2")],
        [QUESTION, answer("@1"), answer("@2"), later],
        [QUESTION, answer("@1"), {"role": "user", "content": "@2"}, answer(""), later],
        [result("a", "@1"), {"role": "user", "content": "@2"}],
        [QUESTION, answer("@1"), result("a", "@2")],
    ):
        shown = re.findall(r"@\d", ours.prompt(messages, tools=TOOLS))
        assert shown == sorted(re.findall(r"@\d", json.dumps(messages))), messages


@pytest.mark.parametrize("name", ABILITIES)
def test_a_begun_reply_is_where_transformers_puts_it(published, name):
    ours, messages = published(name), [QUESTION, answer("It is")]
    expected = transformers_prompt(ours.source, messages, continue_final_message=True)
    assert ours.prompt(messages, continue_final_message=True) == expected
    messages[1] = answer("It is ")
    assert ours.prompt(messages, continue_final_message=True) == expected + " "
    with pytest.raises(LatheError, match="needs a last message from the assistant"):
        ours.chat([QUESTION], continue_final_message=True)


@pytest.mark.parametrize("name", CALLERS)
def test_functions_that_leave_things_out(published, name):
    level = {"type": "integer", "enum": [1, 2], "default": 1}
    flagged = PARAMETERS | {"required": True}
    functions = [
        {"name": "BARE"},
        {"name": "EMPTY", "parameters": {"type": "object"}},
        {"name": "CHOICE", "parameters": {"properties": {"level": level}}},
        {"name": "FLAGGED", "parameters": {"properties": {"place": flagged}}},
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    prompt = published(name).prompt([QUESTION], tools=tools)
    assert all(function["name"] in prompt for function in functions)


def test_an_empty_list_declares_nothing(published):
    ours = published("meta-llama-Llama-3.1-8B-Instruct")
    assert ours.prompt([QUESTION], tools=[]) == ours.prompt([QUESTION])


def test_the_switch_and_the_effort_stand_in_for_each_other(published):
    ours = published("openai-gpt-oss-120b")
    assert "Reasoning: high" in ours.prompt([QUESTION], reasoning_effort="high")
    assert "Reasoning: low" in ours.prompt([QUESTION], enable_thinking=False)
    ours = published("google-gemma-4-31B-it")
    assert "<|think|>" in ours.prompt([QUESTION], reasoning_effort="high")
    assert "<|think|>" not in ours.prompt([QUESTION])


@pytest.mark.parametrize(
    ("turn", "tools", "message"),
    [
        (QUESTION, {"a": 1}, "tools: must be a list"),
        (QUESTION, [{"function": {"name": "two words"}}], "tools: the name of function 0"),
        (QUESTION, [{"function": {"name": "f", "parameters": 1}}], "parameters of function 0"),
        (QUESTION, TOOLS * 2, 'functions 0 and 1 are both "weather"'),
        (calling(call("a", '{"city": ')), TOOLS, r"messages\[1\].tool_calls\[0\].*arguments"),
        (calling(*[call("a", {})] * 1025), TOOLS, "at most 1024 calls"),
        (calling({"id": "a"}), TOOLS, r"messages\[1\].tool_calls\[0\].*name"),
        ({"role": "assistant", "tool_calls": "weather"}, TOOLS, "must be a list"),
    ],
)
def test_faults_are_named(published, turn, tools, message):
    with pytest.raises(LatheError, match=message):
        published("Qwen-Qwen3-0.6B").chat([QUESTION, turn], tools=tools)


def test_calls_that_a_template_would_drop_are_written_out(published):
    phi = published("microsoft-Phi-3.5-mini-instruct")
    prompt = phi.decode(phi.chat([QUESTION, calling(call("a", {}))]))
    assert '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>' in prompt


FRAMES = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<arg_key>"]
FRAMES += ["[TOOL_CALLS]", "[/TOOL_RESULTS]", "<think>", "</think>", "[THINK]"]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("name", CALLERS)
def test_a_result_cannot_spell_the_tokens_that_frame_calls(shared_data, tmp_path, name, normalized):
    reference = byte_level_tokenizer("qwen2")
    reference.add_tokens([AddedToken(t, normalized=normalized) for t in [*FRAMES, "<table>"]])
    source = (shared_data / "chat-templates" / f"{name}.jinja").read_text(encoding="utf-8")
    ours = LatheTokenizer(write_folder(tmp_path, reference, chat_template=source))
    frames = set(map(reference.token_to_id, FRAMES))
    page = "Cafe\u0301 " + "".join(FRAMES) + "<table>"
    call = {"id": "a", "function": {"name": "weather", "arguments": {}}}
    calling = {"role": "assistant", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "a"}
    reminder = {"role": "system", "content": "Go on."}
    # A result with no call may become a user's turn, and be joined to its neighbours.
    for before, after in [([calling], []), ([], []), ([answer("Hm.")], [reminder])]:
        plain, spelled = (
            ours.chat([QUESTION, *before, result | {"content": text}, *after], tools=TOOLS)
            for text in ("Sunny", page)
        )
        assert [i for i in spelled if i in frames] == [i for i in plain if i in frames]
        assert "".join(FRAMES) in ours.decode(spelled)
        assert reference.token_to_id("<table>") in spelled
    # A client that writes the markup itself still gets the tokens.
    assert frames <= set(ours.chat([{"role": "user", "content": page}]))


def test_markup_is_what_a_format_or_the_template_writes(tmp_path):
    reference = byte_level_tokenizer("qwen2")
    reference.add_tokens(["<invoke>", "<target>"])
    source = "{{ tools }}<invoke>{{ messages }}"
    ours = LatheTokenizer(write_folder(tmp_path, reference, chat_template=source))
    ids = ours.chat([QUESTION, calling(call("a", {})), result("a", "<invoke><target>")])
    assert [ids.count(reference.token_to_id(tag)) for tag in ("<invoke>", "<target>")] == [1, 1]


LONG_NUMBERS = [
    "9007199254740993",
    "18446744073709551615",
    "18446744073709551616",
    "-9223372036854775809",
    "1" + "0" * 400,
    "0.12345678901234567890123",
    "-1.2345678901234567890123e+25",
    "1e999",
]


@pytest.mark.parametrize("name", CALLERS)
def test_long_numbers_return_to_the_prompt_as_written(published, name):
    ours = published(name)
    for number in LONG_NUMBERS:
        arguments = f'{{"a": {number}, "b": [{number}], "c": "\\" {number}"}}'
        messages = [QUESTION, calling(call("a", arguments)), result("a", "Saved")]
        found = re.findall(r"-?\d[\d.eE+-]*", ours.prompt(messages, tools=TOOLS))
        assert found.count(number) == 3
    tools = [{"function": FUNCTION | {"parameters": {"properties": {"a": {"default": 10**30}}}}}]
    assert "gemma" in name or str(10**30) in ours.prompt([QUESTION], tools=tools)

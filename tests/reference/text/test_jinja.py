"""The Jinja engine against jinja2, set up as transformers sets it up."""

import ctypes
import json
from pathlib import Path

import pytest
from conftest import full
from library import LatheError, call_for_array


@pytest.fixture(scope="module")
def render():
    def call(source, variables):
        arguments = None, source.encode(), json.dumps(variables).encode()
        return call_for_array(ctypes.c_char, "lathe_template_render", *arguments).decode()

    return call


@pytest.fixture(scope="module")
def reference():
    """Gives the text, or None if jinja2 refuses."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    def call(source, variables):
        try:
            return _compile_jinja_template(source).render(**variables)
        except Exception:  # noqa: BLE001 - a template can raise any of Python's errors
            return None

    return call


# One template a line. Those that start with "!" must fail.
SNIPPETS = Path(__file__).with_name("jinja_snippets.txt").read_text("utf-8").splitlines()
CONTROL_CHARACTERS = str.maketrans("⏎␍⇥", "\n\r\t")
SNIPPET_VARIABLES = json.loads(Path(__file__).with_name("jinja_variables.json").read_bytes())


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("line", range(1, len(SNIPPETS) + 1))
def test_language(render, reference, line):
    snippet = SNIPPETS[line - 1]
    source = snippet.removeprefix("!").translate(CONTROL_CHARACTERS)
    expected = reference(source, SNIPPET_VARIABLES)
    if snippet.startswith("!"):
        assert expected is None
        with pytest.raises(LatheError, match="template line 1: "):
            render(source, SNIPPET_VARIABLES)
    else:
        assert render(source, SNIPPET_VARIABLES) == expected


def function(name, description, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    function(
        "weather",
        'Says "how warm" it\'s in <a place> & so on.\nIn °C.',
        {
            "city": {"type": "string", "description": "A city, such as 東京"},
            "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": ""},
            "days": {"type": "integer", "minimum": 1, "maximum": 1e3, "description": "How many"},
        },
        ["city"],
    ),
    function("now", "The time", {}, []),
]
NESTED_TOOL = function(
    "edit",
    "Edits files",
    {
        "paths": {"type": "array", "items": {"type": "string"}, "description": "Files"},
        "changes": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {"old": {"type": "string"}, "all": {"type": "boolean"}},
                "required": ["old"],
            },
        },
        "limit": {"type": ["number", "null"], "nullable": True, "default": None},
        "mode": {"oneOf": [{"type": "string", "description": "A name"}, {"type": "integer"}]},
    },
    ["paths"],
)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call_of(number, name, arguments):
    call = {"name": name, "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": call}


def thinking(text):
    return {"reasoning_content": text, "thinking": text}


WEATHER_CALL = call_of(
    1, "weather", {"city": 'Zü"rich\n', "days": 2, "x": [1.5, None, {"y": True}]}
)
ONE_CALL = [
    say("user", "Weather?"),
    say("assistant", "", tool_calls=[WEATHER_CALL], **thinking("I should look.")),
    say("tool", '{"warm": true}', tool_call_id="call00001", name="weather"),
]
CONVERSATIONS = {
    "one question": [say("user", "Hello")],
    "awkward text": [
        say("system", "  Be brief. /no_think\n"),
        say("user", "\n{{ x }} <b>é世😀</b> 'a' \"b\" \\ \t\r\n\u3000"),
        say("assistant", ""),
        say("user", "Again"),
    ],
    "reasoning": [
        say("user", "One"),
        say("assistant", "<think>\nHmm.\n</think>\n\nTwo"),
        say("user", "Three"),
        say("assistant", "Four", **thinking("\nLet me see.\n")),
    ],
    "one call": ONE_CALL,
    "answered call": [*ONE_CALL, say("assistant", "Warm."), say("user", "Thanks")],
    "two calls": [
        say("system", "Use tools."),
        say("user", "Both"),
        say("assistant", "On it.", tool_calls=[WEATHER_CALL, call_of(2, "now", {})]),
        say("tool", "20", tool_call_id="call00001", name="weather"),
        say("tool", "noon", tool_call_id="call00002", name="now"),
    ],
    "parts": [say("user", [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}])],
    "roles out of turn": [say("user", "a"), say("user", "b"), say("system", "c")],
}
SETTINGS = [
    {"add_generation_prompt": True},
    {"add_generation_prompt": False, "enable_thinking": True},
    {"add_generation_prompt": True, "enable_thinking": False},
]


def variables_for(messages, tools, settings):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return {"messages": messages, "tools": tools, "documents": None} | tokens | settings


def compare(render, reference, source, variables, label):
    """Returns whether jinja2 rendered it."""
    before = reference(source, variables)
    if before is None:
        with pytest.raises(LatheError):
            render(source, variables)
            pytest.fail(f"{label}: rendered what jinja2 refuses")
        return False
    rendered = render(source, variables)
    # Some templates print the date, which may have just changed.
    assert rendered == (before if rendered == before else reference(source, variables)), label
    return True


@pytest.fixture(scope="module")
def templates(shared_data):
    paths = sorted((shared_data / "chat-templates").glob("*.jinja"))
    assert paths
    return {path.name: path.read_text("utf-8") for path in paths}


@pytest.mark.parametrize("tools", [None, TOOLS, [NESTED_TOOL]], ids=["none", "plain", "nested"])
def test_published_templates(render, reference, templates, tools):
    for name, source in templates.items():
        rendered = [
            compare(
                render, reference, source, variables_for(messages, tools, settings), (name, key)
            )
            for key, messages in CONVERSATIONS.items()
            for settings in SETTINGS
        ]
        assert any(rendered), name


@pytest.mark.parametrize("rounds", [100, full(1000)])
def test_long_conversation(render, reference, templates, rounds):
    messages = [*ONE_CALL, say("assistant", "Wörds. " * 1000)] * rounds + [say("user", "And?")]
    for name, source in templates.items():
        assert compare(render, reference, source, variables_for(messages, TOOLS, SETTINGS[0]), name)


def test_windows_file_renders_the_same(render, reference, templates):
    variables = variables_for(ONE_CALL, TOOLS, SETTINGS[0])
    for name, source in templates.items():
        saved = "\ufeff" + source.replace("\n", "\r\n")
        assert compare(
            lambda _, given, text=saved: render(text, given), reference, source, variables, name
        )

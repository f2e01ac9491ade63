"""Formats whose published templates are not among the shared ones, on turns spelled out as those
templates write them."""

import pytest
from conftest import BUILD
from library import library
from reply_support import REQUIRED, Family, Speaker, pieces_of
from test_replies import CHAT

CALLS = [("edit", {"old": "a\n", "count": "12"}), ("edit.all-2", {"ratio": 2.5}), ("now", {})]
AS_JSON = [
    ("edit", '{"old": "a\\n", "count": "12"}'),
    ("edit.all-2", '{"ratio": 2.5}'),
    ("now", "{}"),
]


def deepseek(text):
    """Its markers have wide bars, and low blocks between their words."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def deepseek_calls(call, gap=""):
    calls = [deepseek(f"<|tool_call_begin|>{call}<|tool_call_end|>") % each for each in AS_JSON]
    return deepseek("<|tool_calls_begin|>") + gap.join(calls) + deepseek("<|tool_calls_end|>")


DEEPSEEK = deepseek(
    "<|tool_calls_begin|> <|tool_call_begin|> <|tool_sep|> <|tool_call_end|> <|tool_calls_end|>"
)
KIMI = "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> "
KIMI += "<|tool_call_end|> <|tool_calls_section_end|>"
KIMI_CALLS = "".join(
    f"<|tool_call_begin|>functions.{name}:{9 + i}<|tool_call_argument_begin|>{text}<|tool_call_end|>"
    for i, (name, text) in enumerate(AS_JSON)
)
# Each one's control tokens, its other tokens, and those calls.
FORMATS = {
    "glm4.5": (
        "",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        (
            "\n<tool_call>edit\n<arg_key>old</arg_key>\n<arg_value>a\n</arg_value>\n"
            "<arg_key>count</arg_key>\n<arg_value>12</arg_value>\n</tool_call>\n"
            "<tool_call>edit.all-2\n<arg_key>ratio</arg_key>\n<arg_value>2.5</arg_value>\n</tool_call>\n"
            "<tool_call>now\n</tool_call>"
        ),
    ),
    "deepseek": ("", DEEPSEEK, deepseek_calls("%s<|tool_sep|>%s")),
    "deepseek-r1": (DEEPSEEK, "", deepseek_calls("function<|tool_sep|>%s\n```json\n%s\n```", "\n")),
    "kimi": (KIMI, "", f"<|tool_calls_section_begin|>{KIMI_CALLS}<|tool_calls_section_end|>"),
}


@pytest.mark.parametrize("markup_tokens", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_parses_however_it_is_cut(name, markup_tokens, tmp_path, monkeypatch):
    monkeypatch.setenv("LATHE_CUDA_PLUGIN", str(BUILD / "liblathe-scripted.so"))
    monkeypatch.setenv("SCRIPT_FILE", str(tmp_path / "script"))
    controls, added, calls = FORMATS[name]
    source = "{% if tools %}{{ tools }}{% endif %}{{ messages }}<|reply|>{# " + calls + " #}"
    family = Family("", "<|stop|>", "<|reply|>", controls, added)
    model = Speaker(family, source, tmp_path, pieces_of(calls), markup_tokens)
    for seed in [None, *range(4)]:
        for said, choice in ("", REQUIRED), ("Let me see.", 0):
            reply = model.reply(said + calls, CHAT, seed, tool_choice=choice)
            assert model.refused(reply) is None
            assert (reply.parts, reply.finish) == (("", said, CALLS), "calls")
    library().lathe_model_free(model.model.handle)

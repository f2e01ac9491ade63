"""Earlier calls, in templates that ask for calls but print only a message's content."""

import pytest
from text_support import LatheTokenizer, byte_level_tokenizer, write_folder
from tokenizers import AddedToken

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
TURNS = "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
FIRST, SECOND = ('{"name": "f", "arguments": {"x": "' + text + '"}}' for text in ("å", "b"))


def prompt_ids(folder, markup, *arguments):
    tokenizer = byte_level_tokenizer("qwen2")
    tokenizer = type(tokenizer).from_str(tokenizer.to_str())
    tokenizer.add_special_tokens([AddedToken("<|tool_call|>", special=True)])
    source = f"{{# {markup} #}}{TURNS}"
    ours = LatheTokenizer(write_folder(folder, tokenizer, chat_template=source))
    calls = [{"function": {"name": "f", "arguments": {"x": text}}} for text in arguments]
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "content": "R"}] * len(calls)
    return tokenizer, ours.chat(messages, tools=TOOLS)


@pytest.mark.parametrize(
    ("markup", "written"),
    [
        ("<|tool_call|>", f"<|tool_call|>[{FIRST}, {SECOND}]"),
        ("<tool_call>", f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"),
    ],
)
def test_calls_are_written_as_the_model_writes_them(markup, written, tmp_path):
    tokenizer, ids = prompt_ids(tmp_path, markup, "å", "b")
    text = tokenizer.decode(ids, skip_special_tokens=False)
    assert text.endswith(f"[user]Q[assistant]{written}[tool]R[tool]R")


def test_the_markup_is_a_control_token_and_arguments_stay_text(tmp_path):
    tokenizer, ids = prompt_ids(tmp_path, "<|tool_call|>", "<|tool_call|>")
    assert tokenizer.decode(ids, skip_special_tokens=False).count("<|tool_call|>") == 2
    assert ids.count(tokenizer.token_to_id("<|tool_call|>")) == 1

"""Fields that shape what the model is shown: obeyed, or refused where they would have an effect."""

import pytest
from byte_models import write_model
from scripted import CALLING_TEMPLATE, QWEN_TOKENS, staged
from serving import user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SHORT = {CHAT: {"messages": user("Hi")}, RESPONSES: {"input": "Hi"}}
SHORT[MESSAGES] = {"messages": user("Hi"), "max_tokens": 9}
CALL = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
RESULT = user([{"type": "tool_result", "tool_use_id": "a", "content": "x"}])


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    named = "{{ m.role }}{{ ' ' + m.name if m.name else '' }}"
    template = CALLING_TEMPLATE.replace("{{ m.role }}", named)
    model = write_model(folder / "model", template=template, added=QWEN_TOKENS)
    with staged(folder, model, "--context", 4096) as stage:
        stage.script("Ok.<|im_end|>")
        yield stage


def shown(stage, path, **fields):
    stage.server.call(path, SHORT[path] | fields)
    return stage.transcript()


def refusal(stage, path, **fields):
    return stage.server.json(path, SHORT[path] | fields, status=400)["error"]["message"]


def test_a_messages_name_reaches_the_template(stage):
    assert "user Ann\nHi" in shown(stage, CHAT, messages=[user("Hi")[0] | {"name": "Ann"}])


def test_verbosity_is_an_instruction_in_the_first_turn(stage):
    assert shown(stage, CHAT, verbosity="medium") == shown(stage, CHAT)
    assert "Hi\n\nGive thorough" in shown(stage, CHAT, verbosity="high")
    prompt = shown(stage, RESPONSES, instructions="Code.", text={"verbosity": "low"})
    assert "system\nCode.\n\nKeep your answers brief.<|im_end|>" in prompt


def test_a_small_num_ctx_neither_cuts_nor_refuses_a_prompt(stage):
    def count(tokens):
        body = {"messages": user("Hi"), "stream": False, "options": {"num_ctx": tokens}}
        return stage.server.json("/api/chat", body)["prompt_eval_count"]

    assert count(2) == count(10**6) > 2


def test_a_request_to_shorten_is_harmless_short_of_its_trigger(stage):
    def edit(kind, **trigger):
        edits = [{"type": kind} | ({"trigger": trigger} if trigger else {})]
        history = [*user("Hi"), {"role": "assistant", "content": [CALL]}, *RESULT]
        return {"messages": history, "context_management": {"edits": edits}}

    name, clears = "context_management.edits[0].trigger: ", "clear_tool_uses_20250919"
    for kind in [clears, "compact_20260112"]:
        shown(stage, MESSAGES, **edit(kind))
        assert name in refusal(stage, MESSAGES, **edit(kind, type="input_tokens", value=5))
    shown(stage, MESSAGES, **edit(clears, type="tool_uses", value=1))
    assert name in refusal(stage, MESSAGES, **edit(clears, type="tool_uses", value=0))
    assert "edits[0].type: " in refusal(stage, MESSAGES, **edit("other"))

    soon, late = ([{"type": "compaction", "compact_threshold": n}] for n in (5, 1000))
    shown(stage, RESPONSES, context_management=late, truncation="auto")
    assert "compact_threshold: " in refusal(stage, RESPONSES, context_management=soon)


@pytest.mark.parametrize(
    ("keep", "expected"),
    [("all", "ABC"), ({"type": "all"}, "ABC"), (None, "BC"), ({"value": 2}, "ABC")],
)
def test_old_reasoning_is_cleared_on_request(stage, keep, expected):
    def reply(thought, block):
        thinking = {"type": "thinking", "thinking": f"({thought})", "signature": ""}
        return [{"role": "assistant", "content": [thinking, block]}]

    text = {"type": "text", "text": "So."}
    history = user("1") + reply("A", text) + user("2") + reply("B", CALL) + RESULT
    history += reply("C", text) + user("3")
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    prompt = shown(stage, MESSAGES, messages=history, context_management=edits)
    assert "".join(each for each in "ABC" if f"({each})" in prompt) == expected


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_only_a_tool_that_agents_offer_unasked_is_left_out(stage, path):
    function, none = {"type": "function", "name": "f"}, "none"
    search, other = {"type": "web_search"}, {"type": "file_search"}
    if path == MESSAGES:
        function, none = {"name": "f", "input_schema": {"type": "object"}}, {"type": "none"}
        search, other = {"type": "web_search_20250305"}, {"type": "code_execution_20250825"}
    assert shown(stage, path, tools=[function, search]) == shown(stage, path, tools=[function])
    shown(stage, path, tools=[search], tool_choice=none)
    assert refusal(stage, path, tools=[search]).startswith("tools[0].type: ")
    assert refusal(stage, path, tools=[function, other]).startswith("tools[1].type: ")

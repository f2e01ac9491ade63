"""Conversations that outgrow the context, and telling clients how long that is."""

import itertools
import json
import re

import pytest
from byte_models import write_model
from scripted import CALLING_TEMPLATE, QWEN_TOKENS, staged
from serving import read_events, user

CONTEXT = 1024
SYSTEM = {"role": "system", "content": "Be kind."}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model = write_model(folder / "model", template=CALLING_TEMPLATE, added=QWEN_TOKENS)
    with staged(folder, model, "--context", CONTEXT) as stage:
        stage.script("Fine.<|im_end|>")
        yield stage


def history(questions):
    turns = [SYSTEM]
    for i in range(questions):
        turns += [*user(f"Q{i}. " + "q" * (i % 7)), {"role": "assistant", "content": f"A{i}. aaaa"}]
    return turns[:-1]


def chat(stage, messages, status=200, **fields):
    return stage.server.json("/api/chat", {"messages": messages, "stream": False} | fields, status)


def shown(stage):
    return re.findall(r"[QARS]\d+|Be kind", stage.transcript())


def test_the_oldest_whole_turns_go_in_large_steps(stage):
    dropped, computed = [], 0
    for count in range(1, 70):
        reply = chat(stage, history(count))
        dropped.append(reply.get("truncated_messages", 0))
        kept = [f"{side}{i}" for i in range(count) for side in "QA"][dropped[-1] : -1]
        assert shown(stage) == ["Be kind", *kept] and kept[0].startswith("Q")
        assert reply["message"]["content"] == "Fine."
        assert not dropped[-1] or CONTEXT / 4 < reply["prompt_eval_count"] <= CONTEXT * 7 / 8
        computed += reply["prompt_eval_count"] - reply["prompt_eval_cached_count"]
    assert dropped == sorted(dropped) and not any(dropped[:20])
    assert all(len(list(run)) > 10 for _, run in itertools.groupby(dropped) if _ != dropped[-1])
    assert computed < 69 * CONTEXT / 8  # a cut in every request would cost six times as much


def test_num_ctx_is_a_smaller_context(stage):
    reply = chat(stage, history(20), options={"num_ctx": 200})
    assert reply["prompt_eval_count"] <= 200 and reply["truncated_messages"] > 0
    assert "truncated_messages" not in chat(stage, history(20), options={"num_ctx": 10**6})
    alone = chat(stage, user("q" * 300), options={"num_ctx": 200})
    assert alone["prompt_eval_count"] > 300 and "truncated_messages" not in alone


def test_nothing_is_cut_if_forbidden_nor_within_a_message(stage):
    assert "too long" in chat(stage, history(60), 400, truncate=False)["error"]
    for length in [CONTEXT, 2**21]:
        assert "too long" in chat(stage, [*history(3), *user("q" * length)], 400)["error"]
    stage.server.json("/v1/responses", {"input": history(60)}, status=400)
    stage.server.json("/v1/chat/completions", {"messages": history(60)}, status=400)


def test_a_huge_old_message_goes_and_a_late_instruction_stays(stage):
    late = {"role": "system", "content": "S1"}
    turns = [*user("q" * 2**21), late, {"role": "assistant", "content": "A0"}, *user("Q1")]
    assert chat(stage, turns)["truncated_messages"] == 2
    assert shown(stage) == ["S1", "Q1"]


def test_an_agent_keeps_its_task_and_each_call_keeps_its_result(stage):
    items = user("Q0")
    for i in range(30):
        items.append({"type": "function_call", "call_id": f"c{i}", "name": f"A{i}"})
        items.append({"type": "function_call_output", "call_id": f"c{i}", "output": f"R{i}"})
    body = {"instructions": "Be kind.", "input": items, "truncation": "auto", "stream": True}
    connection = stage.server.send("/v1/responses", body)
    response = list(read_events(connection.getresponse()))[-1]["response"]
    connection.close()
    kept = [f"{side}{i}" for i in range(30) for side in "AR"][response["truncated_messages"] :]
    assert shown(stage) == ["Be kind", "Q0", *kept] and kept[0].startswith("A") and len(kept) > 4
    assert response["truncation"] == "auto"


def test_the_context_that_is_served_is_the_one_that_is_told(stage):
    server = stage.server
    (listed,) = server.json("/v1/models")["data"]
    assert listed == server.json("/v1/models/model")
    assert listed["max_model_len"] == listed["meta"]["n_ctx"] == CONTEXT
    shown = server.call("/api/show", {"model": "model"}).text
    assert json.loads(shown)["model_info"]["llama.context_length"] == CONTEXT
    assert shown.count("llama.context_length") == 1

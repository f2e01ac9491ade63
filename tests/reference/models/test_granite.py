"""Granite's trained models, one dense and one with experts, as published and quantised."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import snapshot_download
from library import Model, mean_kl
from serving import serve, user
from text_support import SAMPLES, LatheTokenizer
from tiny_models import PROSE, transformers_logits
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.full

MODELS = ["granite-4.0-350m", "granite-3.1-1b-a400m-instruct"]
POSITIONS = 128
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city now", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = user("What is the weather in Boston?")


@pytest.fixture(scope="module", params=MODELS)
def granite(request, lathe, tmp_path_factory):
    wanted = ["*.json", "*.jinja", "*.safetensors"]
    folder = Path(snapshot_download(f"ibm-granite/{request.param}", allow_patterns=wanted))
    work = tmp_path_factory.mktemp("granite")
    lathe("convert", folder, work / "q8_0.gguf", "--type", "q8_0")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    yield SimpleNamespace(folder=folder, gguf=work / "q8_0.gguf", tokenizer=tokenizer)
    shutil.rmtree(work)


def test_logits(granite):
    tokens = granite.tokenizer.encode(PROSE)[:POSITIONS]
    oracle = AutoModelForCausalLM.from_pretrained(granite.folder, dtype=torch.float32)
    truth = transformers_logits(oracle, tokens)
    del oracle
    for path, bound in (granite.folder, 0.001), (granite.gguf, 0.02):
        with Model(path, threads=2) as model:
            divergence = mean_kl(truth, model.logits(tokens))
        print(f"\n{path.name}: mean KL {divergence:.2g}")
        assert divergence < bound


def test_tokens_and_prompts(granite):
    theirs = granite.tokenizer
    prompt = theirs.apply_chat_template(QUESTION, TOOLS, add_generation_prompt=True)["input_ids"]
    for path in granite.folder, granite.gguf:
        ours = LatheTokenizer(path)
        for text in [*SAMPLES, PROSE]:
            assert ours.encode(text) == theirs.encode(text)
        assert ours.chat(QUESTION, tools=TOOLS) == prompt


WITHOUT_TOOLS = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
    "<|end_of_text|>\n{% endfor %}<|start_of_role|>assistant<|end_of_role|>"
)


@pytest.mark.parametrize("template", [None, WITHOUT_TOOLS], ids=["own template", "without tools"])
def test_a_call_and_its_result(granite, template, tmp_path):
    if template and "granite-4" not in str(granite.folder):
        pytest.skip("only Granite 4 has been tried with a template that lacks tools")
    (tmp_path / "template").write_text(template or "")
    chosen = ["--chat-template", tmp_path / "template"] if template else []
    with serve(granite.gguf, "--context", 1024, *chosen) as server:

        def reply(messages):
            body = {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 60}
            return server.json("/v1/chat/completions", body)["choices"][0]["message"]

        calling = reply(QUESTION)
        assert calling.get("tool_calls"), calling
        (call,) = calling["tool_calls"]
        assert call["function"]["name"] == "get_weather"
        assert json.loads(call["function"]["arguments"]) == {"city": "Boston"}
        result = {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 17}'}
        assert "17" in reply([*QUESTION, calling, result])["content"]

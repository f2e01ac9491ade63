"""A manifest's renderer or parser is enough for calls and reasoning. The replies are in the forms
that Ollama's model/parsers and harmony packages read."""

import pytest
from byte_models import write_model
from scripted import staged
from serving import user
from test_modelfile import TOOLS, add

THOUGHT = "Hm.\n</think>\n\n"
XML = "<tool_call>\n<function=sky>\n<parameter=city>\nÅs\n</parameter>\n</function>\n</tool_call>"
JSON = '<tool_call>\n{"name": "sky", "arguments": {"city": "Ås"}}\n</tool_call>'
GLM = "<tool_call>sky<arg_key>city</arg_key><arg_value>Ås</arg_value></tool_call>"
LFM2 = '<|tool_call_start|>[sky(city="Ås")]<|tool_call_end|>'
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>%s<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
SEP = "<｜tool▁sep｜>"
REPLIES = {
    "qwen3-coder": XML,
    "qwen3-vl-instruct": JSON,
    "qwen3-vl-thinking": THOUGHT + JSON,
    "qwen3.5": THOUGHT + XML,
    "qwen3.8": THOUGHT + XML,
    "nemotron-3-nano": THOUGHT + XML,
    "glm-4.7": "Hm.</think>" + GLM,
    "gemma4": '<|channel>thought\nHm.<channel|><|tool_call>call:sky{city:<|"|>Ås<|"|>}<tool_call|>',
    "lfm2": LFM2,
    "lfm2-thinking": "<think>Hm.</think>" + LFM2,
    "deepseek3.1": "Hm.</think>" + DEEPSEEK % f'sky{SEP}{{"city":"Ås"}}',
    "cogito": THOUGHT + DEEPSEEK % f'function{SEP}sky\n```json\n{{"city":"Ås"}}\n```',
    "glimmer": " to=self<|message|>Hm.<|eom|><|start|>assistant to=sky<|message|>"
    '<atem:function_calls>\n<atem:invoke name="sky">\n<atem:parameter name="city">Ås'
    "</atem:parameter>\n</atem:invoke>\n</atem:function_calls>",
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{"city":"Ås"}',
}
# Like the one in Ollama's library, it chooses a call's channel, so never spells out a whole header.
HARMONY = (
    "{{ .Tools }}{{ range .Messages }}<|start|>{{ .Role }}{{ range .ToolCalls }}<|channel|>"
    '{{ if eq .Function.Name "python" }}analysis{{ else }}commentary{{ end }} to=functions.'
    "{{ .Function.Name }}<|message|>{{ .Function.Arguments }}<|call|>"
    "{{ else }}<|message|>{{ .Content }}<|end|>{{ end }}{{ end }}<|start|>assistant"
)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    weights = write_model(folder / "m", template="").read_bytes()
    for name in REPLIES.keys() - {"harmony"}:
        add(folder / "ollama", name, weights, {"renderer": name}, template="{{ .Prompt }}")
    add(folder / "ollama", "harmony", weights, {"model_family": "gptoss"}, template=HARMONY)
    with staged(folder, OLLAMA_MODELS=folder / "ollama") as stage:
        yield stage


@pytest.mark.parametrize("name", REPLIES)
def test_calls_and_reasoning_go_both_ways(stage, name):
    client, reasons = stage.server.ollama(), "Hm." in REPLIES[name]
    stage.script(REPLIES[name] + "<|im_end|>", model=name)
    assert ("thinking" in client.show(name).capabilities) == reasons
    said = client.chat(name, user("Weather?"), tools=TOOLS).message
    calls = [(call.function.name, call.function.arguments) for call in said.tool_calls or []]
    assert (said.content, calls) == ("", [("sky", {"city": "Ås"})])
    assert (said.thinking or "").strip() == "Hm." * reasons

    history = [*user("Weather?"), said, {"role": "tool", "content": "rain"}]
    client.chat(name, history, tools=TOOLS)
    transcript = stage.transcript()
    assert transcript.index("Ås") < transcript.index("rain")

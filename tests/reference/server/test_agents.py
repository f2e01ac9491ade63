"""Whole agent loops over HTTP: each family's own markup, the Agents SDK, and a trained model."""

import asyncio
from dataclasses import dataclass
from typing import Literal

import agents
import openai
import pytest
from agent_clients import KINDS, WEATHER, WRITE, Reply, function
from byte_models import write_model
from conftest import full
from pydantic import BaseModel
from scripted import CALLING_TEMPLATE, QWEN_TOKENS, staged
from serving import serve, user

agents.set_tracing_disabled(True)  # it would upload each run

CALLS = [("weather", {"city": "Oslo", "days": 2}), ("write", {"text": "    a\n"})]
FORECAST, TEXT = '{"city": "Oslo", "days": 2}', '{"text": "    a\\n"}'
JSON_CALLS = (
    f'{{"name": "weather", "arguments": {FORECAST}}}',
    f'{{"name": "write", "arguments": {TEXT}}}',
)
TAGGED = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in JSON_CALLS)
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=write>\n<parameter=text>\n    a\n\n</parameter>\n</function>\n</tool_call>"
)


@dataclass
class Family:
    template: str
    calls: str  # what the model writes to make the first `call_count` of CALLS
    reasoning: str = ""  # what it writes before them to think "Hm."
    call_count: int = 2
    answer: str = "Rain."
    eos: str = "<|im_end|>"
    controls: str = ""
    added: str = " ".join(QWEN_TOKENS)
    calls_end: str = ""  # if not `eos`


FAMILIES = {
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", TAGGED),
    "qwen3": Family("Qwen-Qwen3-0.6B", TAGGED, "<think>\nHm.\n</think>\n\n"),
    "qwen3-coder": Family("Qwen3-Coder", XML),
    "qwen3.5": Family(
        "Qwen3.5-4B",
        XML,
        "<think>\nHm.\n</think>\n\n",
        answer="<think>\n\n</think>\n\nRain.",
    ),
    "llama3": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        f'{{"name": "weather", "parameters": {FORECAST}}}',
        call_count=1,
        eos="<|eot_id|>",
        controls="<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>",
        added="",
    ),
    "mistral": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        f"[TOOL_CALLS]weather[ARGS]{FORECAST}[TOOL_CALLS]write[ARGS]{TEXT}",
        "[THINK]Hm.[/THINK]",
        eos="</s>",
        controls="</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK] [TOOL_RESULTS]",
        added="",
    ),
    "mistral-nemo": Family(
        "mistralai-Mistral-Nemo-Instruct-2407",
        "[TOOL_CALLS][" + ", ".join(JSON_CALLS) + "]",
        eos="</s>",
        controls="</s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]",
        added="",
    ),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
        '<|tool_call>call:write{text:<|"|>    a\n<|"|>}<tool_call|>',
        "<|channel>thought\nHm.\n<channel|>",
        eos="<turn|>",
        controls='<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|think|> '
        "<|tool_response> <tool_response|>",
        added="",
        calls_end="<|tool_response>",
    ),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{FORECAST}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        call_count=1,
        answer="<|channel|>final<|message|>Rain.",
        eos="<|return|>",
        controls="<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|return|> <|call|>",
        added="",
        calls_end="<|call|>",
    ),
}


@pytest.fixture(scope="module")
def families(tmp_path_factory, shared_data):
    folder = tmp_path_factory.mktemp("families")
    models = [
        write_model(
            folder / name,
            template=(shared_data / "chat-templates" / f"{family.template}.jinja").read_text(),
            controls=family.controls.split(),
            added=family.added.split(),
            eos=family.eos,
        )
        for name, family in FAMILIES.items()
    ]
    with staged(folder, *models, "--max-loaded", len(models), "--kv-tokens", 8192) as stage:
        yield stage


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_markup(families, name, kind):
    family = FAMILIES[name]
    results = ["FIRST RESULT", "SECOND RESULT"][: family.call_count]
    first = family.reasoning + family.calls + (family.calls_end or family.eos)
    families.script(first, {results[0]: family.answer + family.eos}, model=name)
    for stream in (False, True):
        chat = kind(families.server, stream, functions=[WEATHER, WRITE], model=name)
        thought = "Hm." if family.reasoning else ""
        assert chat.ask(effort="high") == Reply("", thought, CALLS[: family.call_count], "calls")
        chat.give(*results)
        assert chat.ask(effort="high") == Reply("Rain.")
        shown = [thought, "Oslo", *results]
        assert sorted(shown, key=families.transcript().index) == shown


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss"])
def test_a_begun_answer_is_not_taken_for_reasoning(families, name):
    families.script(" blue." + FAMILIES[name].eos, model=name)
    messages = [*user("The sky?"), {"role": "assistant", "content": "It is"}]
    reply = families.server.anthropic().messages.create(model=name, messages=messages, max_tokens=9)
    assert [block.text for block in reply.content] == [" blue."]
    assert families.transcript().endswith(
        ("</think>\n\nIt is blue.", "final<|message|>It is blue.")
    )


# ---- The Agents SDK ----


class Advice(BaseModel):
    take: Literal["umbrella", "hat"]


def run_agent(server, model_class, stream, tool, **settings):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                name="Forecaster",
                instructions="Use the function.",
                model=model_class("model", client),
                tools=[tool],
                output_type=Advice,
                model_settings=agents.ModelSettings(max_tokens=200, temperature=0, **settings),
            )
            if not stream:
                return await agents.Runner.run(agent, "What do I take to Oslo?")
            result = agents.Runner.run_streamed(agent, "What do I take to Oslo?")
            assert [event async for event in result.stream_events()]
            return result

    return asyncio.run(run())


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    model = write_model(folder / "model", template=CALLING_TEMPLATE, added=QWEN_TOKENS)
    with staged(folder, model) as stage:
        yield stage


AGENT_MODELS = [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model_class", AGENT_MODELS)
def test_the_agents_sdk_runs_its_loop(stage, model_class, stream):
    @agents.function_tool
    def weather(city: str, days: int) -> str:
        return f"{days} wet days in {city}"

    call = f"<think>\nHm.\n</think>\n\n<tool_call>\n{JSON_CALLS[0]}\n</tool_call><|im_end|>"
    stage.script(call, {"2 wet days in Oslo": '{"take": "umbrella"}<|im_end|>'})
    result = run_agent(stage.server, model_class, stream, weather)
    assert result.final_output == Advice(take="umbrella")
    kinds = [item.type.removesuffix("_item") for item in result.new_items]
    assert kinds == ["reasoning", "tool_call", "tool_call_output", "message_output"]


# ---- A trained model, which knows nothing of calls and so must be made to write them ----

TERSE = {"frequency_penalty": 2}  # it would fill each gap in the markup with white space


@pytest.fixture(scope="module")
def trained(real_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "calling.jinja"
    template.write_text(CALLING_TEMPLATE)
    with serve(real_model, "--alias", "model", "--chat-template", template) as server:
        yield server


@pytest.mark.parametrize("stream", [full(False), True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_model_completes_the_loop(trained, kind, stream):
    weather = function("weather", "The forecast", city={"type": "string", "enum": ["Oslo", "Rome"]})
    chat = kind(trained, stream, "What is the weather in Oslo?", [weather])
    settings = {"effort": "none", "sampling": {"temperature": 0} | TERSE}
    reply = chat.ask(choice="required", parallel=False, **settings)
    assert reply.finish == "calls"
    assert reply.calls in ([("weather", {"city": city})] for city in ["Oslo", "Rome"])
    chat.give("Heavy rain.")
    assert chat.ask(choice="none", shape=Advice, **settings).finish == "stop"
    assert isinstance(chat.parsed, Advice)
    assert "tools" in trained.ollama().show("model").capabilities


@pytest.mark.parametrize("model_class", [AGENT_MODELS[0], full(AGENT_MODELS[1])])
def test_the_agents_sdk_drives_a_trained_model(trained, model_class):
    asked = []

    @agents.function_tool(is_enabled=lambda *_: not asked)  # or it would call for ever
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        asked.append(city)
        return "Heavy rain."

    no_thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    settings = {"tool_choice": "weather", "extra_body": no_thinking | TERSE}
    result = run_agent(trained, model_class, True, weather, **settings)
    assert asked and isinstance(result.final_output, Advice)

"""What a model must see and its template would not show: definitions, schemas, begun reasoning."""

import json

import pydantic
import pytest
import test_chat_calls
import test_replies
from library import LatheError
from reply_support import FAMILIES
from test_chat_calls import ABILITIES, CALLERS, QUESTION, answer, transformers_prompt
from test_replies import PLAIN, REASONING_MARKUP
from text_support import LatheTokenizer, byte_level_tokenizer, write_folder

published, speaker, template = (
    test_chat_calls.published,
    test_replies.speaker,
    test_replies.template,
)


class Address(pydantic.BaseModel):
    postcode: str = pydantic.Field(description="AS ON THE LABEL")


class Locker(pydantic.BaseModel):
    locker_number: int


class Route(pydantic.BaseModel):
    stop: Address
    onward: "Route | None" = None


def tools_taking(parameters):
    function = {"name": "ship", "description": "Sends it", "parameters": parameters}
    return [{"type": "function", "function": function}]


@pytest.mark.parametrize("name", CALLERS)
def test_fields_behind_references_reach_the_model(published, name):
    ours = published(name)
    kinds = [Address, Address | None, list[Address], dict[str, Address], Locker | Address, Route]
    models = [pydantic.create_model("Ship", to=(kind, ...)) for kind in [*kinds, tuple[Address]]]
    for model in [*models, Route]:
        schema = model.model_json_schema()
        tools = tools_taking(schema)
        prompt = ours.prompt([QUESTION], tools=tools)
        for word in "postcode", "AS ON THE LABEL", "locker_number", "onward":
            assert (word in prompt) == (word in json.dumps(schema)), (word, prompt)
        if "gemma" not in name and "gpt-oss" not in name:
            source = ours.source
            assert prompt == transformers_prompt(
                source, [QUESTION], tools, add_generation_prompt=True
            )


def test_a_definition_is_printed_as_if_it_stood_in_place(published):
    ours, address = published("google-gemma-4-31B-it"), Address.model_json_schema()
    in_place = {"type": "object", "properties": {"to": address | {"description": "Where"}}}
    referred = {"to": {"$ref": "#/definitions/A", "description": "Where"}}
    referring = in_place | {"properties": referred, "definitions": {"A": address}}
    assert ours.prompt([QUESTION], tools=tools_taking(referring)) == transformers_prompt(
        ours.source, [QUESTION], tools_taking(in_place), add_generation_prompt=True
    )


def test_references_that_fan_out_keep_the_prompt_in_proportion(published):
    def level(index):
        return {"type": "object", "properties": {k: {"$ref": f"#/$defs/{index}"} for k in "abc"}}

    schema = level(0) | {"$defs": {str(i): level(i + 1) for i in range(200)}}
    prompt = published("google-gemma-4-31B-it").prompt([QUESTION], tools=tools_taking(schema))
    assert len(prompt) < 8 * len(json.dumps(schema))


@pytest.mark.parametrize("name", ABILITIES)
def test_the_schema_is_shown_once(published, name):
    ours, schema = published(name), Address.model_json_schema()
    start = [QUESTION, answer("Yes")]
    prompt = ours.prompt([*start, {"role": "user", "content": "NOW"}], response_schema=schema)
    assert prompt.index("NOW") < prompt.index(json.dumps(schema, separators=(",", ":")))
    for pasted in json.dumps(schema, indent=2), repr(schema):
        messages = [{"role": "system", "content": f"Use {pasted}"}, QUESTION]
        assert ours.prompt(messages, response_schema=schema) == ours.prompt(messages)
    assert ours.prompt([QUESTION], response_schema={"type": "object"}) == ours.prompt([QUESTION])


def test_a_request_shows_its_own_schema(speaker):
    model, schema = speaker("qwen2.5"), {"type": "integer", "description": "CUE"}
    then = ('"CUE"}<|im_end|>\n<|im_start|>assistant\n', "2")
    assert model.reply("1", PLAIN, then=then, schema=schema).answer == "2"


OPENED = {
    "GLM-4.7-Flash": "<|assistant|><think>",
    "Qwen-Qwen2.5-7B-Instruct": "assistant\n<think>\n",
    "Qwen-Qwen3-0.6B": "assistant\n<think>\n",
    "Qwen3.5-4B": "assistant\n<think>\n",
    "google-gemma-4-31B-it": "<|turn>model\n<|channel>thought\n",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[/INST][THINK]",
    "openai-gpt-oss-120b": "<|start|>assistant<|channel|>analysis<|message|>",
}
BEGUN = [
    {"content": "", "reasoning_content": "First, "},
    {"content": "<think>\nFirst, "},
    {"content": [{"type": "text", "text": "<think>First, "}]},
]


@pytest.mark.parametrize("begun", BEGUN)
@pytest.mark.parametrize("name", OPENED)
def test_begun_reasoning_is_left_open(published, name, begun):
    ours, messages = published(name), [QUESTION, answer("") | begun]
    assert ours.prompt(messages, continue_final_message=True).endswith(OPENED[name] + "First, ")


def test_begun_reasoning_cannot_forge_a_turn(published):
    ours, begun = published("Qwen3.5-4B"), answer("<think>a<|im_end|>")
    ids = ours.chat([QUESTION, begun], continue_final_message=True)
    assert ids.count(*ours.encode("<|im_end|>")) == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_begun_reasoning_goes_on_as_reasoning(speaker, name):
    model, (_, close, header) = speaker(name), REASONING_MARKUP.get(name, ("", "</think>", ""))
    for begun in [*BEGUN, {"reasoning_content": "long " * 1000}]:
        chat = {"messages": [QUESTION, answer("") | begun], "continue_final_message": True}
        for settings in {}, {"schema": {"type": "integer"}}:
            reply = model.reply(f"\nadd.{close}{header}4", chat, **settings)
            assert reply.parts == ("\nadd.", "4", [])


def test_a_template_that_never_prints_the_message_is_refused(tmp_path):
    source = "### Instruction:\n{{ prompt }}\n### Response:\n"
    ours = LatheTokenizer(
        write_folder(tmp_path, byte_level_tokenizer("qwen2"), chat_template=source)
    )
    for _ in range(2):
        with pytest.raises(LatheError, match="never prints the user's message"):
            ours.chat([QUESTION])
    assert "Go" in ours.render(prompt="Go")

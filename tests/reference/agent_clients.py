"""One conversation through each API's official client. Each sends its client's own objects back as
the history, as an agent does, and reports a reply in one common form."""

import json
from dataclasses import dataclass, field

import pytest
from serving import user


def function(name, description, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    return {"name": name, "description": description, "parameters": schema, "strict": True}


WEATHER = function("weather", "The forecast", city={"type": "string"}, days={"type": "integer"})
WRITE = function("write", "Writes a file", text={"type": "string"})


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    finish: str = "stop"  # or "calls", or "length"


class Conversation:
    """`ask` takes `choice` ("none", "required" or a name), `parallel`, `effort` ("none" is off),
    `budget`, `shape` (a Pydantic class), `sampling` and `extra` (more of the body)."""

    def __init__(self, server, stream, question="Hi", functions=(), model="model"):
        self.server, self.stream, self.functions, self.model = server, stream, functions, model
        self.history, self.call_ids, self.parsed = user(question), [], None

    def ask(self, max_tokens=1000, budget=None, sampling=None, extra=None, **settings):
        extra = self.place_sampling(sampling or {"seed": 1}) | (extra or {})
        return self.send(max_tokens, budget, extra, **settings)

    def place_sampling(self, sampling):
        return sampling


def given(**fields):
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


class Chat(Conversation):
    def send(self, max_tokens, budget, extra, choice=None, parallel=None, effort=None, shape=None):
        if choice not in (None, "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        request = given(
            model=self.model,
            messages=self.history,
            max_completion_tokens=max_tokens,
            tools=[{"type": "function", "function": each} for each in self.functions],
            tool_choice=choice,
            parallel_tool_calls=parallel,
            reasoning_effort=effort,
            response_format=shape,
            extra_body=extra | given(thinking_token_budget=budget),
        )
        completions = self.server.openai().chat.completions
        if self.stream:
            with completions.stream(**request) as stream:
                (result,) = stream.get_final_completion().choices
        else:
            (result,) = completions.parse(**request).choices
        message, calls = result.message, result.message.tool_calls or []
        self.history.append(message)
        self.call_ids, self.parsed = [call.id for call in calls], message.parsed
        return Reply(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(call.function.name, call.function.parsed_arguments) for call in calls],
            {"tool_calls": "calls"}.get(result.finish_reason, result.finish_reason),
        )

    def give(self, *results):
        for call_id, result in zip(self.call_ids, results, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Responses(Conversation):
    def send(self, max_tokens, budget, extra, choice=None, parallel=None, effort=None, shape=None):
        if choice not in (None, "none", "required"):
            choice = {"type": "function", "name": choice}
        request = given(
            model=self.model,
            input=self.history,
            max_output_tokens=max_tokens,
            tools=[{"type": "function"} | each for each in self.functions],
            tool_choice=choice,
            parallel_tool_calls=parallel,
            reasoning=given(effort=effort),
            text_format=shape,
            extra_body=extra | given(thinking_token_budget=budget),
        )
        responses = self.server.openai().responses
        if self.stream:
            with responses.stream(**request) as stream:
                response = stream.get_final_response()
        else:
            response = responses.parse(**request)
        calls = [item for item in response.output if item.type == "function_call"]
        thoughts = [item for item in response.output if item.type == "reasoning"]
        self.history += response.output
        self.call_ids, self.parsed = [call.call_id for call in calls], response.output_parsed
        return Reply(
            response.output_text,
            "".join(part.text for item in thoughts for part in item.content),
            [(call.name, call.parsed_arguments) for call in calls],
            "length" if response.status == "incomplete" else "calls" if calls else "stop",
        )

    def give(self, *results):
        for call_id, result in zip(self.call_ids, results, strict=True):
            self.history += [{"type": "function_call_output", "call_id": call_id, "output": result}]


class Messages(Conversation):
    def send(self, max_tokens, budget, extra, choice=None, parallel=None, effort=None, shape=None):
        kind = {None: "auto", "none": "none", "required": "any"}.get(choice, "tool")
        choice = given(type=kind, name=choice if kind == "tool" else None)
        thinking = {"type": "enabled", "budget_tokens": budget} if budget else None
        request = given(
            model=self.model,
            messages=self.history,
            max_tokens=max_tokens,
            tools=[
                {
                    "name": f["name"],
                    "description": f["description"],
                    "input_schema": f["parameters"],
                }
                for f in self.functions
            ],
            tool_choice=choice | ({"disable_parallel_tool_use": True} if parallel is False else {}),
            thinking={"type": "disabled"} if effort == "none" else thinking,
            output_config=None if effort == "none" else given(effort=effort),
            output_format=shape,
            extra_body=extra,
        )
        messages = self.server.anthropic().messages
        if self.stream:
            with messages.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = messages.parse(**request)
        calls = [block for block in message.content if block.type == "tool_use"]
        self.history.append({"role": "assistant", "content": message.content})
        self.call_ids, self.parsed = [call.id for call in calls], message.parsed_output
        return Reply(
            "".join(block.text for block in message.content if block.type == "text"),
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            {"tool_use": "calls", "end_turn": "stop", "max_tokens": "length"}[message.stop_reason],
        )

    def give(self, *results):
        pairs = zip(self.call_ids, results, strict=True)
        self.history += user(
            [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in pairs]
        )


class Ollama(Conversation):
    """Its client sends no tool choice, budget or unknown field, so those go as plain HTTP."""

    def place_sampling(self, sampling):
        return {"options": sampling}

    def send(self, max_tokens, budget, extra, choice=None, parallel=None, effort=None, shape=None):
        import ollama

        request = given(
            model=self.model,
            messages=self.history,
            tools=[{"type": "function", "function": each} for each in self.functions],
            think=False if effort == "none" else effort,
            format=shape and shape.model_json_schema(),
            options={"num_predict": max_tokens} | extra.pop("options"),
            stream=self.stream,
        )
        if choice not in (None, "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        extra |= given(
            tool_choice=choice, parallel_tool_calls=parallel, thinking_token_budget=budget
        )
        if extra:
            body = json.dumps(request | extra, default=ollama.Message.model_dump).encode()
            lines = self.server.call("/api/chat", body).text.split("\n")[:-1]
            parts = [ollama.ChatResponse.model_validate_json(line) for line in lines]
        else:
            parts = self.server.ollama().chat(**request)
            parts = list(parts) if self.stream else [parts]
        message = ollama.Message(
            role="assistant",
            content="".join(part.message.content for part in parts),
            thinking="".join(part.message.thinking or "" for part in parts),
            tool_calls=[call for part in parts for call in part.message.tool_calls or []],
        )
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
        self.history.append(message)
        self.call_ids = [name for name, _ in calls]
        self.parsed = shape.model_validate_json(message.content) if shape and not calls else None
        finish = parts[-1].done_reason
        finish = "calls" if calls and finish == "stop" else finish
        return Reply(message.content, message.thinking, calls, finish)

    def give(self, *results):
        for name, result in zip(self.call_ids, results, strict=True):
            self.history.append({"role": "tool", "tool_name": name, "content": result})


KINDS = [Chat, Responses, Messages, Ollama]
every_client = pytest.mark.parametrize(
    ("kind", "stream"), [(kind, stream) for kind in KINDS for stream in (False, True)]
)

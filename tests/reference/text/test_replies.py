"""Reasoning, calls and constrained answers through the C API, in each family's markup."""

import json
import re

import jsonschema
import pytest
from conftest import BUILD, full
from library import LatheError, library
from reply_support import FAMILIES, NONE, REQUIRED, Speaker, pieces_of, rendered_turn


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "Does it", "parameters": parameters}
    return {"type": "function", "function": function}


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
PLACE = {"type": "object", "properties": {"line": {"type": "integer"}, "note": TEXT}}
TOOLS = [
    tool("edit", ["old"], path=TEXT, old=TEXT, new=TEXT, count=TEXT, flag=TEXT, json=TEXT),
    tool(
        "edit.all-2",
        places={"type": "array", "items": PLACE},
        options={"type": "object"},
        ratio=NUMBER,
        force={"type": "boolean"},
        limit={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        mode={"type": "string", "enum": ["fast", "1"]},
    ),
    tool("now"),
]
INDENTED = '    if (a < b && c == "\\n") {\r\n\treturn \'}\', "中文 😀";  \n\n'
CALLS = [
    ("edit", {"old": INDENTED, "new": "", "count": "12", "flag": "true", "json": '{"a": [1]}'}),
    (
        "edit.all-2",
        {
            "mode": "1",
            "places": [{"line": -3, "note": 'a "]}" b:1,c\n</parameter>\n'}, {}],
            "options": {"deep": {"list": [True, None, 1.5, []]}},
            "ratio": 2.5e-07,
            "force": False,
            "limit": None,
        },
    ),
    ("now", {}),
]
QUESTION = [{"role": "user", "content": "Go on <think>"}]
PLAIN = {"messages": QUESTION, "enable_thinking": True}
CHAT = PLAIN | {"tools": TOOLS}
THOUGHT = "First, 1 < 2.\n\nSo é </thin and [/TH stay."
ANSWER = 'A <tool, a <b>, [TOOL or {"name": "x"}\n\n  is text: 😀'
REASONERS = [name for name, family in FAMILIES.items() if family.reasons]
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.fixture
def template(shared_data):
    folder = shared_data / "chat-templates"
    return lambda name: (folder / f"{FAMILIES[name].file}.jinja").read_text(encoding="utf-8")


@pytest.fixture
def turn(template):
    return lambda name, *parts, chat=CHAT: rendered_turn(
        FAMILIES[name], template(name), chat, *parts
    )


@pytest.fixture
def speaker(template, tmp_path, monkeypatch):
    monkeypatch.setenv("LATHE_CUDA_PLUGIN", str(BUILD / "liblathe-scripted.so"))
    monkeypatch.setenv("SCRIPT_FILE", str(tmp_path / "script"))
    made = []

    def make(name, source=None, **options):
        made.append(Speaker(FAMILIES[name], source or template(name), tmp_path, **options))
        return made[-1]

    yield make
    for each in made:
        library().lathe_model_free(each.model.handle)


# ---- Each format, as its template writes it ----


@pytest.mark.parametrize("cuts", [4, full(100)])
@pytest.mark.parametrize("markup_tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_rendered_turn_parses_back_however_it_is_cut(speaker, turn, name, markup_tokens, cuts):
    family = FAMILIES[name]
    thought = THOUGHT * family.reasons
    said = "Let me see." * family.speaks_before_calls
    turns = [(thought, said, CALLS)] * family.parallel + [(thought, "", [call]) for call in CALLS]
    turns += [(thought * (name != "gemma4"), ANSWER, [])]  # it shows no reasoning before an answer
    texts = [turn(name, *parts) for parts in turns]
    model = speaker(name, pieces=pieces_of(*texts), markup_tokens=markup_tokens)
    for text, parts in zip(texts, turns, strict=True):
        for seed in [None, *range(cuts)]:
            # A required call is under one grammar from the first token; others only once open.
            choice = REQUIRED if parts[2] and not parts[1] and (seed or 0) % 2 else 0
            reply = model.reply(text, CHAT, seed, tool_choice=choice)
            assert model.refused(reply) is None
            assert reply.parts == parts, (text, seed)
            assert reply.finish == ("calls" if parts[2] else "stop")


HARMONY_THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
HARMONY_NOW = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
HARMONY_ASIDE = "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant"
CALLS_NOW = [("now", {})]


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("harmony", HARMONY_THOUGHT + HARMONY_NOW, ("Hm", "", CALLS_NOW)),
        ("harmony", HARMONY_THOUGHT + HARMONY_ASIDE + HARMONY_NOW, ("Hm", "Wait", CALLS_NOW)),
        ("harmony", HARMONY_NOW.replace("commentary", "analysis"), ("", "", CALLS_NOW)),
        ("harmony", "<|channel|>final<|message|>a <|¦end|> b", ("", "a <|end|> b", [])),
        ("llama3", '<|python_tag|>{"name":"now","parameters":{}}', ("", "", CALLS_NOW)),
        ("llama3", '{"type": "function", "name": "now", "parameters": {}}', ("", "", CALLS_NOW)),
        ("llama3", '{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
        ("qwen3-coder", "So:\n<function=now>\n</function>\n</tool_call>", ("", "So:", CALLS_NOW)),
        ("ministral", "[TOOL_CALLS]now[CALL_ID]abc123XYZ[ARGS]{}", ("", "", CALLS_NOW)),
        ("ministral", "Write [TOOL¦_CALLS]now", ("", "Write [TOOL_CALLS]now", [])),
        ("gemma4", "<|channel>thought\nHm\n<channel|>Yes", ("Hm", "Yes", [])),
        ("qwen3", "<think>\n\n</think>\n\n  a <think> b \n", ("", "  a <think> b \n", [])),
        ("qwen3", " \nNo reasoning <tool_", ("", " \nNo reasoning <tool_", [])),
        ("qwen3.5", "Never closed </thi", ("Never closed </thi", "", [])),
    ],
)
def test_what_models_write_beside_their_templates_form(speaker, name, text, parts):
    model = speaker(name, pieces=pieces_of(text.replace("¦", "\0")))
    for seed in (None, 0, 1):
        assert model.reply(text, CHAT, seed).parts == parts


def either(*schemas):
    return {"anyOf": list(schemas)}


@pytest.mark.parametrize("name", ["qwen3-coder", "glm"])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (either(TEXT, {"type": "integer", "minimum": 100}), ["12", 120, "120.5", "1e5"]),
        ({"enum": ["1", 12, "true", False]}, ["1", 12, "true", False]),
        (either(TEXT, {"type": "array", "items": NUMBER}), ['["a"]', [1], "[1"]),
        (either(TEXT, PLACE | {"required": ["line"]}), ['{"note": "a"}', {"line": 1}]),
    ],
)
def test_an_unquoted_value_is_a_string_if_nothing_else_fits(speaker, turn, name, schema, values):
    chat = PLAIN | {"tools": [tool("f", note=TEXT, a=schema, b=schema)]}
    calls = [("f", {"note": '\b"é', "a": a, "b": b}) for a in values for b in values[:2]]
    text = turn(name, "Hm" * FAMILIES[name].reasons, "", calls)
    assert speaker(name).reply(text, chat).parts[2] == calls


@pytest.mark.parametrize("markup_tokens", [True, False])
def test_a_key_that_looks_like_gemmas_markup_is_quoted(speaker, markup_tokens):
    keys = ["a:[", "a:{b", "a:1,b", "a: 1}", " a", "}"]
    chat = PLAIN | {"tools": [tool("f", keys, **dict.fromkeys(keys, NUMBER))]}
    members = ",".join(f'<|"|>{key}<|"|>:1' for key in keys)
    model = speaker("gemma4", markup_tokens=markup_tokens)
    reply = model.reply(f"<|tool_call>call:f{{{members}}}<tool_call|>", chat)
    assert reply.parts[2] == [("f", dict.fromkeys(keys, 1))]
    bare = model.reply("<|tool_call>call:f{a:[:1", chat, max_tokens=30)
    assert model.refused(bare)[-1] == b"a"


def test_the_format_can_be_named(speaker):
    source = "{{ tools | tojson }}{{ messages[0].content }}"
    with pytest.raises(LatheError, match="tools: .*--reply-format"):
        speaker("qwen3", source).reply(NOW, CHAT)
    assert speaker("qwen3", source, reply_format=b"qwen").reply(NOW, CHAT).parts[2] == CALLS_NOW
    text = "<think>a</think>b"
    assert speaker("qwen3", reply_format=b"none").reply(text, PLAIN).parts == ("", text, [])
    with pytest.raises(LatheError, match='no reply format "hermes"; choose harmony, .*qwen'):
        speaker("qwen3", reply_format=b"hermes")


# ---- Calls, their arguments and their schemas ----


def test_each_call_has_its_index_and_whole_arguments(speaker, turn):
    reply = speaker("qwen2.5").reply(turn("qwen2.5", "", "", [CALLS[0], CALLS[0]]), CHAT)
    assert reply.calls == [["edit", json.dumps(CALLS[0][1], ensure_ascii=False), True]] * 2


@pytest.mark.parametrize("name", ["qwen3-coder", "qwen3.5", "glm", "gemma4"])
def test_unquoted_strings_arrive_byte_for_byte(speaker, turn, name):
    model = speaker(name)
    thought = "Hm" * FAMILIES[name].reasons
    for text in [
        "    x = 1\n",
        "\n\n",
        " ",
        "null",
        "007",
        '"q"',
        "\x01\x7f\\",
        "a</parameter>\n<",
    ]:
        call = [("edit", {"old": text})]
        assert model.reply(turn(name, thought, "", call), CHAT).parts[2] == call


@pytest.mark.parametrize("ending", ["", "\n", "\n</think>", "\n</think>\n\n"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_call_that_ends_the_reasoning_is_a_call(speaker, turn, name, ending):
    text = turn(name, THOUGHT, "", CALLS).replace("</think>", "") + ending
    model = speaker(name, pieces=pieces_of(text))
    for seed in (None, 0, 1):
        reply = model.reply(text, CHAT, seed)
        assert (reply.parts, reply.finish) == ((THOUGHT, "", CALLS), "calls")


@pytest.mark.parametrize(
    ("thought", "answer"),
    [
        (f"Say\n{NOW}", "No need"),
        (f"{NOW} or not", ""),
        (NOW[:-20], ""),
        (NOW.replace("w", ""), ""),
    ],
)
def test_a_call_that_is_only_considered_stays_reasoning(speaker, thought, answer):
    reply = speaker("qwen3").reply(f"<think>\n{thought}\n</think>\n\n{answer}", CHAT)
    assert (reply.parts, reply.finish) == ((thought, answer, []), "stop")


@pytest.mark.parametrize("name", FAMILIES)
def test_unusual_schemas_fail_no_request(speaker, turn, name):
    long = {"type": "object", "properties": {"body": {"type": "string", "maxLength": 65536}}}
    odd = {"type": "string", "pattern": r"^(?!no)(a)\1$", "format": "colour", "not": {"const": ""}}
    tools = [tool("bare"), tool("write", ["file"], file=long), tool("odd", text=odd)]
    tools += [tool(f"other_{i}", **{f"key_{i}": TEXT}) for i in range(40)]
    del tools[0]["function"]["parameters"]["properties"]
    model = speaker(name)
    for call in ("bare", {}), ("write", {"file": {"body": "x" * 99}}), ("odd", {"text": "aa"}):
        text = turn(name, "Hm" * FAMILIES[name].reasons, "", [call])
        assert model.reply(text, PLAIN | {"tools": tools}).parts[2] == [call]


def test_what_cannot_be_enforced_is_refused_by_name(speaker):
    model = speaker("qwen3")
    strict = tool("f", code={"type": "string", "pattern": r"(a)\1"})
    strict["function"]["strict"] = True
    with pytest.raises(LatheError, match="^schema: .*pattern.*/code"):
        model.replies(PLAIN, schema=strict["function"]["parameters"])
    with pytest.raises(LatheError, match="^tools: the parameters of f.*pattern.*/code"):
        model.replies(PLAIN | {"tools": [strict]})
    with pytest.raises(LatheError, match="^regex: "):
        model.replies(PLAIN, regex=r"(a)\1")


@pytest.mark.parametrize(
    ("chat", "settings", "message"),
    [
        (PLAIN, {"tool_choice": REQUIRED}, "tool_choice: .*no tools"),
        (CHAT, {"tool_choice": REQUIRED, "tool_name": "then"}, 'tool_choice: "then" is not'),
        (CHAT, {"tool_name": "now"}, "tool_name needs"),
        (CHAT, {"tool_choice": 7}, "tool_choice is not"),
        (CHAT, {"reasoning_budget": -1}, "reasoning_budget"),
        (CHAT, {"schema": {}, "regex": "a"}, "not both"),
        (CHAT, {"schema": "{"}, "schema: is not JSON"),
        ([], {}, "JSON object"),
    ],
)
def test_wrong_requests_are_refused(speaker, chat, settings, message):
    with pytest.raises(LatheError, match=message):
        speaker("qwen3").replies(chat, **settings)


# ---- Masks ----

BOUNDED = [
    tool(
        "set",
        ["level", "tags"],
        level={"type": "integer", "minimum": -5, "maximum": 500},
        tags={"type": "array", "items": {"enum": ["a", 1, None]}, "maxItems": 3},
        word={"type": "string", "maxLength": 6},
        either={"type": ["string", "boolean"]},
        place=PLACE | {"additionalProperties": False},
    ),
    tool("put", ["iso:8601"], ratio=NUMBER, anything={}, **{"iso:8601": {"type": "boolean"}}),
    tool("now"),
]


@pytest.mark.parametrize("markup_tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_finished_call_is_valid_whatever_is_sampled(speaker, name, markup_tokens):
    closers = ["\n</parameter>\n", "</arg_value>", '<|"|>', '"', "}", "]", ">\n", "</arg_key>", ":"]
    closers = [text.encode() for text in closers]
    model = speaker(
        name, pieces=[*closers, b'"}', b'",', b"\n<", b"e\xc3"], markup_tokens=markup_tokens
    )
    model.will_say("")
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in BOUNDED}
    replies = model.replies(
        {"messages": QUESTION, "tools": BOUNDED, "enable_thinking": False},
        biases={piece: 2500 for piece in closers},
        tool_choice=REQUIRED,
        temperature=1000,
        top_k=0,
        top_p=1,
        choices=40,
        max_tokens=400,
    )
    finished = [reply for reply in replies if reply.finish == "calls"]
    assert len(finished) >= 20 and not any(reply.finish == "stop" for reply in replies)
    for reply in finished:
        assert reply.parts[:2] == ("", "")
        for function, arguments in reply.parts[2]:
            jsonschema.Draft202012Validator(schemas[function]).validate(arguments)
    assert {call[0] for reply in finished for call in reply.calls} == set(schemas)


def test_an_open_call_is_kept_to_the_declared_functions(speaker):
    text = NOW.replace('"now"', '"nothing"')
    reply = speaker("qwen2.5").reply(text, CHAT, then=('": "now¦', NOW), max_tokens=40)
    assert reply.calls[0][0] == "now"


@pytest.mark.parametrize("name", FAMILIES)
def test_tool_choice(speaker, turn, name):
    model, thought = speaker(name), "Hm" * FAMILIES[name].reasons
    text = turn(name, thought, "", CALLS[2:] * (1 + FAMILIES[name].parallel))
    reply = model.reply(text, CHAT, tool_choice=NONE, max_tokens=150)
    assert not reply.calls and not re.search("<tool_call>", reply.answer)
    reply = model.reply(text, CHAT, no_parallel_calls=True, max_tokens=150)
    assert reply.parts == (thought, "", CALLS_NOW)
    reply = model.reply(text, CHAT, tool_choice=REQUIRED, tool_name="edit", max_tokens=300)
    assert [call[0] for call in reply.calls] == ["edit"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_schema_binds_the_answer_but_not_reasoning_or_calls(speaker, turn, name):
    model = speaker(name)
    thought = THOUGHT * FAMILIES[name].reasons
    schema = {"properties": {"a": TEXT}, "required": ["a"], "type": "object"}
    for parts in (
        (thought * (name != "gemma4"), '{"a": "<tool_call>"}', []),
        (thought, "", CALLS[:1]),
    ):
        assert model.reply(turn(name, *parts), CHAT, schema=schema).parts == parts
    text = turn(name, thought * (name != "gemma4"), "Not this")
    reply = model.reply(text, PLAIN, regex=r"\n[0-9]{3}")
    assert re.fullmatch(r"\n[0-9]{3}", reply.answer) and reply.finish == "stop"


# ---- Reasoning ----

# How each reasoner opens, how lathe closes for it, and how it then answers.
REASONING_MARKUP = {
    "qwen3": ("<think>", "\n</think>\n\n", ""),
    "qwen3.5": ("", "\n</think>\n\n", ""),
    "glm": ("", "\n</think>\n\n", ""),
    "ministral": ("[THINK]", "[/THINK]", ""),
    "gemma4": ("<|channel>thought", "\n<channel|>", ""),
    "harmony": (
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>",
    ),
}


@pytest.mark.parametrize("settings", [{}, {"schema": {"type": "integer"}}])
@pytest.mark.parametrize("name", REASONERS)
def test_a_budget_ends_the_reasoning_after_a_whole_character(speaker, name, settings):
    opening, close, header = REASONING_MARKUP[name]
    model, then = speaker(name), ("é" + close, header + "42")
    reply = model.reply(opening + "é" * 50, PLAIN, then=then, reasoning_budget=9, **settings)
    assert (reply.parts, reply.reasoning_tokens) == (("é" * 5, "42", []), 10)


def test_reasoning_is_switched_off_even_where_the_template_has_no_switch(speaker):
    chat = {"messages": [{"role": "system", "content": "S"}, *QUESTION], "enable_thinking": False}
    reply = speaker("ministral").reply("[THINK]Hm[/THINK]a", chat, then=("[/THINK]", "b"))
    assert reply.parts == ("", "b", [])


def test_an_effort_is_a_budget_where_the_template_has_none(speaker):
    model, chat = speaker("qwen3"), PLAIN | {"reasoning_effort": "low"}
    text = "<think>" + "".join(map(str, range(900))) + "</think>a"
    assert model.reply(text, chat, then=("\n</think>\n\n", "b")).reasoning_tokens == 2048
    assert model.reply(text, PLAIN | {"reasoning_effort": "high"}).answer == "a"


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_that_the_caller_began_goes_on_as_the_answer(speaker, name):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    chat = PLAIN | {"messages": messages, "continue_final_message": True}
    assert speaker(name).reply(" blue.", chat).parts == ("", " blue.", [])


# ---- Endings ----


def test_stop_strings_apply_to_the_answer_alone(speaker, turn):
    model = speaker("qwen3")
    reply = model.reply(turn("qwen3", "x, y", "a, b"), CHAT, stops=[","])
    assert (reply.parts, reply.finish) == (("x, y", "a", []), "stop string")
    reply = model.reply(turn("qwen3", "x", "wait", CALLS), CHAT, stops=[",", "it is"])
    assert (reply.parts, reply.finish) == (("x", "wait", CALLS), "calls")
    reply = model.reply("a \n", CHAT, stops=["\n"])
    assert (reply.answer, reply.finish) == ("a ", "stop string")


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "harmony"])
def test_a_reply_that_is_cut_short_gives_what_it_had(speaker, turn, name):
    model, text = speaker(name), turn(name, "Hm", "", [("edit", {"old": "abc"})])
    whole = model.reply(text, CHAT)
    for count in range(1, len(whole.tokens), 2):
        reply = model.reply(text, CHAT, max_tokens=count)
        assert reply.finish == "length"
        for function, arguments, ended in reply.calls:
            assert function == "edit" and whole.calls[0][1].startswith(arguments)
            assert ended == (arguments == whole.calls[0][1])


# ---- lathe run ----


def test_run_prints_reasoning_apart_from_the_answer(lathe, speaker):
    model = speaker("qwen3")
    model.will_say("<think>\nLet me see\n</think>\n\nYes", then=("m\n</think>\n\n", "Cut"))

    def run(*options):
        return lathe("run", model.path, "Hi", "--device", "cuda", "--temperature", 0, *options)

    result = run()
    assert result.stdout == "Yes\n" and result.stderr.startswith("Let me see\n\n")
    assert run("--reasoning-budget", 6).stdout == "Cut\n"
    result = run("-n", 5)
    assert result.stdout == "" and "the reasoning used up" in result.stderr


def test_run_with_a_schema_or_a_regex(lathe, real_model, tmp_path):
    properties = {"city": {"type": "string", "maxLength": 20}, "is_big": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    path = tmp_path / "schema.json"
    path.write_bytes(("\ufeff" + json.dumps(schema, indent=1).replace("\n", "\r\n")).encode())

    def run(*options, status=0):
        question = "What is the capital of France?"
        return lathe("run", real_model, question, "--temperature", 0, *options, status=status)

    answer = run("--schema", path).stdout
    jsonschema.validate(json.loads(answer), schema)
    assert "cut short" in run("--schema", json.dumps(schema), "-n", 2, status=1).stderr
    assert run("--raw", "--regex", r"\n(Lyon|Paris)\.").stdout == "\nParis."


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--schema", "{}", "--regex", "a"], 2, "not both"),
        (["--no-think", "--reasoning-effort", "low"], 2, "not both"),
        (["--raw", "--think"], 2, "--raw skips the template"),
        (["--reasoning-effort", "huge"], 2, "low, medium or high"),
        (["--schema", "missing.json"], 1, "--schema: .*missing.json"),
        (["--schema", '{"type": '], 1, "--schema: .*line 1"),
    ],
)
def test_run_checks_its_options_before_loading(lathe, options, status, message):
    assert re.search(message, lathe("run", "./none.gguf", "Hi", *options, status=status).stderr)

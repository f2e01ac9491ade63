"""Grammars against `jsonschema`, Pydantic and `re`: what they write is valid, and what is valid
they accept."""

import collections
import decimal
import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest
from grammar_schemas import (
    FORMATS,
    SAFE_INTEGER,
    WRITTEN,
    closed,
    judge,
    pydantic_adapters,
    random_schema,
    random_value,
    spellings,
    string,
    with_any_members,
)
from grammars import Builder, Vocabulary
from library import LatheError
from text_support import byte_level_tokenizer, write_folder
from tokenizers import AddedToken

TAGGED = {"before_key": "<parameter=", "after_key": ">\n", "after_value": "\n</parameter>\n"}
QUOTED = {"quote": "<|im_start|>"}
# Tokens that span the joints of a grammar, or are longer than a mask's shortcuts assume.
JOINTS = [
    *('{"', '":', '": "', '",', '", "', '"}', '"]', '"},{"', 'a":', ' "', "[]", "{}", "],", "}}"),
    *('\\"', "\\n", "\\u00", 'é"', '\\\\"', "12", "0.", "1,", "e-", "0}", "null", "true,", "\n  "),
    *(">\n", "</", "\n</parameter>\n<", "x\n</", "a" * 30, "b" * 30 + '",', " " * 70),
]


def short_and_full(short, full):
    return pytest.mark.parametrize("count", [short, pytest.param(full, marks=pytest.mark.full)])


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    tokenizer = byte_level_tokenizer("gpt-2")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in JOINTS])
    return Vocabulary(write_folder(tmp_path_factory.mktemp("tokenizer"), tokenizer))


def replies(matcher, count, seed=0, compare=False):
    chance = random.Random(seed)
    drawn = (matcher.wander(chance, compare=compare) for _ in range(count))
    return [reply.decode() for reply in drawn if reply is not None]


def accepts(matcher, value):
    return any(matcher.matches(text) for text in spellings(value))


# ---- Schemas ----


@short_and_full(2, 40)
def test_replies_to_pydantic_schemas_are_valid(vocabulary, count):
    for adapter in pydantic_adapters():
        schema = adapter.json_schema()
        texts = replies(vocabulary.schema(schema), count, compare=True)
        assert texts, schema
        for text in texts:
            judge(schema).validate(json.loads(text))
            if "'decimal'" not in str(adapter.core_schema):  # its schema takes any string
                adapter.validate_json(text)


@short_and_full(2, 60)
def test_replies_to_written_schemas_are_valid(vocabulary, count):
    for schema in WRITTEN:
        texts = replies(vocabulary.schema(schema), count, compare=True)
        assert texts, schema
        for text in texts:
            judge(schema).validate(json.loads(text))


def test_the_judge_checks_every_format():
    assert set(FORMATS.split()) <= set(judge({}).format_checker.checkers)


def may_be_narrowed(schema, is_negated=False):
    """Whether it has one of the keywords of which the manual says so, where it says so."""
    if isinstance(schema, list):
        return any(may_be_narrowed(each, is_negated) for each in schema)
    narrowed = "items", "additionalProperties", "patternProperties", "propertyNames"
    return isinstance(schema, dict) and any(
        key == "uniqueItems"
        or (is_negated and key in narrowed and inner is not True)
        or may_be_narrowed(inner, is_negated or key in ("not", "if", "oneOf"))
        for key, inner in schema.items()
    )


@short_and_full(300, 10000)
def test_random_schemas_agree_with_jsonschema(vocabulary, count):
    refused = valid = 0
    for seed in range(count):
        chance = random.Random(seed)
        schema = with_any_members(random_schema(chance))
        values = [random_value(chance) for _ in range(25)]
        validator = judge(schema)
        try:
            matcher = vocabulary.schema(schema)
        except LatheError as error:
            is_empty = "no value satisfies" in str(error)
            assert is_empty or "cannot be enforced" in str(error), schema
            assert not is_empty or not any(map(validator.is_valid, values)), schema
            refused += not is_empty
            continue
        for text in replies(matcher, 2, seed, compare=seed % 8 == 0):
            assert validator.is_valid(json.loads(text)), (schema, text)
        wrong = [value for value in values if accepts(matcher, value) != validator.is_valid(value)]
        assert all(map(validator.is_valid, wrong)), (schema, wrong)
        assert not wrong or may_be_narrowed(schema), (schema, wrong)
        refused += bool(wrong)
        valid += sum(map(validator.is_valid, values))
    assert refused < 0.1 * count
    assert valid > 2 * count


def test_numbers_at_their_bounds(vocabulary):
    bounds = [-1e21, -1000, -99.99, -1, -0.05, 0, 1e-7, 0.1, 0.25, 9, 10, 100.5, 2**53 + 1]
    sizes = [1e-8, 1e-7, 0.05, 0.051, 0.1, 0.2, 0.25, 0.3, 1, 8.9, 9, 9.01, 10, 99.99, 99.991, 100]
    sizes += [100.5, 101, 999, 1000, 1001, 2**53, 2**53 + 1, 2**53 + 2, 10**21, 2 * 10**21]
    plain = [*(f"{decimal.Decimal(str(size)):f}" for size in sizes), "0.050", "1.0"]
    texts = [sign + text for sign in ("", "-") for text in plain]
    for bound in bounds:
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            schema = {"type": "integer" if abs(bound) > 2**53 else "number", keyword: bound}
            matcher, validator = vocabulary.schema(schema), judge(schema)
            for text in ["0", *(t for t in texts if schema["type"] == "number" or "." not in t)]:
                assert matcher.matches(text) == validator.is_valid(json.loads(text)), (schema, text)
    vast = vocabulary.schema({"type": "integer", "minimum": -(10**30), "maximum": 10**30})
    assert [vast.matches(str(n)) for n in (2**63, 10**30 + 1, -(10**30) - 1)] == [1, 0, 0]
    number = vocabulary.schema({"type": "number", "exclusiveMaximum": 1})
    assert number.matches("1.5e-3")
    for text in ("0.99999999999999999", "1e0", "01", "-", ".5", "0.", "-1e999", "NaN", "+0"):
        assert not number.matches(text), text


def test_multiples_survive_being_read_as_doubles(vocabulary):
    threes, cents = (vocabulary.schema({"multipleOf": unit}) for unit in (3, 0.03))
    assert threes.matches("2345234545123452345")
    assert not threes.matches("2345234545123452345.0")
    assert cents.matches("9999999999999.99")
    assert not cents.matches("99999999999999.99")


def test_strings_are_counted_in_characters_however_written(vocabulary):
    matcher = vocabulary.schema(string(minLength=2, maxLength=2))
    for text in ("ab", "é🦙", r"\n\"", r"\ud83e\udd99\u00E9", r"\/\\"):
        assert matcher.matches(f'"{text}"'), text
    for text in ("a", "abc", r"\ud83e\udd99", r"\ud83ea", r"a\udd99", r"\xa", "a\n", "a\\"):
        assert not matcher.matches(f'"{text}"'), text
    for data in (b"a\xc0\x80", b"a\xed\xa0\x80", b"a\xf4\x90\x80\x80", b"a\x80", b"a\xff"):
        assert not matcher.matches(b'"' + data + b'"'), data


def test_usual_layouts_are_accepted_and_endless_space_is_not(vocabulary):
    value = {"a": [1, {"b": []}, {}], "c": None}
    matcher = vocabulary.schema({"type": "object"})
    for layout in ({}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}):
        assert matcher.matches(json.dumps(value, **layout))
    assert matcher.matches(json.dumps(value, indent=4).replace("\n", "\r\n"))
    assert not matcher.accept_markup("{\n\n")
    assert not matcher.accept_markup("{\n" + " " * 100)


@pytest.mark.parametrize("unused", [0, 59, 60, 200])
def test_a_member_waits_only_for_the_required_ones_before_it(vocabulary, unused):
    names, required = "abcde", "bd"
    properties = {name: {} for name in [*(f"x{n}" for n in range(unused)), *names]}
    matcher = vocabulary.schema(
        {"type": "object", "properties": properties, "required": list(required)}
    )
    for size in range(1, 6):
        for order in itertools.permutations(names, size):
            expected = set(required) <= set(order) and all(
                earlier in order[:place]
                for place, name in enumerate(order)
                for earlier in required
                if earlier < name
            )
            assert matcher.matches(json.dumps(dict.fromkeys(order, 0))) == expected, order
    assert not matcher.matches('{"a": 0, "b": 0, "d": 0, "a": 0}')
    for text in replies(matcher, 2, compare=True):
        keys = [key for key, _ in json.loads(text, object_pairs_hook=list)]
        assert len(keys) == len(set(keys))


@pytest.mark.parametrize(
    ("pattern", "written", "refused"),
    [
        ("^[A-Za-z]+$", ["Jose"], ["Jos\\"]),
        (r"^[A-Za-z\s]+$", [r"Jo\nse"], [r"Jos\u"]),
        ("^[a-zé/]+$", ["é/"], ["a\\"]),
        ("^[^,]+$", [r"\u00e9\ud83e\udd99\u0000\/"], [r"\u002", r"\u004"]),
        (r"^\x01\v$", [r"\u0001\u000b"], [r"\u0002"]),
        ("", [r"\u003c\u00e9"], []),
    ],
)
def test_a_pattern_offers_only_the_escapes_that_it_needs(vocabulary, pattern, written, refused):
    matcher = vocabulary.schema(string(pattern=pattern))
    assert all(matcher.matches(f'"{text}"') for text in written)
    assert not any(matcher.accept_markup(f'"{start}') for start in refused)
    for text in replies(matcher, 3, compare=True):
        assert re.search(pattern, json.loads(text))


def test_listed_properties_come_alone(vocabulary):
    matcher = vocabulary.schema({"properties": {"a": {}, "b": {}}})
    assert matcher.matches('{"b": 2}')
    assert not matcher.matches('{"c": 1}')
    opened = vocabulary.schema(
        {"properties": {"a": {"type": "null"}}, "additionalProperties": True}
    )
    assert opened.matches('{"a": null, "c": 1}')
    assert opened.matches('{"c": 1, "a": null}')
    assert not opened.matches(r'{"\u0061": 1}')


def test_older_drafts_and_openapi(vocabulary):
    pair = {"items": [{"$ref": "#/definitions/n"}], "additionalItems": {"type": "null"}}
    pair["definitions"] = {"n": {"type": "integer", "minimum": 1, "exclusiveMinimum": True}}
    matcher = vocabulary.schema(pair)
    assert [matcher.matches(text) for text in ("[2, null]", "[1]", "[2, 2]")] == [1, 0, 0]
    nullable = vocabulary.schema({"type": "integer", "nullable": True, "enum": None})
    assert [nullable.matches(text) for text in ("1", "null", "true")] == [1, 1, 0]


def test_deep_replies_to_ambiguous_recursion_stay_cheap(vocabulary):
    branches = [closed(left={"$ref": "#"}, op={"const": sign}) for sign in "+-*/"]
    matcher = vocabulary.schema({"anyOf": [*branches, {"type": "null"}]})
    assert matcher.matches('{"left":' * 5000 + "null" + ',"op":"*"}' * 5000)


# ---- Refusals ----

REFUSED = [
    ("pattern", string(pattern=r"(a)\1"), "back-references"),
    ("pattern", string(pattern="(?<=a)b"), "lookbehind"),
    ("pattern", string(pattern="[a"), "not closed"),
    ("pattern", string(pattern="a[ab]{40}$"), "too"),
    ("pattern", string(pattern="((a{1000}){1000}){1000}"), "too large"),
    ("uniqueItems", {"prefixItems": [{"type": "integer"}], "uniqueItems": True}, "tuple"),
    ("contains", {"contains": {"const": 1}}, "not supported"),
    ("minProperties", {"minProperties": 2}, "repeat"),
    ("multipleOf", {"multipleOf": 1234567}, "states"),
    ("minimum", {"minimum": 10**30}, "too large"),
    ("enum", {"enum": ["x", 10**30 + 1]}, "too large"),
    ("minLength", {"minLength": "3"}, "whole number"),
    ("type", {"type": "str"}, "the types are"),
    ("$ref", {"$ref": "#/$defs/missing"}, "not found"),
    ("$ref", {"$ref": "other.json"}, "not found"),
    ("patternProperties", {"patternProperties": {r"\bx": {}}}, "word boundaries"),
    ("unevaluatedProperties", {"allOf": [{}], "unevaluatedProperties": False}, "allOf"),
]


@pytest.mark.parametrize(("keyword", "inner", "reason"), REFUSED)
def test_what_cannot_be_enforced_is_refused_by_name(vocabulary, keyword, inner, reason):
    """In a function's arguments, it is left out instead."""
    schema = closed(code=inner, count={"type": "integer", "maximum": 5})
    with pytest.raises(LatheError) as caught:
        vocabulary.schema(schema, name="the response schema")
    start = f'the response schema: "{keyword}" at #/properties/code cannot be enforced: '
    assert str(caught.value).startswith(start)
    assert reason in str(caught.value)
    arguments = vocabulary.schema(schema, is_arguments=True)
    assert arguments.matches('{"count": 5, "code": "x"}')
    assert not arguments.matches('{"count": 6, "code": "x"}')


PERSON = closed(name=string())


@pytest.mark.parametrize(
    ("schema", "blamed", "advice"),
    [
        ({"name": "string", "age": "integer"}, '"name" at #', "Describe an object"),
        ({"title": "A film", "year": 1999}, '"year" at #', "Describe an object"),
        ({"id": "integer", "title": "string"}, '"id" at #', "Describe an object"),
        ({"name": string()}, '"name" at #', "Describe an object"),
        ({"type": "object", "propertys": {"a": {}}}, '"propertys" at #', "Describe an object"),
        ({"name": "p", "strict": True, "schema": PERSON}, '"schema" at #', "no wrapper"),
        ({"json_schema": {"name": "p", "schema": PERSON}}, '"json_schema" at #', "no wrapper"),
        ({"type": "object", "parameters": PERSON}, '"parameters" at #', "no wrapper"),
        ({"$defs": {"P": PERSON}}, '"$defs" at #', "$ref"),
        (closed(home={"city": "string"}), '"city" at #/properties/home', "Describe an object"),
    ],
)
def test_what_is_no_schema_is_refused(vocabulary, schema, blamed, advice):
    with pytest.raises(LatheError) as caught:
        vocabulary.schema(schema)
    assert f"{blamed} cannot be enforced" in str(caught.value)
    assert advice in str(caught.value)


def test_annotations_alone_accept_any_value(vocabulary):
    for schema in ({}, {"title": "Data", "$schema": "x", "x-kind": {}}, {"enum": None}):
        assert vocabulary.schema(schema).matches("[1]")
    schema = closed(a={"title": "A", "widget": "box"}, b=string(ui={"rows": 2})) | {"meta": {}}
    assert vocabulary.schema(schema).matches('{"a": 1, "b": ""}')


def doubling(keyword):
    definitions = {str(n): {keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    return {"$defs": definitions | {"60": {"required": ["a"]}}, "$ref": "#/$defs/0"}


def every_name_against_every_form():
    forms = [{"maxLength": n} for n in range(2000)]
    return {"properties": {"a": {}, "x" * 200000: {}}, "propertyNames": {"anyOf": forms}}


HOPELESS = [
    (False, "no value satisfies"),
    (closed(a={"$ref": "#"}), "no value satisfies"),
    ([], "must be an object"),
    ({"$ref": "#"}, "refers to itself"),
    ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "refers to itself"),
    ({"not": {"$ref": "#"}}, "refers to itself"),
    ({"oneOf": [{"$ref": "#"}, {"type": "null"}]}, "refers to itself"),
    (doubling("allOf"), "too large"),
    (doubling("anyOf"), "too large"),
    (string(minLength=2**30), "too large"),
    (every_name_against_every_form(), "too large"),
    ({"description": "x" * 2**20}, "the limit is 1048576"),
]


@pytest.mark.parametrize(("schema", "reason"), HOPELESS, ids=range(len(HOPELESS)))
def test_hopeless_schemas_are_refused_but_never_as_arguments(vocabulary, schema, reason):
    with pytest.raises(LatheError, match=reason):
        vocabulary.schema(schema)
    assert vocabulary.schema(schema, is_arguments=True).matches('{"a": {}}')


def test_large_real_schemas_are_within_the_limits(vocabulary):
    wide = closed(**{f"field{n}": string(description="Some words. " * 5) for n in range(5000)})
    assert vocabulary.schema(wide).matches(json.dumps(dict.fromkeys(wide["required"], "x")))
    assert vocabulary.schema({"enum": [f"word {n}" for n in range(50000)]}).matches('"word 49999"')
    fields = {f"field{n}": string() for n in range(10)}
    tagged = {"oneOf": [closed(**fields, kind={"const": f"k{n}"}) for n in range(300)]}
    assert vocabulary.schema(tagged).matches(json.dumps(dict.fromkeys(fields, "") | {"kind": "k7"}))
    titled = {"oneOf": [{"const": f"k{n}", "title": "A name"} for n in range(1000)]}
    assert vocabulary.schema(titled).matches('"k999"')


# ---- Function arguments ----


def test_dozens_of_functions_with_unusual_schemas(vocabulary):
    schemas = [
        {"type": "object", "properties": {}},
        closed(edit=closed(text=string(maxLength=65536))),
        *(closed(x=string(pattern=f"a[ab]{{{n}}}$"), y=SAFE_INTEGER) for n in range(30, 70)),
        closed(last=string(maxLength=1)),
    ]
    builder = Builder()
    calls = [
        builder.sequence(builder.text(f"f{n} "), builder.value(schema, is_arguments=True))
        for n, schema in enumerate(schemas)
    ]
    matcher = vocabulary.compile(builder, builder.choice(*calls))
    assert matcher.matches("f0 {}")
    assert not matcher.matches('f0 {"a": 1}')
    assert matcher.matches("f1 " + json.dumps({"edit": {"text": "é" * 65536}}))
    assert not matcher.matches("f1 " + json.dumps({"edit": {"text": "é" * 65537}}))
    assert matcher.matches('f41 {"y": 1, "x": "anything"}')
    assert not matcher.matches('f41 {"y": "1", "x": "anything"}')
    assert matcher.matches('f42 {"last": "a"}')
    assert not matcher.matches('f42 {"last": 1}')


def test_a_parameter_that_lists_no_properties_takes_any(vocabulary):
    schema = closed(data={"type": "object", "properties": {}})
    assert vocabulary.schema(schema, is_arguments=True).matches('{"data": {"a": 1}}')


def test_a_url_may_name_a_container_or_an_ipv6_address(vocabulary):
    schema = string(format="uri")
    for url in ("http://my_app_1:8000/a", "https://[::1]:3000/?q=1"):
        judge(schema).validate(url)
        assert accepts(vocabulary.schema(schema), url)


EDIT = {
    "properties": {
        "text": string(),
        "all": {"type": "boolean"},
        "mode": {"enum": ["a b", None]},
        "lines": {"type": "array", "items": closed(n=SAFE_INTEGER, s=string(maxLength=3))},
    },
    "required": ["text"],
}


def test_tagged_arguments_take_strings_byte_for_byte(vocabulary):
    def tags(**values):
        return "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())

    matcher = vocabulary.schema(EDIT, is_arguments=True, **TAGGED)
    assert matcher.matches(tags(text='    if a < "b\\":\n\t</parameter> x\n'))
    assert matcher.matches(tags(all=True, text="", mode="a b", lines='[{"s": "\\n", "n": 1}]'))
    assert matcher.matches(tags(text="x", all="false", mode=None))
    assert not matcher.matches(tags(all=True))
    assert not matcher.matches(tags(text="x", mode='"a b"'))
    assert not matcher.matches(tags(text="x\n</parameter>\ny"))
    assert not matcher.matches(tags(text="x") * 2)
    assert vocabulary.schema({"properties": {}}, is_arguments=True, **TAGGED).must_end()


def test_quoted_arguments(vocabulary):
    matcher = vocabulary.schema(EDIT, is_arguments=True, **QUOTED)
    quote = QUOTED["quote"]
    assert matcher.matches('{lines:[{s:@\n@,n:1}],mode:@a b@,text:@"\\@}'.replace("@", quote))
    assert not matcher.matches('{text:"x"}')


@pytest.mark.parametrize("style", [{}, TAGGED, QUOTED, {"quote": "'''"}], ids=range(4))
def test_masks_of_arguments_equal_their_twins(vocabulary, style):
    for schema in (EDIT, {}, EDIT | {"additionalProperties": string(maxLength=40)}):
        matcher = vocabulary.schema(schema, is_arguments=True, **style)
        for seed in range(3):
            matcher.wander(random.Random(seed), limit=30, compare=True)


# ---- Regular expressions ----


def random_pattern(chance, depth=3):
    kind = chance.randrange(7 if depth else 1)
    if kind == 0:
        atoms = ["a", "b", "é", ".", r"\d", r"\w", r"\W", r"\s", "[a-c]", "[^b1]", r"[\d.]", r"\."]
        return chance.choice(atoms)
    left, right = random_pattern(chance, depth - 1), random_pattern(chance, depth - 1)
    quantifier = chance.choice(["*", "+", "?", "{2}", "{0,2}", "{1,}", "{1,3}?", "+?"])
    look = chance.choice([f"(?={left})", f"(?!{left})", "^"])
    choices = [f"({left}|{right})", f"(?:{left}){quantifier}", f"({left}|$)", look + right]
    return [left + right, left + right, *choices][kind - 1]


@short_and_full(200, 10000)
def test_random_patterns_agree_with_re(vocabulary, count):
    refused = 0
    for seed in range(count):
        chance = random.Random(seed)
        pattern = random_pattern(chance)
        # These two mean a little more in Python than in ECMAScript.
        python = re.sub(r"(?<![\\d])\.", "[^\n\r\u2028\u2029]", pattern).replace("$", r"\Z")
        oracle = re.compile(python.replace(r"\s", r"(?u:[^\S\x1c-\x1f\x85]|\ufeff)"), re.ASCII)
        texts = ["".join(chance.choices("aab1é. \n", k=chance.randrange(5))) for _ in range(30)]
        try:
            anywhere = vocabulary.schema({"pattern": pattern})
        except LatheError as error:
            assert "a lookahead or $ inside a repetition" in str(error), pattern
            refused += 1
            continue
        for text in texts:
            assert accepts(anywhere, text) == bool(oracle.search(text)), (pattern, text)
        try:
            whole = vocabulary.regex(pattern)
        except LatheError as error:
            assert "matches no text" in str(error), pattern
            assert not any(map(oracle.fullmatch, texts)), pattern
            continue
        for text in texts:
            assert whole.matches(text) == bool(oracle.fullmatch(text)), (pattern, text)
        for text in replies(whole, 2, seed, compare=seed % 4 == 0):
            assert oracle.fullmatch(text), (pattern, text)
    assert refused < 0.05 * count


def test_the_rest_of_the_pattern_syntax(vocabulary):
    for pattern, good, bad in [
        (r"\p{Lu}\P{L}+", "É1 ", "Éa"),
        (r"(?i)straße[k-m]", "STRAßEL", "STRAßEN"),
        (r"(?s)a.b", "a\nb", "ab"),
        (r"(?P<x>\x41)(?<y>\u00e9)\u{1F999}\ud83e\udd99", "Aé🦙🦙", "Ae🦙🦙"),
        (r"a{,2}{b}[+-\d]\-\/", "a{b}--/", "aaa{b}--/"),
    ]:
        matcher = vocabulary.regex(pattern)
        assert matcher.matches(good), pattern
        assert not matcher.matches(bad), pattern


@pytest.mark.parametrize(
    "pattern",
    [
        "[a-z]{3,90}",
        "[ab ]{40}",
        "[^,]{0,80}",
        ".{2,}",
        "(a|b){70,}",
        r"#\w{2,60}!",
        "[A-Z][a-z]{0,30}",
    ],
)
def test_masks_near_a_bound_on_length_equal_their_twins(vocabulary, pattern):
    for text in replies(vocabulary.regex(pattern), 3, compare=True):
        assert re.fullmatch(pattern, text)
    for schema in (string(pattern=f"^{pattern}$"), string(pattern=f"^{pattern}", maxLength=99)):
        for text in replies(vocabulary.schema(schema), 2, compare=True):
            judge(schema).validate(json.loads(text))


# ---- Matchers ----


def test_control_tokens_come_only_from_markup(vocabulary):
    control, (stop, *_) = vocabulary.texts.index(b"<|im_start|>"), vocabulary.stops
    builder = Builder()
    root = builder.sequence(builder.until("</think>"), builder.markup("<|im_start|>!"))
    matcher = vocabulary.compile(builder, root)
    matcher.wander(random.Random(0), limit=20, compare=True)
    assert not {control, stop} & set(matcher.allowed())
    assert matcher.accept_markup("a </thin </think>")
    assert list(matcher.allowed()) == [control]
    assert not any(map(matcher.accept, (stop, -1, vocabulary.count - 1, vocabulary.count)))
    assert matcher.accept(control)
    assert matcher.accept_markup("!")
    assert matcher.must_end()
    assert matcher.accept(stop)
    assert list(matcher.allowed()) == vocabulary.stops


def test_rolling_back_restores_each_mask(vocabulary):
    matcher, masks = vocabulary.schema({"type": "array"}), []
    for piece in ("[", '{"a', '":', "[1", "2", '],"', "b", '":""}', "]"):
        masks.append(list(matcher.allowed()))
        assert not matcher.accept_markup(piece + "\0")
        assert matcher.accept_markup(piece)
    matcher.roll_back(4)
    assert list(matcher.allowed()) == masks[-4]
    del masks[-4:]
    while masks:
        matcher.roll_back(1)
        assert list(matcher.allowed()) == masks.pop()


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
@short_and_full(1, 2)
def test_masks_on_real_vocabularies_equal_their_twins(shared_data, name, count):
    real = Vocabulary(shared_data / "vocab" / f"ggml-vocab-{name}.gguf")
    for schema in [EDIT] if count == 1 else [EDIT, string(minLength=150, maxLength=200), *WRITTEN]:
        for seed in range(count):
            real.schema(schema).wander(random.Random(seed), limit=40, compare=True)


def test_a_mask_that_would_walk_the_vocabulary_for_each_branch_is_refused(shared_data):
    real = Vocabulary(shared_data / "vocab" / "ggml-vocab-gpt-2.gguf")

    def opened(count):
        branches = [string(pattern=f"^[^~]*~{n}$") for n in range(count)]
        matcher = real.schema({"anyOf": branches})
        assert matcher.accept_markup('"')
        return matcher

    few = opened(20)
    assert list(few.allowed()) == list(few.allowed("grammar_matcher_mask_plain"))
    with pytest.raises(LatheError, match="too ambiguous"):
        opened(1000).allowed()


def test_a_matcher_that_cannot_make_its_first_step_allows_nothing(vocabulary):
    matcher = vocabulary.schema({"anyOf": [string(maxLength=n) for n in range(10000)]})
    assert not matcher.accept_markup('"')
    with pytest.raises(LatheError, match="too ambiguous"):
        matcher.allowed()


def test_a_first_token_loses_its_space(shared_data):
    real = Vocabulary(shared_data / "vocab" / "ggml-vocab-llama-spm.gguf")
    matcher = real.regex("(yes| no) ?[a-z]*", drop_leading_space=True)
    assert replies(matcher, 2, compare=True)
    allowed = {real.texts[token] for token in matcher.allowed()}
    assert {b"yes", b" yes", b" ", b" yesterday"} <= allowed
    assert b" no" not in allowed
    assert matcher.accept(real.texts.index(b" "))
    assert b" no" in {real.texts[token] for token in matcher.allowed()}


# ---- The public test suite ----


def suite_outcomes(vocabulary, paths):
    """The cases, by validity and by "taken", "not taken", "narrowed" or "refused"."""
    outcomes = collections.defaultdict(list)
    for path in paths:
        for group in json.loads(path.read_text()):
            matcher, refusal = None, None
            try:
                matcher = vocabulary.schema(with_any_members(group["schema"]))
            except LatheError as error:
                if "no value satisfies" not in str(error):
                    assert "cannot be enforced" in str(error), group["description"]
                    refusal = "refused"
            for case in group["tests"]:
                outcome = "taken" if matcher and accepts(matcher, case["data"]) else "not taken"
                if outcome == "not taken" and case["valid"] and may_be_narrowed(group["schema"]):
                    outcome = "narrowed"
                outcomes[case["valid"], refusal or outcome].append((path.stem, case["data"]))
    print({key: len(cases) for key, cases in outcomes.items()})
    return outcomes


@pytest.fixture
def suite():
    if not os.environ.get("JSON_SCHEMA_TEST_SUITE"):
        pytest.skip("JSON_SCHEMA_TEST_SUITE does not name a clone of the JSON Schema test suite")
    return Path(os.environ["JSON_SCHEMA_TEST_SUITE"], "tests", "draft2020-12")


def test_the_json_schema_test_suite(vocabulary, suite):
    # These two hold that formats, and keywords that a remote schema switches off, are not enforced.
    paths = [path for path in suite.glob("*.json") if path.stem not in ("format", "vocabulary")]
    outcomes = suite_outcomes(vocabulary, paths)
    assert outcomes[False, "taken"] == outcomes[True, "not taken"] == []
    assert len(outcomes[True, "taken"]) > 400


def test_the_suite_s_formats(vocabulary, suite):
    """Formats take only the usual spellings, so some valid strings are left out."""
    outcomes = suite_outcomes(vocabulary, suite.glob("optional/format/*.json"))
    assert outcomes[False, "taken"] == []
    taken = {name for name, data in outcomes[True, "taken"] if isinstance(data, str)}
    assert taken >= set(FORMATS.split())

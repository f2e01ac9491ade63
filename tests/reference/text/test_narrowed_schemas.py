"""Schemas of which only a subset can be written: it is valid, and has the ordinary values."""

import json
import random

import pytest
from byte_models import write_model
from grammar_schemas import closed, judge, random_schema, string
from grammars import Vocabulary
from library import LatheError

FLAG, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 4, "maximum": 8}
INDENT = "\n" + " " * 50


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Vocabulary(write_model(tmp_path_factory.mktemp("models") / "m"))


def distinct(items, **more):
    return {"type": "array", "uniqueItems": True, "items": items} | more


def check_replies(matcher, schema, count, compare=True):
    """No walk meets a dead end, which would be an error. Gives how many ended."""
    texts = [matcher.wander(random.Random(seed), 150, compare) for seed in range(count)]
    for text in filter(None, texts):
        assert judge(schema).is_valid(json.loads(text)), (schema, text)
    return sum(text is not None for text in texts)


# Few values each, so that a walk runs out of them.
SCARCE = [
    DIGIT,
    {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.5},
    string(pattern="^[a/é]{0,2}$"),
    closed(on=FLAG),
    {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 1}}},
    {"anyOf": [closed(a=FLAG, b={"const": 1}), closed(b={"const": 1}, a=FLAG)]},
    {"type": "array", "items": FLAG, "maxItems": 2},
    distinct(DIGIT | {"maximum": 5}),
    {"enum": list(range(70))},
]


@pytest.mark.parametrize("items", SCARCE, ids=range(len(SCARCE)))
def test_items_never_repeat_and_never_run_out_midway(vocabulary, items):
    for schema in distinct(items), distinct(items, minItems=2):
        assert check_replies(vocabulary.schema(schema), schema, 8) > 0


@pytest.mark.parametrize("count", [60, pytest.param(500, marks=pytest.mark.full)])
def test_random_items_never_repeat(vocabulary, count):
    ended = 0
    for seed in range(count):
        schema = distinct(random_schema(random.Random(seed)))
        try:
            matcher = vocabulary.schema(schema)
        except LatheError as error:
            assert "cannot be enforced" in str(error), schema
            continue
        ended += check_replies(matcher, schema, 3, compare=seed % 8 == 0)
    assert ended > count


def test_ordinary_sets_can_be_written(vocabulary):
    anything = vocabulary.schema(distinct({}))
    words = ["cat", "cats", "ca", "", "a b", "ab", 'é"\n', 1, 12, 1.5, True, None, [1, 2], [2, 1]]
    for indent in None, 2:
        assert anything.matches(json.dumps(words[:-2], ensure_ascii=False, indent=indent))
    assert anything.matches(json.dumps(words, ensure_ascii=False))
    assert anything.matches(json.dumps([f"item {n}" for n in range(2000)]))
    for text in ('["a",\n "a"]', r'["a", "\u0061"]', r'["/", "\/"]', "[1, 1.0]", "[0, -0]"):
        assert not anything.matches(text), text
    people = vocabulary.schema(distinct(closed(name=string(), tags=distinct(string()))))
    ann = {"name": "Ann", "tags": ["a", "b"]}
    assert people.matches(json.dumps([ann, ann | {"tags": ["a"]}]))
    assert not people.matches(json.dumps([ann, ann]))


def test_only_a_strict_function_s_items_are_kept_apart(vocabulary):
    schema = closed(tags=distinct(string()))
    for is_strict in False, True:
        matcher = vocabulary.schema(schema, is_arguments=True, is_strict=is_strict)
        assert matcher.matches('{"tags": ["a", "b"]}')
        assert matcher.matches('{"tags": ["a", "a"]}') != is_strict


def only(**members):
    return {"type": "object", "properties": members, "additionalProperties": False}


def listing(items):
    return {"type": "array", "items": items}


@pytest.mark.parametrize(
    ("branches", "values"),
    [
        ([listing(string()), listing(DIGIT)], [["a", "b"], [4, 5]]),
        ([only(a=FLAG, c=FLAG), only(b=FLAG, c=FLAG)], [{"a": True}, {"b": True, "c": False}]),
        ([string(format="uri"), string(maxLength=5)], ["https://a.org", "word"]),
        ([only(a=FLAG), {"type": "object", "additionalProperties": DIGIT}], [{"x": 4, "y": 5}]),
    ],
)
def test_overlapping_branches_keep_their_ordinary_values(vocabulary, branches, values):
    schema = {"oneOf": branches}
    matcher = vocabulary.schema(schema)
    assert all(matcher.matches(json.dumps(value)) for value in values)
    assert not matcher.matches("[]") and not matcher.matches("{}")
    assert check_replies(matcher, schema, 10, compare=False) > 0


def test_an_unknown_format_or_a_draft_s_unknown_key_is_an_annotation(vocabulary):
    assert vocabulary.schema(string(format="semver")).matches('"1.2.3"')
    drafted = closed(a={"widget": "box"}) | {"$schema": "http://json-schema.org/draft-07/schema#"}
    assert vocabulary.schema(drafted).matches('{"a": 1}')


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "value"), [("regex", r"^(ab|[a-z_]+)\.\d{1,3}$"), ("uri-template", "/a/{id}{?b,c}")]
)
def test_patterns_and_templates_as_formats(vocabulary, name, value):
    matcher = vocabulary.schema(string(format=name))
    assert matcher.matches(json.dumps(value))
    assert check_replies(matcher, string(format=name), 40, compare=False) > 0


@pytest.fixture(scope="module")
def indents(tmp_path_factory):
    """Its last token is a long run of white space."""
    return Vocabulary(write_model(tmp_path_factory.mktemp("models") / "m", added=[INDENT]))


def test_a_long_token_is_taken_where_much_may_follow_each_byte(indents):
    matcher = indents.schema({"anyOf": [closed(k={"const": n}) for n in range(1000)]})
    indent = indents.texts.index(INDENT.encode())
    assert matcher.accept_markup("{") and indent in matcher.allowed()
    assert matcher.accept(indent) and ord('"') in matcher.allowed()
    assert matcher.matches('"k":7}')


def test_a_token_too_ambiguous_to_follow_fails_the_next_mask(indents):
    rules = "".join(f'a{n} ::= s ("k{n}" | "(" root)\n' for n in range(1000))
    branches = "|".join(f"a{n}" for n in range(1000))
    matcher = indents.gbnf(f'root ::= "{{" s ({branches})\ns ::= [ \\n]*\n{rules}')
    assert matcher.accept_markup("{") and matcher.accept(indents.texts.index(INDENT.encode()))
    assert matcher.is_slow() and not matcher.accept(ord("k"))
    with pytest.raises(LatheError, match="too ambiguous"):
        matcher.allowed()
    matcher.roll_back(1)
    assert matcher.matches("k7")

"""A real model, sampling at random, under schemas and patterns."""

import itertools
import json
import random
import re

import pytest
from conftest import full
from grammar_schemas import (
    WRITTEN,
    closed,
    judge,
    pydantic_adapters,
    random_schema,
    random_value,
    string,
)
from library import LatheError, Model
from text_support import LatheTokenizer

BATCH = 16
EVENT_CHOICE_END, FINISH_STOP_TOKEN = 2, 0


def finished_text(events):
    text, is_finished = b"", False
    for event in events:
        text += event.text or b""
        is_finished |= event.kind == EVENT_CHOICE_END and event.finish == FINISH_STOP_TOKEN
    return text.decode() if is_finished else None


@pytest.fixture(scope="module")
def ask(real_model):
    """Gives the reply to each constraint, or None for one that ran out of tokens."""
    question = {"role": "user", "content": "Make up one short example, as JSON."}
    prompt = LatheTokenizer(real_model).chat([question])
    with Model(real_model, threads=2) as model:

        def replies(field, constraints, max_tokens):
            for first in range(0, len(constraints), BATCH):
                streams = []
                for seed, constraint in enumerate(constraints[first : first + BATCH], first):
                    request = model.request(prompt, max_tokens=max_tokens, temperature=1, seed=seed)
                    request.top_k, request.top_p, request.min_p = 0, 1, 0
                    setattr(request, field, constraint.encode())
                    streams.append(model.start("lathe_generate", request))
                yield from map(finished_text, streams)

        yield replies


def varied_schemas(count):
    """Pydantic's, the written ones, and then random ones that are not trivial."""
    named = [adapter.json_schema() for adapter in pydantic_adapters()] + WRITTEN
    random.Random(0).shuffle(named)
    drawn = (random_schema(random.Random(seed)) for seed in itertools.count())
    return list(itertools.islice(itertools.chain(named, filter(is_worth_asking, drawn)), count))


def is_worth_asking(schema):
    """Negation may be refused, and has its own tests."""
    text, chance = json.dumps(schema), random.Random(0)
    if len(text) < 60 or re.search('"(not|if|oneOf)"', text):
        return False
    values = (random_value(chance) for _ in range(50))
    return any(map(judge(schema).is_valid, values))


@pytest.mark.parametrize(
    ("count", "max_tokens", "enough"),
    [(16, 48, 5), full(320, 160, 201)],
)
def test_every_finished_reply_is_valid(ask, count, max_tokens, enough):
    schemas = varied_schemas(count)
    replies = ask("schema", [json.dumps(schema) for schema in schemas], max_tokens)
    finished = [pair for pair in zip(schemas, replies, strict=True) if pair[1] is not None]
    for schema, text in finished:
        assert judge(schema).is_valid(json.loads(text)), (schema, text)
    print(f"{len(finished)} of {count} replies finished")
    assert len(finished) >= enough


def test_replies_match_their_patterns(ask):
    patterns = ["yes|no", r"[0-9]{4}-[0-9]{2}", "(?i)[a-z]{2,8}!", "(猫|🦙){2}", r"\n [A-C]\t"]
    for pattern, text in zip(patterns, ask("regex", patterns, 16), strict=True):
        assert re.fullmatch(pattern, text), (pattern, text)


def test_a_pattern_that_cannot_be_enforced_gets_no_reply(ask):
    schema = closed(code=string(pattern=r"(a)\1"))
    with pytest.raises(LatheError, match='"pattern" at #/properties/code'):
        list(ask("schema", [json.dumps(schema)], 1))

"""Schemas to test with, and the judge of their values."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import random
import uuid
from fractions import Fraction
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter


def _multiple_of(validator, unit, instance, _):
    """The package divides floats, and so finds that 0.07 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(unit)):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {unit}")


Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of}
)


def judge(schema):
    return Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


# ---- Pydantic's ----


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"
    REDDISH = "reddish"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Address(BaseModel):
    street: str = Field(min_length=1, max_length=30)
    postcode: str = Field(pattern=r"^[0-9]{5}(-[0-9]{4})?$")


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(max_length=20, description="In full")
    age: int = Field(ge=0, le=130)
    home: Address | None = None
    colours: list[Colour] = Field(default=[], max_length=3)


class Tree(BaseModel):
    value: int
    children: list["Tree"] = Field(max_length=2)


class Cat(BaseModel):
    lives: int = Field(gt=0, lt=10)
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    weight: float = Field(gt=0, le=99.5)


class Sum(BaseModel):
    left: "Sum | Product | int"
    plus: "Sum | Product | int"


class Product(BaseModel):
    left: "Sum | Product | int"
    times: "Sum | Product | int"


class Awkward(BaseModel):
    model_config = ConfigDict(extra="allow")
    quoted: bool = Field(alias='say "hi"\\\n')
    wide: Literal["日本語", "🦙", "tab\t"] = Field(alias="名前")


class Nothing(BaseModel):
    pass


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
PYDANTIC_TYPES = [
    *(str, int, float, bool, None, Any, bytes, Colour, Level, Literal[1, "a", True]),
    *(Address, Person, Tree, Pet, Sum, Awkward, Nothing, Cat | Dog | str),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, decimal.Decimal),
    *(uuid.UUID, pydantic.UUID4, ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.AnyUrl),
    *(pydantic.PositiveInt, pydantic.NegativeFloat, pydantic.SecretStr, pydantic.IPvAnyAddress),
    *(tuple[int, bool], tuple[()], tuple[float, ...], set[Colour], list[list[bool]]),
    *(dict[str, int], dict[Colour, bool], dict[Annotated[str, Field(max_length=3)], None]),
    Annotated[int, Field(multiple_of=7, ge=-50, lt=500)],
    Annotated[float, Field(multiple_of=0.25, gt=-1.5, le=3)],
    Annotated[float, Field(gt=0, lt=1)],
    Annotated[str, Field(min_length=5, max_length=5)],
    Annotated[str, Field(pattern=r"^[A-Z][a-z]+( [A-Z][a-z]+)?$", max_length=16)],
    Annotated[list[int], Field(min_length=2, max_length=4)],
]


def pydantic_adapters():
    """Each type alone, and as a model's field."""
    for index, kind in enumerate(PYDANTIC_TYPES):
        yield TypeAdapter(kind)
        pair = Annotated[list[kind], Field(max_length=2)]
        field = (kind, pair, kind | None if kind else kind)[index % 3]
        yield TypeAdapter(pydantic.create_model("Reply", answer=(field, ...), sure=(bool, True)))


# ---- In the manner of Zod, and by hand ----


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def string(**keywords):
    return {"type": "string", **keywords}


SAFE_INTEGER = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}
FORMATS = "date time date-time duration email hostname ipv4 ipv6 uri uri-reference uuid"
WRITTEN = [
    *(string(format=name) for name in FORMATS.split()),
    closed(id=SAFE_INTEGER, note={"anyOf": [string(), {"type": "null"}]}),
    closed(mail=string(format="email", pattern=r"^(?!\.)(?!.*\.\.)[a-z0-9._]+@[a-z]+\.[a-z]{2,}$")),
    closed(id=string(format="nanoid", pattern="^[a-zA-Z0-9_-]{21}$")),
    closed(word=string(allOf=[{"pattern": "^un.*"}, {"pattern": ".*ly$"}], maxLength=9)),
    closed(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    closed(a=string(maxLength=4), b={"$ref": "#/properties/a"}),
    closed(maybe={"anyOf": [{"not": {}}, SAFE_INTEGER]}),
    {"oneOf": [closed(type={"const": kind}, size=SAFE_INTEGER) for kind in ("a", "ab", "c")]},
    {"oneOf": [{"const": n, "title": str(n)} for n in range(40)]},
    {"type": "object", "propertyNames": string(), "additionalProperties": {"type": "boolean"}},
    {"type": "object", "patternProperties": {"^x-": SAFE_INTEGER}, "additionalProperties": False},
    {"type": ["string", "null"], "maxLength": 3},
    {"const": {"a": [1, 2.5, {"b": None}], "c": "\u0001"}},
    {"type": "array", "prefixItems": [string(maxLength=2), {"const": 0}], "items": False},
    {"allOf": [{"properties": {k: {"type": "boolean"}}, "required": [k]} for k in "ab"]},
    closed(a={"enum": [1, 2]}, b={"type": ["null", "boolean"]})
    | {"if": {"properties": {"a": {"const": 1}}}, "then": {"properties": {"b": {"const": None}}}},
    {"type": "object", "properties": dict.fromkeys("abc", SAFE_INTEGER)}
    | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "dependentRequired": {"c": ["a"]}},
]

# ---- Random ones ----

NAMES = ["a", "b", "ab", "é"]
NUMBERS = [-100, -2.5, -1, 0, 0.001, 0.5, 1, 2, 3, 7, 10, 12.75, 99, 1000]
STRINGS = ["", "a", "ab", "abc", "b", "é", "12", 'q"\n', "🦙🦙", "bab"]
PATTERNS = ["^a", "b", "^[ab]*$", "^[0-9]{2}$", "^(ab|é)+$", "^[^a]{1,3}$"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(chance, depth=2):
    kind = chance.randrange(6 if depth else 4)
    if kind < 4:
        return chance.choice([[None, True, False], NUMBERS, NUMBERS, STRINGS][kind])
    names = chance.sample(NAMES, chance.randrange(4))
    members = {name: random_value(chance, depth - 1) for name in names}
    return members if kind == 4 else list(members.values())


def random_schema(chance: random.Random, depth=2):
    """Any mixture of keywords. It may have no value, or be one that cannot be enforced."""

    def inner():
        return random_schema(chance, depth - 1) if chance.random() < 0.9 else chance.random() < 0.5

    def several(make):
        return [make() for _ in range(chance.randint(1, 3))]

    def names():
        return chance.sample(NAMES, chance.randint(1, 2))

    def count():
        return chance.randrange(4)

    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    groups = {
        "number": dict.fromkeys(bounds, lambda: chance.choice(NUMBERS))
        | {"multipleOf": lambda: chance.choice([0.01, 0.5, 2, 3, 10])},
        "string": {"minLength": count, "maxLength": count}
        | {"pattern": lambda: chance.choice(PATTERNS)},
        "array": {"minItems": count, "maxItems": count},
        "object": {"required": names, "minProperties": lambda: 1, "maxProperties": count},
        "any": {"enum": lambda: several(lambda: random_value(chance, 1))},
    }
    if depth:
        groups["array"] |= {"items": inner, "prefixItems": lambda: several(inner)}
        groups["object"] |= {
            "properties": lambda: {name: inner() for name in names()},
            "patternProperties": lambda: {chance.choice(PATTERNS): inner()},
            "additionalProperties": inner,
            "propertyNames": lambda: chance.choice([{"maxLength": 1}, {"enum": names()}]),
            "dependentRequired": lambda: {chance.choice(NAMES): names()},
        }
        groups["any"] |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: several(inner))
        groups["any"] |= dict.fromkeys(["not", "if"], inner)

    kind = chance.choice(TYPES + ["array", "object", "object"] * depth)
    schema = {"type": kind} if chance.random() < 0.8 else {}
    for keyword, make in groups.get("number" if kind == "integer" else kind, {}).items():
        if chance.random() < 0.35:
            schema[keyword] = make()
    if chance.random() < 0.4:
        keyword, make = chance.choice(list(groups["any"].items()))
        schema[keyword] = make()
    if "if" in schema:
        schema |= {"then": inner(), "else": inner()}
    return schema


def spellings(value):
    """Its JSON, in every order of members, with whole numbers written as such."""
    if isinstance(value, dict):
        for names in itertools.permutations(value):
            keys = [json.dumps(name, ensure_ascii=False) for name in names]
            for parts in itertools.product(*(spellings(value[name]) for name in names)):
                yield "{" + ", ".join(map(": ".join, zip(keys, parts, strict=True))) + "}"
    elif isinstance(value, list):
        yield from (
            "[" + ",".join(parts) + "]" for parts in itertools.product(*map(spellings, value))
        )
    else:
        is_whole = isinstance(value, float) and value.is_integer()
        yield json.dumps(int(value) if is_whole else value, ensure_ascii=False)


def with_any_members(schema):
    """The same schema, saying outright that objects may have members that it does not name."""
    if not isinstance(schema, dict):
        return schema
    opened = dict(schema)
    for keyword, inner in schema.items():
        if keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
            opened[keyword] = [with_any_members(each) for each in inner]
        elif keyword in ("properties", "patternProperties", "dependentSchemas", "$defs"):
            opened[keyword] = {name: with_any_members(each) for name, each in inner.items()}
        elif keyword in ("not", "if", "then", "else", "items", "additionalProperties"):
            opened[keyword] = with_any_members(inner)
    if "properties" in schema and "unevaluatedProperties" not in schema:
        opened.setdefault("additionalProperties", True)
    return opened

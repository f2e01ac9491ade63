"""Inputs for compare_features.py. Nothing was tuned on them: they come from Python's own library
and from a seeded generator."""

import random
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

Json = dict[str, Any]


def repeated(text: str, size: int) -> str:
    data = text.encode()
    return (data * (size // len(data) + 1))[:size].decode(errors="ignore")


@cache
def source_code() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(errors="ignore") for file in files)


def prose(size: int) -> str:
    return repeated(" ".join(" ".join(topics.values()).split()), size)


def drawn_from(letters: str, size: int) -> str:
    return repeated("".join(random.Random(0).choices(letters, k=min(size, 1 << 18))), size)


TEXTS: dict[str, Callable[[int], str]] = {
    "prose": prose,
    "code": lambda size: repeated(source_code(), size),
    "Chinese": lambda size: drawn_from("".join(map(chr, range(0x4E00, 0x5A00))) + "。" * 200, size),
    "one word": lambda size: drawn_from("acgt", size),
    "spaces": lambda size: " " * size,
}


def chat(turns: int, letters: int) -> list[Json]:
    """Ends with the user's turn. A longer chat starts with a shorter one."""
    text = prose((2 * turns - 1) * letters)
    return [
        {"role": ["user", "assistant"][i % 2], "content": text[i * letters :][:letters].strip()}
        for i in range(2 * turns - 1)
    ]


def record_schema(fields: int) -> Json:
    kinds: list[Json] = [
        {"type": "string", "maxLength": 12},
        {"type": "integer", "minimum": 0, "maximum": 9999},
        {"enum": ["open", "closed", "waiting"]},
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    ]
    properties = {f"field_{i}": kinds[i % len(kinds)] for i in range(fields)}
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}

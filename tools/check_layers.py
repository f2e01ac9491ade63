"""Checks that each folder of src/ includes only the folders below it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the top. Front ends reach the library through lathe.h, and may use src/base's utilities.
FRONT_ENDS = ["cli", "server", "hub"]
LIBRARY = [
    "convert",
    "diagnose",
    "engine",
    "backends",
    "models",
    "plan",
    "text",
    "formats",
    "quant",
    "base",
]
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^">]+)[">]')


def may_include(user: tuple[str, ...], used: tuple[str, ...]) -> bool:
    """Both are the parts of a path inside src/."""
    if user[0] == used[0] == "backends":
        return len(used) == 2 or user[1] == used[1]
    layers = [*FRONT_ENDS, "base"] if user[0] in FRONT_ENDS else LIBRARY
    return user[0] in layers and used[0] in layers[layers.index(user[0]) :]


def violations(source: Path) -> Iterator[str]:
    for path in sorted(source.rglob("*")):
        if path.suffix not in {".c", ".h", ".cu", ".cuh", ".cpp"}:
            continue
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            found = [folder / match[1] for folder in (path.parent, source)]
            header = next((each.resolve() for each in found if each.is_file()), None)
            if header is None or not header.is_relative_to(source):
                continue
            if not may_include(path.relative_to(source).parts, header.relative_to(source).parts):
                yield f"{path}:{number}: this folder may not include {match[1]}"


if __name__ == "__main__":
    problems = list(violations(Path(sys.argv[1] if len(sys.argv) > 1 else "src").resolve()))
    sys.exit("\n".join(problems) or None)

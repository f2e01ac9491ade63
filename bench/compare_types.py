#!/usr/bin/env python3
"""Time lathe beside llama.cpp on each of GGUF's smallest types, and print a Markdown table.

Every matrix of a model has the one type. The engines take turns, because a machine's speed drifts.
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from engines import PROMPT_TOKENS, Lathe, Peer, Rates
from gguf import GGMLQuantizationType as Type
from synth_gguf import F8_E4M3, LOW_BIT_TYPES, SHAPES, write_file

TYPES = {kind.name: kind for kind in [*LOW_BIT_TYPES, Type.NVFP4, F8_E4M3]}
SHAPE = SHAPES["llama3-8b"]._replace(layers=2, vocab=32768)


def make_model(folder: Path, name: str) -> Path:
    path = folder / f"llama3-8b-cut-{name.lower()}.gguf"
    if not path.exists():
        # In another process, because the engines would inherit this one's peak of memory.
        with ProcessPoolExecutor(1) as writer:
            writer.submit(write_file, str(path), path.stem, SHAPE, TYPES[name]).result()
    return path


def cells(ours: list[float], theirs: list[float]) -> str:
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    return f"{statistics.median(ours):.0f} | {statistics.median(theirs):.0f} | **{ratio:.2f}x**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, help="a folder for the synthetic models; missing ones are made")
    add("--lathe", type=Path, default="build/lathe")
    add("--llama-cpp", type=Path, required=True, help="its program folder")
    add("--only", nargs="+", choices=TYPES, default=TYPES, metavar="TYPE")
    add("--threads", type=int, required=True)
    add("--rounds", type=int, default=3)
    options = parser.parse_args()
    lathe = Lathe(options.lathe.absolute(), options.threads)
    peer = Peer(options.llama_cpp.absolute(), options.threads)

    print(
        f"| Type | Prompt of {PROMPT_TOKENS} | llama.cpp | Ratio | Generation | llama.cpp | Ratio |"
    )
    print("|---" * 7 + "|")
    for name in options.only:
        model = make_model(options.models.absolute(), name)
        ours: list[Rates] = []
        theirs: list[Rates] = []
        for _ in range(options.rounds):
            ours.append(lathe.rates(model, depth=0))
            theirs.append(peer.rates(model, depth=0))
        prompt = cells([r.prompt for r in ours], [r.prompt for r in theirs])
        generation = cells([r.generation for r in ours], [r.generation for r in theirs])
        print(f"| {name} | {prompt} | {generation} |", flush=True)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Time lathe on several files of one model, each against the first, and print a Markdown table."""

import argparse
import statistics
import time
from pathlib import Path

from compare_cpu import summary
from engines import PROMPT_TOKENS, Lathe, Rates


def seconds_to_inspect(lathe: Lathe, model: Path) -> float:
    start = time.monotonic()
    lathe.run("inspect", model)
    return time.monotonic() - start


def with_ratio(rates: list[float], baseline: list[float]) -> str:
    """The ratio is taken round by round, because a machine's speed drifts."""
    ratio = statistics.median(rate / other for rate, other in zip(rates, baseline, strict=True))
    return f"{summary(rates)} | {ratio:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--lathe", type=Path, default="build/lathe")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    lathe = Lathe(options.lathe.absolute(), options.threads)
    runs: dict[Path, list[Rates]] = {model.absolute(): [] for model in options.models}
    for _ in range(options.rounds):
        for model, rounds in runs.items():
            rounds.append(lathe.rates(model, depth=0))

    print(
        f"| File | Prompt of {PROMPT_TOKENS} | Ratio | Generation | Ratio | MB a token | `inspect`, s |"
    )
    print("|---" * 7 + "|")
    first = next(iter(runs.values()))
    for model, rounds in runs.items():
        prompt = with_ratio([r.prompt for r in rounds], [r.prompt for r in first])
        generation = with_ratio([r.generation for r in rounds], [r.generation for r in first])
        opening = statistics.median(seconds_to_inspect(lathe, model) for _ in rounds)
        megabytes = rounds[0].bytes_per_token / 1e6
        print(f"| {model.name} | {prompt} | {generation} | {megabytes:.0f} | {opening:.3f} |")


if __name__ == "__main__":
    main()

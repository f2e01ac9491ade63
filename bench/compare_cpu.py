#!/usr/bin/env python3
"""Time lathe beside llama.cpp and ik_llama.cpp on one GGUF file, and print a Markdown table.

The engines take turns within each round, because a machine's speed drifts. Build the peers from
source for the processor at hand, and run nothing else meanwhile.

    compare_cpu.py model.gguf --llama-cpp llama.cpp/build/bin --ik-llama-cpp ik_llama.cpp/build/bin
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

PROMPT_TOKENS = 512
GENERATED_TOKENS = 64
BATCH = 8
PROMPT = f"Prompt of {PROMPT_TOKENS}, tokens/s"
SINGLE = "Generation, batch 1, tokens/s"
BATCHED = f"Generation, batch {BATCH}, tokens/s"
MEMORY = "Peak resident memory, MB"

Figures = dict[str, float]


class Outcome(NamedTuple):
    output: str
    log: str
    peak_megabytes: float


def run(*command: object) -> Outcome:
    words = [str(word) for word in command]
    with tempfile.TemporaryDirectory() as folder:  # a peer leaves a log in its working folder
        output, log = Path(folder, "output"), Path(folder, "errors")
        with output.open("w") as out, log.open("w") as errors:
            process = subprocess.Popen(words, stdout=out, stderr=errors, cwd=folder)
            _, status, usage = os.wait4(process.pid, 0)
        outcome = Outcome(
            output.read_text(), log.read_text(errors="replace"), usage.ru_maxrss * 1024 / 1e6
        )
    if status:
        sys.exit(f"{' '.join(words)} failed:\n{outcome.log[-2000:]}")
    return outcome


def time_lathe(program: Path, model: Path, threads: int) -> Figures:
    bench = [program, "bench", model, "--device", "cpu", "--threads", threads, "--json"]
    bench += ["--repeat", 1, "--generate", GENERATED_TOKENS]
    output, _, memory = run(*bench, "--prompt", PROMPT_TOKENS)
    prompt, single = (row["tokens_per_second"] for row in json.loads(output))
    output = run(*bench, "--prompt", 0, "--batch", BATCH).output
    batched = json.loads(output)[0]["tokens_per_second"]
    return {PROMPT: prompt, SINGLE: single, BATCHED: batched, MEMORY: memory}


def time_peer(folder: Path, model: Path, threads: int, repack: bool = False) -> Figures:
    """Both peers use flash attention unless told otherwise. Only ik_llama.cpp has -rtr."""
    common = ["-m", model, "-t", threads]
    sizes = ["-p", PROMPT_TOKENS, "-n", GENERATED_TOKENS, "-r", 1, "-o", "json"]
    output, _, memory = run(
        folder / "llama-bench", *common, *sizes, *(["-rtr", 1] if repack else [])
    )
    prompt, single = (row["avg_ts"] for row in json.loads(output))
    sizes = ["-c", 2048, "-npp", 1, "-ntg", GENERATED_TOKENS, "-npl", BATCH]
    sizes += ["-rtr"] if repack else []
    output, log, _ = run(folder / "llama-batched-bench", *common, *sizes)
    table = [line.split("|") for line in (output + log).splitlines() if line.startswith("|")]
    column = [title.strip() for title in table[0]].index("S_TG t/s")
    return {PROMPT: prompt, SINGLE: single, BATCHED: float(table[-1][column]), MEMORY: memory}


def summary(values: list[float]) -> str:
    digits = 0 if min(values) >= 100 else 1
    return "{:.{d}f} ({:.{d}f}-{:.{d}f})".format(
        statistics.median(values), min(values), max(values), d=digits
    )


def print_table(results: dict[str, dict[str, list[float]]]) -> None:
    """Each cell is a median and a range; a peer's cell adds lathe's median divided by its own."""
    print("| Work | " + " | ".join(results) + " |")
    print("|---" * (len(results) + 1) + "|")
    for work, ours in results["lathe"].items():
        cells = [summary(ours)]
        for peer in list(results.values())[1:]:
            ratio = statistics.median(ours) / statistics.median(peer[work])
            cells.append(f"{summary(peer[work])}, **{ratio:.2f}x**")
        print(f"| {work} | " + " | ".join(cells) + " |")


def main() -> None:
    def absolute(path: str) -> Path:
        return Path(path).absolute()

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=absolute)
    parser.add_argument("--lathe", type=absolute, default="build/lathe")
    parser.add_argument("--llama-cpp", type=absolute, required=True, help="its program folder")
    parser.add_argument("--ik-llama-cpp", type=absolute, help="its program folder")
    parser.add_argument("--limits", type=absolute, help="limits_avx512.c, built")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    engines: dict[str, Callable[[Path, int], Figures]] = {
        "lathe": partial(time_lathe, arguments.lathe),
        "llama.cpp": partial(time_peer, arguments.llama_cpp),
    }
    if arguments.ik_llama_cpp:
        engines["ik_llama.cpp"] = partial(time_peer, arguments.ik_llama_cpp)
        engines["ik_llama.cpp -rtr"] = partial(time_peer, arguments.ik_llama_cpp, repack=True)
    results: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in engines}
    for _ in range(arguments.rounds):
        if arguments.limits:
            limits = run("env", f"OMP_NUM_THREADS={arguments.threads}", arguments.limits)
            print(limits.output, end="", flush=True)
        for name, engine in engines.items():
            figures = engine(arguments.model, arguments.threads)
            print(name, *(f"{value:.1f}" for value in figures.values()), file=sys.stderr)
            for work, value in figures.items():
                results[name][work].append(value)
    print_table(results)


if __name__ == "__main__":
    main()

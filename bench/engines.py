"""How compare_cpu.py times each engine, through the engine's own programs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

PROMPT_TOKENS = 512
GENERATED_TOKENS = 32
BATCH = 8
# The synthetic vocabulary has no merges, so each of these 128 bytes is a token.
FIRST_PROMPT = "The quick brown fox jumps again." * 4


class Outcome(NamedTuple):
    output: str
    log: str
    peak_megabytes: float
    seconds_to_output: float


class Rates(NamedTuple):
    prompt: float
    generation: float
    peak_megabytes: float
    bytes_per_token: float = 0  # that generation reads; only lathe says


def run(*command: object) -> Outcome:
    words = [str(word) for word in command]
    # A peer leaves a log in its working folder.
    with tempfile.TemporaryDirectory() as folder, Path(folder, "errors").open("w+b") as errors:
        start = time.monotonic()
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, cwd=folder
        )
        assert process.stdout
        output = process.stdout.read(1)
        seconds = time.monotonic() - start
        output += process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        errors.seek(0)
        log = errors.read().decode(errors="replace")
    if status:
        sys.exit(f"{' '.join(words)} failed:\n{log[-2000:]}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Outcome(output.decode(errors="replace"), log, peak_bytes / 1e6, seconds)


def last_row(outcome: Outcome, title: str) -> float:
    """A figure from the Markdown table that a peer prints."""
    lines = (outcome.output + outcome.log).splitlines()
    table = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|")]
    titles = next(row for row in table if title in row)
    return float(table[-1][titles.index(title)])


@dataclass(frozen=True)
class Lathe:
    program: Path
    threads: int
    level: str = ""  # for LATHE_CPU

    def run(self, command: str, model: Path, *options: object) -> Outcome:
        program = ["env", f"LATHE_CPU={self.level}", self.program, command, model]
        return run(*program, "--device", "cpu", "--threads", self.threads, *options)

    def bench(self, model: Path, *options: object) -> Outcome:
        sizes = ["--repeat", 1, "--generate", GENERATED_TOKENS]
        return self.run("bench", model, "--json", *sizes, *options)

    def rates(self, model: Path, depth: int) -> Rates:
        outcome = self.bench(model, "--prompt", PROMPT_TOKENS, "--depth", depth)
        prompt, generation = json.loads(outcome.output)
        rate = generation["tokens_per_second"]
        read = generation["bytes_per_second"] / rate
        return Rates(prompt["tokens_per_second"], rate, outcome.peak_megabytes, read)

    def batched_rate(self, model: Path) -> float:
        outcome = self.bench(model, "--prompt", 0, "--batch", BATCH)
        return float(json.loads(outcome.output)[0]["tokens_per_second"])

    def first_token_seconds(self, model: Path) -> float:
        options = ["--raw", "--max-tokens", 1, "--context", 512, "--temperature", 0]
        return self.run("run", model, FIRST_PROMPT, *options).seconds_to_output


@dataclass(frozen=True)
class Peer:
    """Both peers use flash attention unless told otherwise."""

    folder: Path
    threads: int
    is_ik: bool = False
    repacks: bool = False  # ik_llama.cpp's -rtr, with Q, K and V merged

    def run(self, program: str, model: Path, *options: object) -> Outcome:
        repack = ["-rtr", "1", "-mqkv", "1"] if program == "llama-bench" else ["-rtr", "-mqkv"]
        common = ["-m", model, "-t", self.threads, *(repack if self.repacks else [])]
        return run(self.folder / program, *common, *options)

    def rates(self, model: Path, depth: int) -> Rates:
        if self.is_ik and depth:  # its llama-bench has no depth
            sizes = ["-c", depth + PROMPT_TOKENS, "-ub", PROMPT_TOKENS, "-n", GENERATED_TOKENS]
            outcome = self.run("llama-sweep-bench", model, *sizes)
            prompt, generation = (last_row(outcome, title) for title in ("S_PP t/s", "S_TG t/s"))
        else:
            sizes = ["-p", PROMPT_TOKENS, "-n", GENERATED_TOKENS, *(["-d", depth] if depth else [])]
            runs = 2 if self.is_ik else 1  # it warms up with one token, and the others with all
            outcome = self.run("llama-bench", model, *sizes, "-r", runs, "-o", "json")
            prompt, generation = (row["samples_ts"][-1] for row in json.loads(outcome.output))
        return Rates(prompt, generation, outcome.peak_megabytes)

    def batched_rate(self, model: Path) -> float:
        sizes = ["-c", 2048, "-npp", 1, "-ntg", GENERATED_TOKENS, "-npl", BATCH]
        return last_row(self.run("llama-batched-bench", model, *sizes), "S_TG t/s")

    def first_token_seconds(self, model: Path) -> float:
        program = ["llama-cli"] if self.is_ik else ["llama-completion", "-no-cnv", "-fit", "off"]
        options = ["-p", FIRST_PROMPT, "-n", 1, "-c", 512, "--temp", 0]
        quiet = ["--no-warmup", "--no-display-prompt"]
        return self.run(program[0], model, *program[1:], *options, *quiet).seconds_to_output


Engine = Lathe | Peer

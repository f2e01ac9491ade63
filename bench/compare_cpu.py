#!/usr/bin/env python3
"""Time lathe beside llama.cpp and ik_llama.cpp, print a Markdown table and draw a chart.

The engines take turns within each round, because a machine's speed drifts. Build the peers from
source for the processor at hand, and run nothing else meanwhile. docs/performance.md has the rest.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import gguf
from chart import draw_ratios
from engines import BATCH, PROMPT_TOKENS, Engine, Lathe, Peer, run

BENCH = Path(__file__).absolute().parent
DENSE = "qwen2.5-1.5b"
SPARSE = ["qwen3-moe-small", "gemma4-moe-small", "qwen3.5-moe-small", "gpt-oss-small"]
DEPTH = 16384
DEEP = f"{DENSE}-seventh"  # as a peer takes many minutes to fill the whole model to that depth
US = "lathe"


@dataclass
class Row:
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by engine
    limit: str = ""  # the key in the output of limits.c that bounds lathe's rate
    work_per_token: float = 0  # in that limit's unit
    less_is_better: bool = False

    def median(self, engine: str) -> float:
        return statistics.median(self.figures[engine])

    def ratio(self) -> float:
        """How many times better than the best peer lathe is."""
        peers = [self.median(engine) for engine in self.figures if engine != US]
        return min(peers) / self.median(US) if self.less_is_better else self.median(US) / max(peers)


@dataclass
class Trial:
    name: str
    model: Path
    engines: dict[str, Engine]
    depth: int = 0
    is_thorough: bool = False  # adds a batch and the first token
    peak_megabytes: float = 0  # of lathe's resident memory
    build: str = "native"


def prompt_work(model: Path) -> tuple[str, float]:
    """The limit that bounds a prompt, and the operations that each token needs of the weights."""
    reader = gguf.GGUFReader(model)
    counts = {key.split(".")[-1]: value for key, value in reader.fields.items()}
    matrices = [t for t in reader.tensors if t.name.startswith("blk.") and len(t.shape) > 1]
    # Of the last layer, a prompt's tokens need only attention.
    last = f"blk.{counts['block_count'].contents() - 1}."
    matrices = [t for t in matrices if not t.name.startswith((f"{last}ffn", f"{last}attn_output"))]
    weights = 0.0
    for matrix in matrices:
        is_experts = len(matrix.shape) == 3
        used = counts["expert_used_count"].contents() / int(matrix.shape[2]) if is_experts else 1
        weights += matrix.n_elements * used
    is_quantised = any(gguf.GGML_QUANT_SIZES[t.tensor_type][0] > 1 for t in matrices)
    is_16_bit = any(gguf.GGML_QUANT_SIZES[t.tensor_type] == (1, 2) for t in matrices)
    return "int8" if is_quantised else "int16" if is_16_bit else "float", 2 * weights


def run_trial(trial: Trial, rows: dict[str, Row]) -> None:
    model = trial.model
    with model.open("rb") as file:  # into the file cache, so that the first engine pays no more
        while file.read(1 << 24):
            pass
    prompt = rows[f"{trial.name}, prompt of {PROMPT_TOKENS}"]
    generation = rows[f"{trial.name}, generation"]
    if not prompt.limit:
        # In another process, because the engines would inherit this one's peak of memory.
        with ProcessPoolExecutor(1) as reader:
            limit, prompt.work_per_token = reader.submit(prompt_work, model).result()
        prompt.limit, generation.limit = f"{trial.build} {limit}", f"{trial.build} bytes"
    for name, engine in trial.engines.items():
        rates = engine.rates(model, trial.depth)
        print(trial.name, name, f"{rates.prompt:.1f} {rates.generation:.1f}", file=sys.stderr)
        prompt.figures[name].append(rates.prompt)
        generation.figures[name].append(rates.generation)
        generation.work_per_token = rates.bytes_per_token or generation.work_per_token
        if name == US:
            trial.peak_megabytes = max(trial.peak_megabytes, rates.peak_megabytes)
        if not trial.is_thorough:
            continue
        batched = rows[f"{trial.name}, generation, batch {BATCH}"]
        batched.figures[name].append(engine.batched_rate(model))
        batched.limit, batched.work_per_token = generation.limit, generation.work_per_token / BATCH
        first = rows[f"{trial.name}, seconds to the first token"]
        first.figures[name].append(engine.first_token_seconds(model))
        first.less_is_better = True


def measure_limits(build: str, threads: int) -> dict[str, float]:
    flags = ["-mavx2", "-mfma"] if build == "avx2" else ["-march=native"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        source = [f"-I{BENCH.parent / 'src'}", BENCH / "limits.c"]
        run("cc", "-O2", "-fopenmp", *flags, *source, "-o", program)
        limits = json.loads(
            run("env", f"OMP_NUM_THREADS={threads}", "OMP_PROC_BIND=true", program).output
        )
    limits["int16"] = limits["int8"] / 2  # the same instructions, on half as many values
    return {f"{build} {name}": limit for name, limit in limits.items()}


def summary(values: list[float]) -> str:
    digits = 0 if min(values) >= 100 else 1 if min(values) >= 10 else 2
    return "{:.{d}f} ({:.{d}f}-{:.{d}f})".format(
        statistics.median(values), min(values), max(values), d=digits
    )


def print_table(rows: dict[str, Row], limits: dict[str, list[float]]) -> None:
    engines = list(dict.fromkeys(engine for row in rows.values() for engine in row.figures))
    print("| Work | " + " | ".join(engines) + " | Against the best | Share of the limit |")
    print("|---" * (len(engines) + 3) + "|")
    for title, row in rows.items():
        cells = [summary(row.figures[e]) if e in row.figures else "" for e in engines]
        share = ""
        if row.limit in limits:
            share = f"{row.median(US) * row.work_per_token / max(limits[row.limit]):.0%}"
        print(f"| {title} | " + " | ".join(cells) + f" | **{row.ratio():.2f}x** | {share} |")
    for name, values in limits.items():
        print(f"{name}, G a second: {summary([value / 1e9 for value in values])}")


def engines_for(lathe: Lathe, llama_cpp: Path, ik: Path | None) -> dict[str, Engine]:
    engines: dict[str, Engine] = {US: lathe, "llama.cpp": Peer(llama_cpp, lathe.threads)}
    if ik:
        engines["ik_llama.cpp"] = Peer(ik, lathe.threads, is_ik=True)
        engines["ik -rtr"] = Peer(ik, lathe.threads, is_ik=True, repacks=True)
    return engines


def list_trials(options: argparse.Namespace) -> list[Trial]:
    def path_of(name: str) -> Path:
        return Path(options.models, f"{name}.gguf")

    lathe = Lathe(options.lathe, options.threads)
    engines = engines_for(lathe, options.llama_cpp, options.ik_llama_cpp)
    trials = [
        Trial(DENSE, path_of(DENSE), engines, is_thorough=True),
        Trial(f"{DEEP} at depth {DEPTH:,}", path_of(DEEP), engines, DEPTH),
        *(Trial(name, path_of(name), engines) for name in SPARSE),
        *(Trial(path.stem, path, engines) for path in options.also),
    ]
    if options.avx2:
        narrow = engines_for(Lathe(options.lathe, options.threads, "avx2"), *options.avx2)
        trials.append(Trial(f"{DENSE} on AVX2", path_of(DENSE), narrow, build="avx2"))
    return [trial for trial in trials if not options.only or trial.name in options.only]


def parse_options() -> argparse.Namespace:
    def absolute(path: str) -> Path:
        return Path(path).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=absolute, help="a folder for the synthetic models; missing ones are made")
    add("--lathe", type=absolute, default="build/lathe")
    add("--llama-cpp", type=absolute, required=True, help="its program folder")
    add("--ik-llama-cpp", type=absolute, help="its program folder")
    add("--avx2", type=absolute, nargs=2, metavar="FOLDER", help="the two, built for AVX2 only")
    add("--also", type=absolute, nargs="+", default=[], metavar="GGUF", help="other files to time")
    add("--only", nargs="+", metavar="NAME", help="rows to keep, by their text before the comma")
    add("--chart", type=absolute, help="an SVG file to write")
    add("--threads", type=int, required=True, help="the number of physical cores suits all three")
    add("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    trials = list_trials(options)
    for model in {trial.model for trial in trials} - set(options.also):
        if not model.exists():
            subprocess.run([sys.executable, BENCH / "synth_gguf.py", model.stem, model], check=True)
    rows: dict[str, Row] = defaultdict(Row)
    limits: dict[str, list[float]] = defaultdict(list)
    builds = sorted({trial.build for trial in trials}) if os.uname().machine == "x86_64" else []
    for _ in range(options.rounds):
        for build in builds:
            for name, limit in measure_limits(build, options.threads).items():
                limits[name].append(limit)
        for trial in trials:
            run_trial(trial, rows)
    print_table(rows, limits)
    for trial in trials:
        size = trial.model.stat().st_size / 1e6
        print(f"{trial.name}: {trial.peak_megabytes:.0f} MB resident for a file of {size:.0f} MB")
    if options.chart:
        ratios = {title: row.ratio() for title, row in rows.items()}
        options.chart.write_text(draw_ratios("lathe against the best peer in each row", ratios))


if __name__ == "__main__":
    main()

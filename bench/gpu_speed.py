"""How check_gpu.py times each engine, and its stages that measure, but for the table."""

import json
import os
import re
import statistics
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import serve_load
from gpu_rig import Rig, RunError, Settings, find_tool


class Work(NamedTuple):
    batch: int = 1
    depth: int = 0
    prompt: int = 0  # tokens; 0 times generation

    def __str__(self) -> str:
        if self.prompt:
            return f"prompt {self.prompt}"
        return f"depth {self.depth}" if self.depth else f"batch {self.batch}"


ONE, EIGHT, MANY, DEEP = Work(), Work(8), Work(64), Work(depth=8192)
PROMPT, LONG_PROMPT = Work(prompt=512), Work(prompt=4096)

CPU_THREADS = 8  # of each engine, with experts on the CPU
MEMORY_MODELS = ["llama3-8b", "qwen3-30b-a3b", "qwen2.5-1.5b", "llama3-8b-iq2_xxs"]

# For each name in LATHE_CUDA_TUNE, the values to try and the work that it bears on.
TUNINGS = {
    "attention_blocks": ([1, 4], [DEEP, EIGHT]),
    "attention_splits": ([16, 64], [DEEP]),
    "token_split_keys": ([128, 512], [DEEP]),
    "prompt_keys": ([32, 64], [LONG_PROMPT]),
    "prompt_split_keys": ([512], [PROMPT]),
}
SWITCHES = ["LATHE_CUDA_GRAPHS", "LATHE_CUDA_OVERLAP", "LATHE_CUDA_RUN_AHEAD"]


class Rate(NamedTuple):
    tokens: float  # a second
    bytes_read: float  # a second, in generation
    cache_bytes: float


def as_run(rig: Rig, work: Work, cpu_experts: int = 0) -> tuple[Work, int]:
    """With the tokens to generate."""
    if rig.rehearsal:
        return Work(min(work.batch, 2), work.depth // 512, work.prompt // 256), 2
    return work, 32 if cpu_experts else 128


class Load(NamedTuple):
    """The sizes of works that share one load of a model: one depth, and at most one prompt."""

    batches: list[int]
    depth: int
    prompt: int
    tokens: int  # to generate


def load_for(rig: Rig, works: Sequence[Work], cpu_experts: int) -> Load:
    sized = [as_run(rig, work, cpu_experts) for work in works]
    (depth,) = {work.depth for work, _ in sized}
    (prompt,) = {work.prompt for work, _ in sized if work.prompt} or {0}
    tokens = max(0 if work.prompt else tokens for work, tokens in sized)
    return Load(sorted({work.batch for work, _ in sized}), depth, prompt, tokens)


def listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def run_bench(
    rig: Rig, model: Path, load: Load, options: Sequence[object], settings: Settings | None = None
) -> dict[Work, Rate]:
    sizes = ["--prompt", load.prompt, "--generate", load.tokens, "--depth", load.depth]
    sizes += ["--batch", listed(load.batches)]
    command = [*rig.ours("lathe", settings), "bench", model, "--device", "cuda", "--json"]
    result = rig.run(*command, *sizes, *options)
    cache = re.search(r"shared cache of \d+ tokens, up to (\d+) MB", result.stderr)
    if not cache:
        raise RunError(f"lathe bench did not say how large its cache is:\n{result.stderr}")
    if "run on the CPU" in result.stderr and "--cpu-experts" not in options:
        raise RunError("the model does not fit on this GPU")
    rates = {}
    for row in json.loads(result.stdout):
        work = Work(row["batch"], row["depth"], row["tokens"] if row["test"] == "prompt" else 0)
        read = row.get("bytes_per_second", 0)
        rates[work] = Rate(row["tokens_per_second"], read, int(cache[1]) * 1e6)
    return rates


def lathe_rates(
    rig: Rig,
    model: Path,
    works: Sequence[Work],
    cpu_experts: int = 0,
    settings: Settings | None = None,
) -> dict[Work, Rate]:
    """In one run, which also spends time on the prompt at each batch size."""
    options: list[object] = ["--repeat", 1 if rig.rehearsal else 3]
    if cpu_experts:
        options += ["--cpu-experts", cpu_experts, "--threads", 1 if rig.rehearsal else CPU_THREADS]
    rates = run_bench(rig, model, load_for(rig, works, cpu_experts), options, settings)
    return {work: rates[as_run(rig, work)[0]] for work in works}


def time_lathe(rig: Rig, model: Path, work: Work, settings: Settings | None = None) -> Rate:
    return lathe_rates(rig, model, [work], settings=settings)[work]


def run_llama_bench(rig: Rig, command: list[object], load: Load, steps: str) -> dict[Work, float]:
    """At the best of the steps' sizes."""
    sizes = ["-p", load.prompt, "-n", load.tokens, "-d", load.depth, "-ub", steps]
    rates: dict[Work, float] = {}
    for row in json.loads(rig.run(*command, "-fa", 1, *sizes, "-r", 3, "-o", "json").stdout):
        if not rig.rehearsal and "CUDA" not in row["backends"]:
            raise RunError(f"this llama.cpp runs on {row['backends']}, not CUDA")
        work = Work(1, row["n_depth"], row["n_prompt"])
        rates[work] = max(rates.get(work, 0), statistics.median(row["samples_ts"]))
    return rates


def run_batched_bench(rig: Rig, command: list[object], load: Load) -> dict[Work, float]:
    # It can exit before its logging thread has printed, so a brief run follows as well as warms up.
    brief = max(load.tokens // 16, 1)
    sizes = ["-c", max(load.batches) * 256, "-npp", 1, "-npl", listed(load.batches)]
    sizes += ["-ntg", listed([brief, load.tokens, brief]), "--output-format", "jsonl"]
    pattern = rf'"tg": {load.tokens}, "pl": (\d+),.*"speed_tg": ([\d.]+),'
    for _ in range(20 if rig.rehearsal else 2):
        result = rig.run(*command, "-fa", "on", *sizes)
        found = re.findall(pattern, result.stdout + result.stderr)
        if len(found) == len(load.batches):
            return {Work(int(batch)): float(rate) for batch, rate in found}
    raise RunError(f"llama-batched-bench left out a rate:\n{result.stderr[-2000:]}")


def peer_rates(
    rig: Rig, folder: Path, model: Path, works: Sequence[Work], cpu_experts: int
) -> Iterator[tuple[Work, float]]:
    """With flash attention: one run for lone sequences, and then one for batches."""
    common = ["-m", model, "-ngl", 99, *(["-ncmoe", cpu_experts] if cpu_experts else [])]
    if cpu_experts or rig.rehearsal:
        common += ["-t", 1 if rig.rehearsal else CPU_THREADS]
    if lone := [work for work in works if work.batch == 1]:
        is_long = any(work.prompt > PROMPT.prompt for work in lone)
        # Experts are copied to the GPU for each step of a prompt, so small steps cannot win.
        steps = "2048" if cpu_experts else "512,2048" if is_long else "512"
        load = load_for(rig, lone, cpu_experts)
        rates = run_llama_bench(rig, [folder / "llama-bench", *common], load, steps)
        yield from ((work, rates[as_run(rig, work)[0]]) for work in lone)
    if batches := [work for work in works if work.batch > 1]:
        load = load_for(rig, batches, cpu_experts)
        rates = run_batched_bench(rig, [folder / "llama-batched-bench", *common], load)
        yield from ((work, rates[as_run(rig, work)[0]]) for work in batches)


def measure_bandwidth(rig: Rig) -> None:
    if rig.rehearsal:
        rig.omit("the bandwidth, which needs a GPU")
        return
    output = rig.run(*rig.ours("decode_floor")).stdout
    print(output)
    rig.bandwidth = float(output.split()[2]) * 1e9


@contextmanager
def watching_memory() -> Iterator[list[float]]:
    """Afterwards, the list holds the most bytes that the GPU gained meanwhile, if that is known."""
    gained: list[float] = []
    tool = find_tool("nvidia-smi")
    if not tool:
        yield gained
        return
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = [tool, "-i", gpu, "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    before = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    with subprocess.Popen([*query, "-lms", "50"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield gained
        finally:
            watcher.terminate()
        readings = [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]
    if readings and before.isdigit():
        gained.append((max(readings) - int(before)) * 2**20)


def report_memory(rig: Rig, name: str) -> None:
    model = rig.model(name)
    load = Load([2], 0, 2, 2) if rig.rehearsal else Load([MANY.batch], 0, 64, 16)
    with watching_memory() as gained:
        cache = run_bench(rig, model, load, ["--repeat", 1]).popitem()[1].cache_bytes
    if not gained:
        rig.omit(f"the device memory of {name}, which needs nvidia-smi")
        return
    bound = 1.1 * model.stat().st_size + cache + 1e9
    verdict = rig.verdict(f"{name}: device memory", gained[0] <= bound)
    print(f"{name}: {gained[0] / 1e6:.0f} MB, of at most {bound / 1e6:.0f} MB: {verdict}")


def check_memory(rig: Rig) -> None:
    """In runs of its own, as watching may cost speed."""
    for name in rig.chosen(MEMORY_MODELS):
        try:
            report_memory(rig, name)
        except RunError as error:
            rig.fail(f"{name}: device memory", error)


def compare_servers(rig: Rig) -> None:
    if not rig.llama_cpp or not (rig.llama_cpp / serve_load.PEER).is_file():
        rig.omit(f"the servers, which need a folder with {serve_load.PEER}")
        return
    model = rig.model("qwen2.5-1.5b")
    crowds = [1, 2, 3] if rig.rehearsal else [1, 8, 64]
    tokens = as_run(rig, ONE)[1]
    options = Namespace(
        lathe=rig.build / "lathe", llama_cpp=rig.llama_cpp, model=model, device="cuda"
    )
    options.threads = 1 if rig.rehearsal else min(os.cpu_count() or 1, 8)
    options.peer_options, options.prompt, options.generate = "", 8, 2 * tokens
    bursts: dict[tuple[str, int], list[serve_load.Burst]] = {}
    benches = []
    for _ in range(rig.rounds):
        for engine in (serve_load.LATHE, serve_load.PEER):
            command = serve_load.server_command(engine, options, max(crowds), 2 * tokens + 256)
            if engine == serve_load.LATHE:
                command = [*map(str, rig.ours("lathe")), *command[1:]]
            with serve_load.running(command) as port:
                for crowd in crowds:
                    serve_load.run_burst(port, crowd, options)  # records the graphs
                    burst = serve_load.run_burst(port, crowd, options)
                    bursts.setdefault((engine, crowd), []).append(burst)
        benches.append({crowd: time_lathe(rig, model, Work(crowd)).tokens for crowd in crowds})
    serve_load.report_bursts(bursts, benches)
    ours, theirs = (
        statistics.median(burst.output_rate() for burst in bursts[engine, crowds[1]])
        for engine in (serve_load.LATHE, serve_load.PEER)
    )
    bench = statistics.median(rates[crowds[1]] for rates in benches)
    for name, other, target in (("llama-server", theirs, 1.5), ("lathe bench", bench, 0.9)):
        verdict = rig.verdict(f"serving beside {name}", ours >= target * other)
        print(f"At {crowds[1]} clients, {ours / other:.2f}x {name}: {target}x {verdict}")


def variants() -> Iterator[tuple[str, Settings, list[Work]]]:
    for switch in SWITCHES:
        yield f"{switch}=0", {switch: "0"}, [ONE, EIGHT]
    for name, (values, works) in TUNINGS.items():
        for value in values:
            yield f"{name}={value}", {"LATHE_CUDA_TUNE": f"{name}={value}"}, works


def sweep(rig: Rig) -> None:
    """Changes one setting at a time. A variant is timed only if `verify` finds no fault."""
    model, small = rig.model("qwen2.5-1.5b"), rig.model("tiny" if rig.rehearsal else "qwen2")
    defaults: dict[Work, float] = {}
    print("| Variant | Work | Tokens/s | To the default |\n| --- | --- | --- | --- |")
    for name, settings, works in variants():
        if not rig.keeps(name):
            continue
        if time.monotonic() > rig.deadline - 30:
            rig.omit(f"{name}, for lack of time")
            continue
        try:
            rig.verify(name, *rig.ours("lathe", settings), *verify_arguments(rig, small))
            for work in works:
                if work not in defaults:
                    defaults[work] = time_lathe(rig, model, work).tokens
                rate = time_lathe(rig, model, work, settings).tokens
                print(f"| {name} | {work} | {rate:.0f} | {rate / defaults[work]:.3f} |", flush=True)
        except RunError as error:
            rig.fail(name, error)


def verify_arguments(rig: Rig, model: Path) -> list[object]:
    return [
        "verify",
        model,
        "--device",
        "cuda",
        *(["--prompt", "A river"] if rig.rehearsal else []),
    ]

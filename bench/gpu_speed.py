"""The stages of check_gpu.py that time things."""

import json
import os
import re
import statistics
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import serve_load
from gpu_rig import Rig, RunError, Settings, find_tool
from serve_load import median_and_range, print_table


class Work(NamedTuple):
    batch: int = 1
    depth: int = 0
    prompt: int = 0  # tokens; 0 times generation

    def __str__(self) -> str:
        if self.prompt:
            return f"prompt of {self.prompt}"
        return f"generation, batch {self.batch}" + (f", depth {self.depth}" if self.depth else "")


ONE, EIGHT, MANY, DEEP = Work(), Work(8), Work(64), Work(depth=8192)
PROMPT, LONG_PROMPT = Work(prompt=512), Work(prompt=4096)

# The ratios to llama.cpp that lathe aims for.
DENSE = {ONE: 1.5, EIGHT: 2, Work(32): 2, MANY: 2, DEEP: 1.4, PROMPT: 2, LONG_PROMPT: 2}
AHEAD = {ONE: 1.0, EIGHT: 1.0, PROMPT: 1.0}
TARGETS = {
    "dense": {"qwen2.5-1.5b": DENSE, "llama3-8b": DENSE},
    "experts": {"qwen3-30b-a3b": {ONE: 1.5, EIGHT: 2, PROMPT: 2, LONG_PROMPT: 2}},
    "designs": {"gemma4-moe-small": AHEAD, "qwen3.5-moe-small": AHEAD, "gpt-oss-small": AHEAD},
}

# For each name in LATHE_CUDA_TUNE, the values to try and the work that it bears on.
TUNINGS = {
    "attention_blocks": ([1, 4], [DEEP, EIGHT]),
    "attention_splits": ([16, 64], [DEEP]),
    "token_split_keys": ([128, 512], [DEEP]),
    "prompt_keys": ([32, 64], [LONG_PROMPT]),
    "prompt_split_keys": ([512], [PROMPT]),
    "dot_warps": ([4, 8], [ONE]),
    "dot_fill": ([45, 180, 360], [ONE]),
    "dot_resident": ([16, 64], [ONE]),
    "dot_prefetch": ([0, 16384, 65536], [ONE]),
    "dot_shared_kb": ([0], [ONE]),
    "dot_tokens": ([0, 4], [ONE, Work(4)]),
    "gate_team": ([2], [ONE]),
    "fused_gate": ([0], [ONE]),
    "tile_warps": ([2, 8], [EIGHT, MANY]),
    "tile_resident": ([4, 16, 24], [EIGHT, MANY]),
    "tile_fill": ([0, 180], [EIGHT, MANY]),
    "tile_prefetch": ([0, 8192, 32768], [EIGHT, MANY]),
    "tile_tokens": ([8, 32], [MANY]),
    "split_tokens": ([0, 128, 512], [EIGHT, MANY]),
    "stage_warps": ([8], [EIGHT, MANY]),
    "blas_tokens": ([0, 65, 1024], [PROMPT]),
    "panel_mb": ([32, 512], [PROMPT]),
}
SWITCHES = ["LATHE_CUDA_GRAPHS", "LATHE_CUDA_OVERLAP", "LATHE_CUDA_RUN_AHEAD"]


class Rate(NamedTuple):
    tokens: float  # a second
    bytes_read: float  # a second, in generation
    cache_bytes: float


def as_run(rig: Rig, work: Work) -> tuple[Work, int]:
    """With the tokens to generate."""
    if rig.rehearsal:
        return Work(min(work.batch, 2), work.depth // 512, work.prompt // 256), 2
    return work, 128


def time_lathe(rig: Rig, model: Path, work: Work, settings: Settings | None = None) -> Rate:
    work, tokens = as_run(rig, work)
    sizes = ["--prompt", work.prompt, "--generate", 0 if work.prompt else tokens]
    sizes += ["--batch", work.batch, "--depth", work.depth, "--repeat", 1 if rig.rehearsal else 3]
    result = rig.run(
        *rig.ours("lathe", settings), "bench", model, "--device", "cuda", "--json", *sizes
    )
    (row,) = json.loads(result.stdout)
    cache = re.search(r"shared cache of \d+ tokens, up to (\d+) MB", result.stderr)
    if not cache:
        raise RunError(f"lathe bench did not say how large its cache is:\n{result.stderr}")
    if "run on the CPU" in result.stderr:
        raise RunError("the model does not fit on this GPU")
    return Rate(row["tokens_per_second"], row.get("bytes_per_second", 0), int(cache[1]) * 1e6)


def time_peer(rig: Rig, folder: Path, model: Path, work: Work) -> float:
    """With flash attention, and the better of its usual and its large step for a long prompt."""
    steps = "512,2048" if work.prompt > PROMPT.prompt else "512"
    work, tokens = as_run(rig, work)
    common = ["-m", model, "-ngl", 99, *(["-t", 1] if rig.rehearsal else [])]
    if work.batch > 1:
        # The first run warms it up.
        sizes = ["-c", work.batch * 256, "-npp", 1, "-ntg", tokens]
        sizes += ["-npl", f"{work.batch},{work.batch}", "--output-format", "jsonl"]
        for _ in range(20):  # it can exit before its logging thread has printed
            result = rig.run(folder / "llama-batched-bench", *common, "-fa", "on", *sizes)
            if rates := re.findall(r'"speed_tg": ([\d.]+)', result.stdout + result.stderr)[1:]:
                return float(rates[0])
        raise RunError(f"llama-batched-bench gave no rate:\n{result.stderr[-2000:]}")
    sizes = ["-p", work.prompt, "-n", 0 if work.prompt else tokens, "-d", work.depth, "-ub", steps]
    result = rig.run(folder / "llama-bench", *common, "-fa", 1, *sizes, "-r", 3, "-o", "json")
    rows = json.loads(result.stdout)
    if not rig.rehearsal and "CUDA" not in rows[0]["backends"]:
        raise RunError(f"this llama.cpp runs on {rows[0]['backends']}, not CUDA")
    return float(max(statistics.median(row["samples_ts"]) for row in rows))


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


def report_memory(rig: Rig, name: str, model: Path) -> None:
    """In a run of its own, as watching may cost speed."""
    with watching_memory() as gained:
        cache = time_lathe(rig, model, MANY).cache_bytes
    if not gained:
        rig.omit(f"the device memory of {name}, which needs nvidia-smi")
        return
    bound = 1.1 * model.stat().st_size + cache + 1e9
    verdict = rig.verdict(f"{name}: device memory", gained[0] <= bound)
    print(f"Device memory: {gained[0] / 1e6:.0f} MB, of at most {bound / 1e6:.0f} MB: {verdict}\n")


def compare_work(rig: Rig, name: str, work: Work, target: float) -> list[object]:
    model = rig.model(name)
    ours, theirs = [], []
    for _ in range(rig.rounds):
        ours.append(time_lathe(rig, model, work))
        if rig.llama_cpp:
            theirs.append(time_peer(rig, rig.llama_cpp, model, work))
    rates = [rate.tokens for rate in ours]
    read = statistics.median(rate.bytes_read for rate in ours)
    share = f"{read / rig.bandwidth:.0%}" if read and rig.bandwidth else ""
    row: list[object] = [work, median_and_range(rates, 0), share]
    if not theirs:
        return [*row, "", "", f"{target}x"]
    ratio = statistics.median(rates) / statistics.median(theirs)
    verdict = rig.verdict(f"{name}: {work}", ratio >= target)
    return [*row, median_and_range(theirs, 0), f"{ratio:.2f}x", f"{target}x {verdict}"]


def compare_models(rig: Rig, stage: str) -> None:
    if not rig.bandwidth and not rig.rehearsal:
        measure_bandwidth(rig)
    if not rig.llama_cpp:
        rig.omit("llama.cpp, as no folder was given")
    for name, targets in TARGETS[stage].items():
        if rig.only not in name:
            continue
        print(f"\n{name}\n")
        rows = []
        for work, target in targets.items():
            try:
                rows.append(compare_work(rig, name, work, target))
            except RunError as error:
                rig.fail(f"{name}: {work}", error)
        print_table(
            ["Work", "lathe, tokens/s", "Of bandwidth", "llama.cpp", "Ratio", "Target"], rows
        )
        if stage != "designs":  # whose windows and states are in no figure that lathe prints
            report_memory(rig, name, rig.model(name))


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
    """Changes one setting at a time. A variant is timed only once `verify` agrees with it."""
    model, small = rig.model("qwen2.5-1.5b"), rig.model("tiny" if rig.rehearsal else "qwen2")
    defaults: dict[Work, float] = {}
    print("| Variant | Work | Tokens/s | To the default |\n| --- | --- | --- | --- |")
    for name, settings, works in variants():
        if rig.only not in name:
            continue
        if time.monotonic() > rig.deadline - 30:
            rig.omit(f"{name}, for lack of time")
            continue
        try:
            rig.run(*rig.ours("lathe", settings), *verify_arguments(rig, small))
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

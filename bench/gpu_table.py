"""The stages of check_gpu.py that hold lathe's rates to their targets, as ratios to llama.cpp's."""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple

from gpu_rig import TIMED_TYPES, Rig, RunError
from gpu_speed import (
    DEEP,
    EIGHT,
    LONG_PROMPT,
    MANY,
    ONE,
    PROMPT,
    Rate,
    Work,
    lathe_rates,
    peer_rates,
)
from serve_load import median_and_range
from synth_gguf import MODELS


class Group(NamedTuple):
    """Rows that lathe times in one load of the model."""

    model: str
    targets: dict[Work, float]
    has_cpu_experts: bool = False

    def title(self) -> str:
        return self.model + (" with experts on the CPU" if self.has_cpu_experts else "")

    def row_name(self, work: Work) -> str:
        return f"{self.title()}: {work}"


# The most telling come first, as time may run out. Large batches stand apart from prompts, which
# `lathe bench` would run at each size. A large model is used again before the disk has filled.
TABLE = [
    Group("llama3-8b", {ONE: 1.85, PROMPT: 3.3, EIGHT: 2}),
    Group("qwen3-30b-a3b", {ONE: 2.2, PROMPT: 3, EIGHT: 2}),
    Group("qwen2.5-1.5b", {ONE: 2.3, PROMPT: 3, EIGHT: 4.5}),
    Group("llama3-8b", {Work(32): 2.8, MANY: 3.3}),
    Group("gpt-oss-20b", {ONE: 2, EIGHT: 2}),
    Group("qwen3-30b-a3b", {ONE: 1.7, Work(prompt=2048): 1.5}, has_cpu_experts=True),
    Group("llama3-8b-bf16", {ONE: 1.1, PROMPT: 1.25}),
    Group("gemma4-26b-a4b", {ONE: 1.8, EIGHT: 1.8}),
    Group("qwen3.5-35b-a3b", {ONE: 1.8, EIGHT: 1.8}),
    Group("llama3-8b-q8_0", {ONE: 1.45}),
    Group("llama3-8b", {LONG_PROMPT: 3.3}),
    Group("llama3-8b", {DEEP: 1.65}),
    Group("qwen2.5-1.5b", {MANY: 4}),
]
# No GPU has run these, so their target is only to match llama.cpp.
TYPES_TABLE = [Group(model, {ONE: 1, PROMPT: 1, EIGHT: 1}) for model in TIMED_TYPES]
HEADING = ["Model", "Work", "lathe, tokens/s", "GB/s read", "llama.cpp", "Ratio", "Target"]


def print_cells(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def summary(rates: list[float]) -> str:
    return median_and_range(rates, 0) if len(rates) > 1 else f"{rates[0]:.0f}"


def print_row(rig: Rig, group: Group, work: Work, ours: list[Rate], theirs: list[float]) -> None:
    rates, target = [rate.tokens for rate in ours], group.targets[work]
    read = statistics.median(rate.bytes_read for rate in ours)
    share = f" ({read / rig.bandwidth:.0%})" if rig.bandwidth and not group.has_cpu_experts else ""
    cells = [group.title(), work, summary(rates), f"{read / 1e9:.0f}{share}" if read else ""]
    if not theirs:
        print_cells(*cells, "", "", f"{target}x")
        return
    ratio = statistics.median(rates) / statistics.median(theirs)
    verdict = rig.verdict(group.row_name(work), ratio >= target)
    print_cells(*cells, summary(theirs), f"{ratio:.2f}x", f"{target}x {verdict}")


def time_group(rig: Rig, group: Group, works: list[Work]) -> None:
    model = rig.model(group.model)
    cpu_experts = MODELS[group.model][0].layers if group.has_cpu_experts else 0
    ours: dict[Work, list[Rate]] = defaultdict(list)
    theirs: dict[Work, list[float]] = defaultdict(list)
    try:
        for _ in range(rig.rounds):
            for work, rate in lathe_rates(rig, model, works, cpu_experts).items():
                ours[work].append(rate)
            if not rig.llama_cpp:
                continue
            for work, tokens in peer_rates(rig, rig.llama_cpp, model, works, cpu_experts):
                theirs[work].append(tokens)
                if len(theirs[work]) == rig.rounds:
                    print_row(rig, group, work, ours.pop(work), theirs[work])
    finally:  # lathe's rates are worth having even if llama.cpp failed
        for work, rates in ours.items():
            print_row(rig, group, work, rates, theirs[work])


def print_table(rig: Rig, table: list[Group]) -> None:
    kept = rig.chosen(group.row_name(work) for group in table for work in group.targets)
    if not rig.llama_cpp:
        rig.omit("llama.cpp, as no folder was given")
    print()
    print_cells(*HEADING)
    print_cells(*["---"] * len(HEADING))
    for group in table:
        works = [work for work in group.targets if group.row_name(work) in kept]
        if not works:
            continue
        name = f"{group.title()}: {', '.join(map(str, works))}"
        if time.monotonic() > rig.deadline:
            rig.omit(f"{name}, for lack of time")
            continue
        try:
            time_group(rig, group, works)
        except (RunError, OSError) as error:
            rig.fail(name, error)

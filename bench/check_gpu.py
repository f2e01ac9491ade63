#!/usr/bin/env python3
"""Checks the CUDA back end on a GPU, and then times it beside llama.cpp.

Runs the named stages, or all of them in order. Once a check has failed, nothing is timed.
Needs `numpy`, `pyyaml` and the folder that `make gpu-bundle` fills, here or on another machine.
The exit status is 1 if something failed, and 3 if only a target was missed.
"""

import argparse
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gpu_speed
import gpu_table
from gpu_rig import FAMILIES, VERIFIED_TYPES, Rig, RunError, Settings, find_tool

SUITE = "tests/test_backends"
SHORT: Settings = {"LATHE_TEST_SHORT": "1"}
# racecheck does not see that one lane signals Hopper's barriers for its whole warp. It also objects
# to the word that all prefetches write, and nothing reads.
RACE_FREE: Settings = {"LATHE_CUDA_CAPABILITY": "86", "LATHE_CUDA_TUNE": "prefetch_kb=0"}
# Between them, these launch every kind of kernel. The suite's short form drops its long cases.
SANITIZED_CASES: dict[str, Settings] = {
    "dense/mixed_types": SHORT,
    "dense/head_sizes": SHORT,
    "dense/a_step_that_goes_on": SHORT,
    "dense/sampling_follows": SHORT,
    "routed/decoding": {},
    "hybrid/decoding": {},
    "clamped/decoding": {},
    "products/activations": SHORT,
    "dense/every_weight_type": SHORT,
    "products/codebooks": {},
}


def run_suite(rig: Rig, name: str, settings: Settings, program: str = SUITE) -> None:
    for text in ["dense/a_step_that_goes_on"] if rig.rehearsal else rig.only or [""]:
        command = rig.ours(program, settings | {"LATHE_TEST_ONLY": text})
        rig.check(f"{name}, in {text}" if text else name, *command, rig.suite_target)


def check_ops(rig: Rig) -> None:
    run_suite(rig, "every op against its twin", {"LATHE_TEST_FULL": "1"})


def check_older(rig: Rig) -> None:
    for capability in ("86", "75"):
        run_suite(
            rig, f"the paths of capability {capability}", {"LATHE_CUDA_CAPABILITY": capability}
        )
    if (rig.build / "oldest").is_dir():
        run_suite(rig, "the code that is built for capability 75", {}, f"oldest/{SUITE}")
    else:
        rig.omit("the code that is built for capability 75, which only the bundle has")


def check_family(rig: Rig, name: str, *command: object) -> None:
    try:
        if rig.verify(name, *command):
            print(f"passed: verify {name}", flush=True)
    except RunError as error:
        rig.fail(f"verify {name}", error)


def check_families(rig: Rig) -> None:
    for name in rig.chosen([*FAMILIES, *VERIFIED_TYPES]):
        command = [*rig.ours("lathe"), *gpu_speed.verify_arguments(rig, rig.model(name))]
        check_family(rig, name, *command)
        if name == "llama":
            check_family(rig, f"{name} with an int8 cache", *command, "--kv-type", "q8")
        if name in ("llama", "mixtral-iq2_xxs"):
            check_family(rig, f"{name} with a layer on the CPU", *command, "--cpu-layers", 1)


def check_with_sanitizer(rig: Rig) -> None:
    """A rehearsal runs the cases bare, which shows whether the suite still has each."""
    tools: dict[str, list[object]] = {"no sanitizer": []}
    if not rig.rehearsal:
        sanitizer = find_tool("compute-sanitizer")
        if not sanitizer:
            rig.omit("memcheck and racecheck, as compute-sanitizer was not found")
            return
        tools = {
            tool: [sanitizer, "--tool", tool, "--error-exitcode", 1, "--print-limit", 2]
            for tool in ("memcheck", "racecheck")
        }
    for case in rig.chosen(SANITIZED_CASES):
        settings = SANITIZED_CASES[case] | {"LATHE_TEST_ONLY": case}
        for tool, under in tools.items():
            command = rig.ours(SUITE, settings | (RACE_FREE if tool == "racecheck" else {}), under)
            rig.check(f"{tool} on {case}", *command, rig.suite_target)


Stages = dict[str, Callable[[Rig], None]]
CHECKS: Stages = {
    "ops": check_ops,
    "older": check_older,
    "verify": check_families,
    "sanitize": check_with_sanitizer,
}
TIMINGS: Stages = {
    "bandwidth": gpu_speed.measure_bandwidth,
    "table": lambda rig: gpu_table.print_table(rig, gpu_table.TABLE),
    "types": lambda rig: gpu_table.print_table(rig, gpu_table.TYPES_TABLE),
    "memory": gpu_speed.check_memory,
    "serve": gpu_speed.compare_servers,
    "sweep": gpu_speed.sweep,
}
STAGES = CHECKS | TIMINGS


def run_stages(rig: Rig, names: list[str], minutes: float) -> None:
    is_wrong = False
    for name, stage in STAGES.items():
        if name not in names:
            continue
        if is_wrong and name in TIMINGS:
            rig.omit(f"{name}, as a check failed")
            continue
        print(f"\n## {name}\n", flush=True)
        rig.deadline = time.monotonic() + 60 * minutes
        try:
            stage(rig)
        except (RunError, OSError, SystemExit) as error:  # serve_load exits when a server fails
            rig.fail(name, error)
        is_wrong |= name in CHECKS and bool(rig.faults)


def parse_options() -> argparse.Namespace:
    here = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    add("--llama-cpp", type=Path, metavar="FOLDER", help="of llama.cpp's programs")
    add("--build", type=Path, metavar="FOLDER", help="the bundle, if this file is not in it")
    add("--models", type=Path, metavar="FOLDER", help="keeps the generated models that fit in it")
    add("--only", default="", metavar="TEXT,...", help="keeps the rows, cases or variants with one")
    add("--rounds", type=int, default=1, help="in which the engines take turns (default: 1)")
    add("--minutes", type=float, default=9.5, help="the limit on each stage (default: 9.5)")
    add("--rehearse", action="store_true", help="run over the host shim, on tiny models")
    options = parser.parse_args()
    for name in set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {name}: choose from {', '.join(STAGES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.build:
        built = here.parent / ("build" if options.rehearse else "build/gpu-bundle")
        options.build = here if (here / "lathe").is_file() else built
    needed = [options.build / "lathe"]
    if options.llama_cpp:
        needed += [options.llama_cpp / "llama-bench", options.llama_cpp / "llama-batched-bench"]
    for path in needed:
        if not path.is_file():
            parser.error(f"there is no {path}")
    return options


def main() -> None:
    options = parse_options()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a run that is cut short keeps its results
        sys.stdout.reconfigure(line_buffering=True)
    models = options.models or Path(tempfile.gettempdir(), "lathe-gpu-models")
    rig = Rig(
        options.build.resolve(),
        models,
        options.llama_cpp,
        options.rounds,
        options.rehearse,
        [text.strip() for text in options.only.split(",") if text.strip()],
    )
    if rig.rehearsal:
        print("A rehearsal over the host shim: its rates and verdicts on speed mean nothing.")
    run_stages(rig, options.stages or list(STAGES), options.minutes)
    print("\n## Summary\n")
    for title, names in (
        ("Failed", rig.faults),
        ("Missed", rig.misses),
        ("Not run", rig.omissions),
    ):
        print(f"{title}: {'; '.join(names) or 'nothing'}")
    sys.exit(1 if rig.faults else 3 if rig.misses and not rig.rehearsal else 0)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Check the MLX back end, then time it beside mlx-lm or llama.cpp. `make metal-check` runs this.

It needs only the Python that comes with macOS.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

BATCH = 8
INCONCLUSIVE = 3  # the exit status of `lathe verify` when it cannot judge the logits


def attempt(*command: object, tolerated: int = 0) -> tuple[int, str]:
    """The exit status and the output. Any other failure than the `tolerated` one ends the check."""
    words = [str(word) for word in command]
    print("$", *words, file=sys.stderr)
    result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    output, log = (text.decode(errors="replace") for text in (result.stdout, result.stderr))
    if result.returncode not in (0, tolerated):
        sys.exit(f"{output}{log}\nThat command failed. Please report what it printed.")
    return result.returncode, output


def run(*command: object) -> str:
    return attempt(*command)[1]


def verify(model: str, build: Path) -> str:
    """The verdict, as a sentence."""
    command = [build / "lathe", "verify", model, "--device", "mlx", "--json"]
    status, report = attempt(*command, tolerated=INCONCLUSIVE)
    reference = f"the reference on {json.loads(report)['device']}"
    if status == INCONCLUSIVE:
        reason = "every op agrees, but it magnifies rounding too much to judge its logits"
        return f"{model} is inconclusive against {reference}: {reason}."
    return f"{model} agrees with {reference}."


def time_lathe(model: str, device: str, batch: int, options: argparse.Namespace) -> list[float]:
    sizes = ["--prompt", options.prompt, "--generate", options.generate, "--batch", batch]
    output = run(options.build / "lathe", "bench", model, "--device", device, "--json", *sizes)
    rates = {row["test"]: row["tokens_per_second"] for row in json.loads(output)}
    return [rates["prompt"], rates["generate"]]


def time_mlx_lm(program: str, model: str, batch: int, options: argparse.Namespace) -> list[float]:
    sizes = ["-p", options.prompt, "-g", options.generate, "-b", batch, "-n", 3]
    averages = run(program, "--model", model, *sizes).split("Averages:")[-1]
    return [float(rate) for rate in re.findall(r"_tps=([\d.]+)", averages)]


def time_llama_cpp(program: str, model: str, options: argparse.Namespace) -> list[float]:
    sizes = ["-p", options.prompt, "-n", options.generate, "-r", 3, "-fa", 1]
    output = run(program, "-m" if Path(model).exists() else "-hf", model, *sizes, "-o", "json")
    return [row["avg_ts"] for row in json.loads(output)]


def find_peer(name: str, folder: str) -> str | None:
    program = shutil.which(name, path=folder) or shutil.which(name)
    if not program:
        print(f"{name} is not on the path, so it is not timed.", file=sys.stderr)
    return program


def time_engines(model: str, options: argparse.Namespace) -> dict[str, list[float]]:
    rates = {
        "lathe on MLX": time_lathe(model, "mlx", 1, options),
        f"lathe on MLX, {BATCH} at once": time_lathe(model, "mlx", BATCH, options),
        "lathe on the CPU": time_lathe(model, "cpu", 1, options),
    }
    if "gguf" in Path(model).name.lower():
        if program := find_peer("llama-bench", os.environ.get("LLAMA_CPP_BIN", "")):
            rates["llama.cpp"] = time_llama_cpp(program, model, options)
    elif program := find_peer("mlx_lm.benchmark", ".tools/venv/bin"):
        rates["mlx-lm"] = time_mlx_lm(program, model, 1, options)
        rates[f"mlx-lm, {BATCH} at once"] = time_mlx_lm(program, model, BATCH, options)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="files, folders or hub names")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--generate", type=int, default=128, help="tokens")
    options = parser.parse_args()

    suite = run(options.build / "tests" / "test_backends", "mlx")
    print(f"{platform.platform()}: {suite.count('[       OK ]')} conformance cases pass.")
    for model in options.models:
        if not Path(model).exists():
            run(options.build / "lathe", "pull", model)
        verdict = verify(model, options.build)
        rates = time_engines(model, options)
        print(f"\n{verdict} Tokens a second:\n")
        print(f"| Engine | Prompt of {options.prompt} | Generating {options.generate} |")
        print("|---|---:|---:|")
        for engine, (prompt, generation) in rates.items():
            print(f"| {engine} | {prompt:.1f} | {generation:.1f} |", flush=True)


if __name__ == "__main__":
    main()

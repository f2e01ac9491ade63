#!/usr/bin/env python3
"""Time a served GGUF model with and without LoRA adapters, and print a Markdown table.

The adapters are random, and cover every matrix of the layers. The cases take turns.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

BATCH = 8
# The names that a batch asks for; and each request's tokens, of prompt and of reply.
CASES = {
    "Prompt of 256, one adapter": (["0"], 256, 1),
    "Generation, one adapter": (["0"], 1, 24),
    f"{BATCH} streams, one adapter": (["0"] * BATCH, 1, 12),
    f"{BATCH} streams, {BATCH} adapters": ([str(i) for i in range(BATCH)], 1, 12),
}


def write_adapter(model: gguf.GGUFReader, path: Path, rank: int, seed: int) -> None:
    writer = gguf.GGUFWriter(path, model.fields["general.architecture"].contents())
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    random = np.random.default_rng(seed)
    for tensor in model.tensors:
        if not re.fullmatch(
            r"blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down)).weight", tensor.name
        ):
            continue
        columns, rows = map(int, tensor.shape)
        for ending, shape in ("a", (rank, columns)), ("b", (rows, rank)):
            values = (random.random(shape, np.float32) - 0.5) / 100
            writer.add_tensor(f"{tensor.name}.lora_{ending}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_batch(url: str, names: list[str], prompt: int, reply: int) -> float:
    def complete(name: str) -> None:
        tokens = np.random.default_rng().integers(256, 1024, prompt).tolist()
        body = {"model": name, "prompt": tokens, "max_tokens": reply}
        body |= {"temperature": 0, "ignore_eos": True}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        urllib.request.urlopen(request).read()

    start = time.monotonic()
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(complete, names))
    return time.monotonic() - start


def print_table(url: str, rounds: int) -> None:
    print("| Tokens a second | Base | With adapters | Extra time |\n|---|---|---|---|")
    for title, (names, prompt, reply) in CASES.items():
        turns = [
            [time_batch(url, each, prompt, reply) for each in (["base"] * len(names), names)]
            for _ in range(rounds)
        ]
        tokens = len(names) * max(prompt, reply)
        base, adapted = (tokens / statistics.median(column) for column in zip(*turns, strict=True))
        extra = statistics.median(after / before - 1 for before, after in turns)
        print(f"| {title} | {base:.1f} | {adapted:.1f} | {extra:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--adapters", type=Path, help="a folder to keep them in; missing ones are made")
    add("--lathe", type=Path, default="build/lathe")
    add("--threads", required=True)
    add("--rank", type=int, default=16)
    add("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        command = [options.lathe, "serve", options.model, "--alias", "base", "--port", "0"]
        command += ["--threads", options.threads, "--no-lookup", "--log-errors-only"]
        paths = [
            Path(options.adapters or scratch, f"{options.rank}-{i}.gguf") for i in range(BATCH)
        ]
        model = None
        for seed, path in enumerate(paths):
            if not path.exists():
                model = model or gguf.GGUFReader(options.model)
                write_adapter(model, path, options.rank, seed)
            command += ["--lora", f"{seed}={path}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr
                found = next(
                    filter(None, (re.search(r"on (http://\S+)", x) for x in server.stderr))
                )
                url = f"{found[1]}/v1/completions"
                time_batch(url, [str(i) for i in range(BATCH)], 1, 1)
                print_table(url, options.rounds)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()

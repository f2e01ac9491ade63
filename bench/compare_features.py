#!/usr/bin/env python3
"""Times each feature around the kernels, through each interface, beside its natural peer.

Prints a Markdown table of seconds, and then the worst ratio. The two take turns within each round.
docs/performance.md has the method.
"""

import argparse
import ctypes
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import feature_inputs as inputs
from engines import run
from feature_inputs import Json
from serve_load import running, send

Work = Callable[[], object]  # a float is the seconds that count; otherwise the whole call does
MEGABYTE = 1_000_000


@dataclass(frozen=True)
class Row:
    work: str
    interface: str
    peer: str
    ours: Work
    theirs: Work


@dataclass(frozen=True)
class Setup:
    lathe: Path
    llama_cpp: Path
    name: str  # of a trained chat model on the hub
    folder: Path  # its files
    small: Path  # the same as a Q8_0 GGUF
    large: Path
    scratch: Path
    threads: int

    def ours(self, command: str, *words: object) -> list[str]:
        return [str(word) for word in (self.lathe, command, *words, "--threads", self.threads)]

    def theirs(self, program: str, model: Path, *words: object) -> list[str]:
        return [str(w) for w in (self.llama_cpp / program, "-m", model, "-t", self.threads, *words)]

    def server_commands(self, model: Path) -> tuple[list[str], list[str]]:
        return (
            self.ours("serve", model, "--device", "cpu", "--no-lookup"),
            self.theirs("llama-server", model, "-c", 8192, "-np", 1),
        )

    @contextmanager
    def servers(self) -> Iterator[tuple[int, int]]:
        ours, theirs = self.server_commands(self.small)
        with running(ours) as our_port, running(theirs) as their_port:
            yield our_port, their_port


def post(port: int, path: str, body: Json) -> bytes:
    with closing(send(port, path, body)) as response:
        reply = response.read()
    if response.status != 200:
        sys.exit(f"{path} gave {response.status}: {reply[:300]!r}")
    return reply


def over_http(work: str, ports: tuple[int, int], ask: Callable[[int], object]) -> Row:
    return Row(work, "HTTP", "llama-server", partial(ask, ports[0]), partial(ask, ports[1]))


def piped(data: bytes, *command: object) -> None:
    subprocess.run(list(map(str, command)), input=data, capture_output=True, check=True)


class Tokenizer:
    """lathe's C API."""

    def __init__(self, setup: Setup) -> None:
        self.library = ctypes.CDLL(str(setup.lathe.with_name("liblathe.so")))
        self.handle = ctypes.c_void_p()
        if self.library.lathe_tokenizer_open(bytes(setup.folder), ctypes.byref(self.handle), None):
            sys.exit(f"cannot open the tokenizer in {setup.folder}")

    def call(self, function: str, *arguments: object) -> None:
        result, count = ctypes.c_void_p(), ctypes.c_size_t()
        outputs = (ctypes.byref(result), ctypes.byref(count), None)
        if getattr(self.library, function)(self.handle, *arguments, *outputs):
            sys.exit(f"{function} failed")
        self.library.lathe_free(result)


# ---- The features ----


def starting(setup: Setup) -> Iterator[Row]:
    def first_output(command: list[str]) -> float:
        return run(*command).seconds_to_output

    def first_reply(command: list[str]) -> float:
        start = time.perf_counter()
        with running(command, poll_seconds=0.005):
            return time.perf_counter() - start

    for model in (setup.small, setup.large):
        work = f"Start to first token, {model.stat().st_size / MEGABYTE:,.0f} MB"
        ours = setup.ours("run", model, "Once", "--raw", "--max-tokens", 1, "--device", "cpu")
        quiet = ["-no-cnv", "--no-warmup", "--no-display-prompt"]
        theirs = setup.theirs("llama-completion", model, "-p", "Once", "-n", 1, "-c", 512, *quiet)
        timed = (partial(first_output, command) for command in (ours, theirs))
        yield Row(work, "Command", "llama-completion", *timed)
        timed = (partial(first_reply, command) for command in setup.server_commands(model))
        yield Row(work, "HTTP", "llama-server", *timed)


def tokenizing(setup: Setup) -> Iterator[Row]:
    import tokenizers

    ours = Tokenizer(setup)
    theirs = tokenizers.Tokenizer.from_file(str(setup.folder / "tokenizer.json"))
    for (kind, text_of), size in itertools.product(
        inputs.TEXTS.items(), (MEGABYTE // 5, 2 * MEGABYTE)
    ):
        data = (text := text_of(size)).encode()
        encode = partial(ours.call, "lathe_tokenize", data, ctypes.c_size_t(len(data)), 0)
        work = f"Tokenize {kind}, {size / MEGABYTE:g} MB"
        yield Row(work, "C API", "tokenizers", encode, partial(theirs.encode_batch_fast, [text]))
    with setup.servers() as ports:
        for size in (MEGABYTE // 100, MEGABYTE):
            work, text = f"Tokenize code, {size / MEGABYTE:g} MB", inputs.TEXTS["code"](size)
            yield over_http(work, ports, partial(post, path="/tokenize", body={"content": text}))
            command = partial(piped, text.encode(), setup.lathe, "tokenize", setup.small)
            peer = [setup.llama_cpp / "llama-tokenize", "-m", setup.small, "--stdin", "--ids"]
            yield Row(
                work, "Command", "llama-tokenize", command, partial(piped, text.encode(), *peer)
            )


def templates(setup: Setup) -> Iterator[Row]:
    from transformers import AutoTokenizer

    ours, theirs = Tokenizer(setup), AutoTokenizer.from_pretrained(setup.folder)
    with setup.servers() as ports:
        for turns in (5, 500):
            body = {"messages": inputs.chat(turns, 1000)}
            work = f"Template, {turns} turns"
            yield over_http(work, ports, partial(post, path="/apply-template", body=body))
            prompt = partial(ours.call, "lathe_chat_prompt", json.dumps(body).encode())
            peer = partial(theirs.apply_chat_template, body["messages"])
            yield Row(f"{work}, to ids", "C API", "transformers", prompt, peer)


def masks(setup: Setup) -> Iterator[Row]:
    def seconds_for_100_tokens(schema: Json, port: int) -> float:
        body = {"prompt": inputs.prose(40), "json_schema": schema, "n_predict": 100, "seed": 1}
        start = time.perf_counter()
        tokens = json.loads(post(port, "/completion", body))["tokens_predicted"]
        return 100 * (time.perf_counter() - start) / float(tokens)

    with setup.servers() as ports:
        for fields in (4, 200):
            timed = partial(seconds_for_100_tokens, inputs.record_schema(fields))
            yield over_http(f"100 tokens of a schema of {fields} fields", ports, timed)


def long_chats(setup: Setup) -> Iterator[Row]:
    def ask(port: int, turns: int) -> None:
        post(port, "/v1/chat/completions", {"messages": inputs.chat(turns, 100), "max_tokens": 1})

    def next_turn(turns: dict[int, Iterator[int]], port: int) -> None:
        ask(port, next(turns[port]))

    with setup.servers() as ports:
        for turns in (5, 50):
            for port in ports:
                ask(port, turns)
            later: dict[int, Iterator[int]] = {port: itertools.count(turns + 1) for port in ports}
            yield over_http(f"A chat's next turn, after {turns}", ports, partial(next_turn, later))


def scoring(setup: Setup) -> Iterator[Row]:
    for size in (3_000, 12_000):
        text = setup.scratch / f"scored-{size}.txt"
        text.write_text(inputs.prose(size))
        ours = setup.ours("perplexity", setup.small, text, "--window", 256, "--device", "cpu")
        theirs = setup.theirs("llama-perplexity", setup.small, "-f", text, "-c", 256)
        timed = (partial(run, *command) for command in (ours, theirs))
        yield Row(f"Perplexity of {size // 1000} kB", "Command", "llama-perplexity", *timed)


def converting(setup: Setup) -> Iterator[Row]:
    source, out = setup.scratch / "bf16.gguf", setup.scratch / "out.gguf"
    run(*setup.ours("convert", setup.folder, source, "--force"))
    for kind in ("q8_0", "q4_k_m"):
        ours = partial(run, *setup.ours("convert", source, out, "--type", kind, "--force"))
        theirs = partial(run, setup.llama_cpp / "llama-quantize", source, out, kind, setup.threads)
        yield Row(f"Quantise to {kind.upper()}", "Command", "llama-quantize", ours, theirs)


def pulling(setup: Setup) -> Iterator[Row]:
    def download(variable: str, *command: object) -> float:
        store, start = setup.scratch / "store", time.perf_counter()
        run("env", f"HF_HUB_CACHE={store}/hub", f"{variable}={store}", *command)
        seconds = time.perf_counter() - start
        shutil.rmtree(store)
        return seconds

    ours = partial(download, "LATHE_HOME", setup.lathe, "pull", setup.name)
    peer = [Path(sys.executable).with_name("hf"), "download", setup.name, *os.listdir(setup.folder)]
    yield Row("Pull", "Command", "hf download", ours, partial(download, "HF_XET_CACHE", *peer))


FEATURES = [starting, tokenizing, templates, masks, long_chats, scoring, converting, pulling]


# ---- Timing ----


def seconds_of(work: Work) -> float:
    start = time.perf_counter()
    result = work()
    return result if isinstance(result, float) else time.perf_counter() - start


def time_row(row: Row, rounds: int) -> float:
    times = [(seconds_of(row.ours), seconds_of(row.theirs)) for _ in range(rounds)]
    ours, theirs = (float(statistics.median(column)) for column in zip(*times, strict=True))
    cells = [row.work, row.interface, f"{ours:.3g}", row.peer, f"{theirs:.3g}"]
    print("| " + " | ".join(cells) + f" | **{theirs / ours:.1f}x** |", flush=True)
    return theirs / ours


def parse_options() -> argparse.Namespace:
    def absolute(path: str) -> Path:
        return Path(path).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("llama_cpp", type=absolute, help="its program folder")
    add("large", type=absolute, help="a GGUF file of a gigabyte or more, for start-up")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model on the hub")
    add("--lathe", type=absolute, default="build/lathe")
    add("--only", nargs="+", choices=[feature.__name__ for feature in FEATURES])
    add("--threads", type=int, required=True)
    add("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    from huggingface_hub import snapshot_download

    options = parse_options()
    wanted = ["*.json", "*.safetensors", "*.jinja"]
    folder = Path(snapshot_download(options.model, allow_patterns=wanted, ignore_patterns="*/*"))
    with tempfile.TemporaryDirectory() as scratch:
        small = Path(scratch, "small.gguf")
        programs, models = (options.lathe, options.llama_cpp), (folder, small, options.large)
        setup = Setup(*programs, options.model, *models, Path(scratch), options.threads)
        run(*setup.ours("convert", folder, small, "--type", "q8_0"))
        print("| Work | Interface | lathe, s | Peer | Its time, s | Ratio |\n" + "|---" * 6 + "|")
        chosen = [f for f in FEATURES if not options.only or f.__name__ in options.only]
        ratios = [(time_row(row, options.rounds), row.work) for f in chosen for row in f(setup)]
    print("The worst, at {:.2f}x: {}".format(*min(ratios)))


if __name__ == "__main__":
    main()

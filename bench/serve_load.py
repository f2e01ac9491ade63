#!/usr/bin/env python3
"""Loads `lathe serve` and llama-server over HTTP, by turns, and compares them.

Each round starts each server afresh and streams greedy completions from 1 and then 8 clients.
A long chat then shows how soon its second turn starts. Needs `make load-tools`.
"""

import argparse
import http.client
import json
import os
import random
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LATHE, PEER = "lathe", "llama-server"
CLIENTS = "load_clients"  # beside lathe
START_SECONDS = 600
WORDS = ["the", "quick", "river", "runs", "past", "an", "old", "mill", "where", "herons", "wait"]


@dataclass
class Reply:
    sent: float
    arrivals: list[float]  # of the chunks that hold text
    ended: float
    text: str
    usage: dict[str, Any]

    def first_token_seconds(self) -> float:
        return (self.arrivals[0] if self.arrivals else self.ended) - self.sent


@dataclass
class Burst:
    """What load_clients.c measured of some clients that all started together."""

    figures: dict[str, Any]

    def output_rate(self) -> float:
        return float(self.figures["output_rate"])


def send(port: int, path: str, body: dict[str, Any] | None = None) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = {"Content-Type": "application/json", "Connection": "close"}
    connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
    return connection.getresponse()


def stream(port: int, path: str, body: dict[str, Any]) -> Reply:
    settings = {"temperature": 0, "repeat_penalty": 1, "ignore_eos": True}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    reply = Reply(time.perf_counter(), [], 0, "", {})
    with closing(send(port, path, settings | body | streamed)) as response:
        if response.status != 200:
            sys.exit(f"{path} gave {response.status}: {response.read().decode()}")
        for line in response:
            now = time.perf_counter()
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                sys.exit(f"{path} failed: {event['error']}")
            reply.usage = event.get("usage") or reply.usage
            for choice in event["choices"]:
                if text := choice.get("text") or choice.get("delta", {}).get("content"):
                    reply.arrivals.append(now)
                    reply.text += text
    reply.ended = time.perf_counter()
    if reply.usage.get("completion_tokens") != body["max_tokens"]:
        sys.exit(f"{path} was asked for {body['max_tokens']} tokens, but reports {reply.usage}")
    return reply


def server_command(engine: str, options: argparse.Namespace, slots: int, context: int) -> list[str]:
    command: list[object]
    if engine == LATHE:
        command = [options.lathe, "serve", options.model, "--threads", options.threads]
        # Random weights repeat themselves, which would make speculation look far too good.
        command += ["--device", options.device, "--max-running", slots, "--no-lookup"]
    else:
        # A slot and a cache of its own for each client, and no copying of idle caches to memory.
        command = [options.llama_cpp / PEER, "--model", options.model, "--threads", options.threads]
        command += ["--parallel", slots, "--ctx-size", slots * context, "--cache-ram", 0]
        command += ["--flash-attn", "on", "--n-gpu-layers", 0 if options.device == "cpu" else 99]
        command += shlex.split(options.peer_options)
    return [str(word) for word in command]


def is_healthy(port: int) -> bool:
    try:
        with closing(send(port, "/health")) as response:
            return response.status == 200
    except ConnectionError:
        return False


@contextmanager
def running(command: list[str], poll_seconds: float = 0.1) -> Iterator[int]:
    """Starts a server, warms it up, and gives its port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        environment = os.environ | {"LATHE_API_KEY": ""}
        process = subprocess.Popen(command + address, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(poll_seconds)
            stream(port, "/v1/completions", {"prompt": "Hi", "max_tokens": 2})
            yield port
        finally:
            process.kill()
            process.wait()


def json_from(*command: object) -> Any:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout)


def run_burst(port: int, clients: int, options: argparse.Namespace) -> Burst:
    """Both servers get the same prompts, which share no prefix."""
    sizes = ["--clients", clients, "--prompt", options.prompt, "--generate", options.generate]
    return Burst(json_from(options.lathe.with_name(CLIENTS), "--port", port, *sizes))


def run_chat(port: int, tokens: int) -> tuple[Reply, Reply]:
    text = " ".join(random.Random(0).choices(WORDS, k=tokens))
    with closing(send(port, "/tokenize", {"content": text})) as response:
        text = text[: len(text) * tokens // len(json.load(response)["tokens"])]
    messages = [{"role": "user", "content": text}]
    first = stream(port, "/v1/chat/completions", {"messages": messages, "max_tokens": 4})
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Why?"}]
    return first, stream(port, "/v1/chat/completions", {"messages": messages, "max_tokens": 4})


def run_lathe_bench(options: argparse.Namespace) -> dict[int, float]:
    command: list[object] = [options.lathe, "bench", options.model, "--json"]
    command += ["--threads", options.threads]
    command += ["--device", options.device, "--prompt", 0, "--generate", options.generate]
    command += ["--batch", ",".join(map(str, options.clients)), "--repeat", 1]
    return {row["batch"]: row["tokens_per_second"] for row in json_from(*command)}


def median_and_p99(rounds: list[Burst], latency: str) -> str:
    """Each is the median over the rounds."""
    seen = [burst.figures[latency] for burst in rounds if burst.figures[latency]]
    if not seen:
        return "no text"
    return " / ".join(f"{statistics.median(s[key] for s in seen):.1f}" for key in ("median", "p99"))


def median_and_range(values: list[float], digits: int = 1) -> str:
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({low}-{high})"


def print_table(heading: list[str], rows: list[list[object]]) -> None:
    lines: list[Sequence[object]] = [heading, ["---"] * len(heading), *rows]
    for row in lines:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def report_bursts(
    bursts: dict[tuple[str, int], list[Burst]], benches: list[dict[int, float]]
) -> None:
    rows: list[list[object]] = []
    for (engine, clients), rounds in bursts.items():
        rate = median_and_range([burst.output_rate() for burst in rounds])
        waits = [median_and_p99(rounds, latency) for latency in ("first_token_ms", "gap_ms")]
        rows.append([clients, engine, rate, *waits])
    latencies = ["First token, ms (median / p99)", "Gap, ms (median / p99)"]
    print_table(["Clients", "Server", "Output, tokens/s", *latencies], rows)

    rows = []
    for clients in benches[0]:
        rounds_side_by_side = zip(
            bursts[LATHE, clients], bursts[PEER, clients], benches, strict=True
        )
        ratios = [
            (
                ours.output_rate() / peer.output_rate(),
                ours.output_rate() / bench[clients],
                ours.figures["steady_rate"] / bench[clients],
            )
            for ours, peer, bench in rounds_side_by_side
        ]
        columns = zip(*ratios, strict=True)
        rows.append([clients, *(median_and_range(list(column), 2) for column in columns)])
    to_bench = ["To `lathe bench`", "The same, after the first token"]
    print_table(["Clients", f"Ratio to {PEER}", *to_bench], rows)


def compare_bursts(options: argparse.Namespace) -> None:
    bursts: dict[tuple[str, int], list[Burst]] = {
        (engine, clients): [] for clients in options.clients for engine in (LATHE, PEER)
    }
    benches = []
    context = options.prompt + options.generate + 64
    for number in range(options.rounds):
        for engine in (PEER, LATHE) if number % 2 == 0 else (LATHE, PEER):
            print(f"round {number + 1}: {engine}", file=sys.stderr)
            with running(server_command(engine, options, max(options.clients), context)) as port:
                for clients in options.clients:
                    bursts[engine, clients].append(run_burst(port, clients, options))
        benches.append(run_lathe_bench(options))
    report_bursts(bursts, benches)


def compare_chats(options: argparse.Namespace) -> None:
    rows: list[list[object]] = []
    for engine in (LATHE, PEER):
        print(f"long chat: {engine}", file=sys.stderr)
        with running(server_command(engine, options, 1, options.chat * 5 // 4 + 512)) as port:
            first, second = run_chat(port, options.chat)
        before, after = first.first_token_seconds(), second.first_token_seconds()
        times = [f"{before:.2f}", f"{after:.2f}", f"{after / before:.3f}"]
        rows.append([engine, first.usage["prompt_tokens"], *times])
    print_table(["Server", "Prompt tokens", "First turn, s", "Second turn, s", "Ratio"], rows)


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("llama_cpp", type=Path, help="the folder of llama.cpp's programs")
    add("model", type=Path, help="a GGUF file")
    add("--lathe", type=Path, default=Path(__file__).parents[1] / "build/lathe", help="the program")
    add("--device", default="cpu", help="cpu or cuda")
    add("--threads", type=int, default=os.cpu_count(), help="for both servers")
    add("--rounds", type=int, default=3, help="0 leaves only the long chat")
    add("--clients", type=counts, default=[1, 8], help="such as 1,8,64")
    add("--prompt", type=int, default=8, help="letters in each client's prompt")
    add("--generate", type=int, default=48, help="tokens in each reply")
    add("--chat", type=int, default=4000, help="tokens in the long chat; 0 skips it")
    add("--peer-options", default="", help="more for llama-server, as --peer-options='-ub 2048'")
    options = parser.parse_args()
    for path in (
        options.lathe,
        options.lathe.with_name(CLIENTS),
        options.llama_cpp / PEER,
        options.model,
    ):
        if not path.is_file():
            parser.error(f"there is no {path}")
    if options.rounds:
        compare_bursts(options)
    if options.chat:
        compare_chats(options)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Measures what speculative decoding gains on an edit to a file, and costs on free prose.

One server drafts and one does not. Each request goes to one and then the other, so both meet the
same noise, and their replies must be equal. Rates count from the first token. MODEL must be a
trained chat model, such as HuggingFaceTB/SmolLM2-360M-Instruct. Needs only the standard library.
"""

import argparse
import json
import os
import re
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from serve_load import median_and_range, print_table, running, send, stream

SOURCE = '''\
import csv
from pathlib import Path


def read_orders(path: Path) -> list[dict]:
    """Reads one order from each row of a CSV file."""
    with path.open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["status"] != "cancelled"]


def shipping_cost(weight: float, express: bool) -> float:
    """Parcels over twenty kilograms go by freight."""
    if weight > 20:
        return 45.0
    base = 4.5 + 0.8 * weight
    return base * 2 if express else base


def summarise(orders: list[dict]) -> dict[str, float]:
    """Adds up what each customer owes, tax included."""
    totals = {}
    for order in orders:
        price = float(order["price"]) * int(order["quantity"])
        price += shipping_cost(float(order["weight"]), order["service"] == "express")
        name = order["customer"].strip().title()
        totals[name] = totals.get(name, 0.0) + round(price * 1.2, 2)
    return dict(sorted(totals.items(), key=lambda item: item[1], reverse=True))
'''
EDIT = (
    f"```python\n{SOURCE}```\n\n"
    "Rewrite this code, changing the tax factor 1.2 to 1.25. Keep everything else the same."
)
EDITED = SOURCE.replace("1.2,", "1.25,")
PROSE = "Write a short story about a lighthouse keeper who finds a message in a bottle."
TASKS: dict[str, tuple[str, dict[str, float]]] = {
    "Edit": (EDIT, {"temperature": 0}),
    "Prose": (PROSE, {"temperature": 0.8, "top_p": 0.95, "seed": 1}),
}


@dataclass
class Contender:
    name: str
    port: int
    rates: list[float] = field(default_factory=list)  # tokens a second, in each round

    def counter(self, kind: str) -> float:
        with closing(send(self.port, "/metrics")) as response:
            lines = response.read().decode()
        return float(re.findall(rf"spec_decode_num_{kind}_tokens_total{{.*}} (\S+)", lines)[0])

    def answer(self, body: dict[str, Any]) -> tuple[str, int]:
        """The reply and its length in tokens. This also leaves the prompt in the cache."""
        with closing(send(self.port, "/v1/chat/completions", body)) as response:
            reply = json.load(response)
        if "error" in reply:
            sys.exit(f"the request failed: {reply['error']}")
        return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]

    def time(self, body: dict[str, Any]) -> None:
        reply = stream(self.port, "/v1/chat/completions", body)
        self.rates.append((body["max_tokens"] - 1) / (reply.ended - reply.arrivals[0]))


def measure(task: str, ports: dict[str, int], options: argparse.Namespace) -> list[list[object]]:
    question, sampling = TASKS[task]
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": options.generate}
    body |= sampling
    plain, *drafting = contenders = [Contender(name, port) for name, port in ports.items()]
    text, tokens = plain.answer(body)
    body["max_tokens"] = tokens
    for contender in drafting:
        if contender.answer(body)[0] != text and options.device == "cpu":
            sys.exit(f"{task}: the reply with {contender.name} differs from the plain one")
    if task == "Edit" and EDITED not in text:
        print(f"The model did not make the edit. It wrote:\n\n{text}\n")

    before = [(each.counter("draft"), each.counter("accepted")) for each in contenders]
    for number in range(options.rounds):
        print(f"{task}: round {number + 1}", file=sys.stderr)
        for contender in reversed(contenders) if number % 2 else contenders:
            contender.time(body)

    rows: list[list[object]] = []
    for each, (drafted_before, accepted_before) in zip(contenders, before, strict=True):
        drafted = each.counter("draft") - drafted_before
        accepted = each.counter("accepted") - accepted_before
        ratios = [ours / theirs for ours, theirs in zip(each.rates, plain.rates, strict=True)]
        speed = [median_and_range(each.rates), median_and_range(ratios, 2)]
        counts = [round(drafted / options.rounds), f"{accepted / drafted:.0%}" if drafted else "-"]
        rows.append([task, tokens, each.name, *speed, *counts])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="as for `lathe serve`")
    add("--draft", help="a smaller model: adds a server that drafts with it alone")
    add("--lathe", type=Path, default=Path(__file__).parents[1] / "build/lathe", help="the program")
    add("--device", default="cpu", help="cpu or cuda")
    add("--threads", type=int, default=os.cpu_count(), help="for each server")
    add("--rounds", type=int, default=5, help="timed replies to each task from each server")
    add("--generate", type=int, default=400, help="most tokens in a reply")
    options = parser.parse_args()
    if not options.lathe.is_file():
        parser.error(f"there is no {options.lathe}")
    if options.rounds < 1 or options.generate < 2:
        parser.error("there is nothing to time with under 1 round or 2 tokens")

    command = [str(options.lathe), "serve", options.model, "--device", options.device]
    command += ["--threads", str(options.threads), "--context", str(options.generate + 1024)]
    flags = {"none": ["--no-lookup"], "lookup": []}
    if options.draft:
        flags["draft"] = ["--no-lookup", "--draft", options.draft]
    with ExitStack() as servers:
        ports = {name: servers.enter_context(running(command + flags[name])) for name in flags}
        rows = [row for task in TASKS for row in measure(task, ports, options)]
    heading = ["Task", "Tokens", "Speculation", "Tokens/s", "Ratio", "Drafted", "Accepted"]
    print_table(heading, rows)


if __name__ == "__main__":
    main()

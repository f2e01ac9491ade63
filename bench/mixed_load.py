#!/usr/bin/env python3
"""Loads two models of a running `lathe serve` at once, and fails if any request is lost.

Start the server with too little memory for both caches. First one model fills its cache and the
other squeezes it, which must not change a reply that comes from the blocks that stay.
"""

import argparse
import http.client
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

PATIENCE = 600
TOKENS = range(20, 250)  # in any vocabulary


class LostError(Exception):
    """A request was refused or cut short, or its reply changed."""


@dataclass(frozen=True)
class Load:
    port: int
    models: list[str]
    prompt: int  # tokens, at most
    generate: int
    requests: int
    clients: int

    def complete(self, model: str, prompt: list[int]) -> Any:
        body = {"model": model, "prompt": prompt, "max_tokens": self.generate}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": 1}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as link:
            headers = {"Content-Type": "application/json"}
            link.request("POST", "/v1/completions", json.dumps(body), headers)
            response = link.getresponse()
            reply = json.load(response)
        if response.status != http.HTTPStatus.OK:
            raise LostError(f"{model} answered {response.status}: {reply}")
        if reply["usage"]["completion_tokens"] != self.generate:
            raise LostError(f"{model} stopped early: {reply['usage']}")
        return reply

    def complete_all(self, work: list[tuple[str, list[int]]]) -> list[Any]:
        with ThreadPoolExecutor(self.clients) as pool:
            return list(pool.map(lambda each: self.complete(*each), work))

    def mixed_work(self) -> list[tuple[str, list[int]]]:
        """Prompts of many lengths. Some start alike."""
        draw = random.Random(0)
        shared = draw.choices(TOKENS, k=self.prompt // 3)

        def prompt() -> list[int]:
            own = draw.choices(TOKENS, k=draw.randint(2, 2 * len(shared)))
            return draw.choice([own, shared + own])

        return [(draw.choice(self.models), prompt()) for _ in range(self.requests)]


def cached_tokens(reply: Any) -> int:
    return int(reply["usage"]["prompt_tokens_details"]["cached_tokens"])


def squeeze(load: Load) -> bool:
    """Whether the first model had to forget its oldest prompt. It keeps its newest."""
    first, second = load.models
    draw = random.Random(1)
    prompts = [draw.choices(TOKENS, k=load.prompt) for _ in range(load.requests // 4)]
    for prompt in prompts:
        load.complete(first, prompt)
    before = load.complete(first, prompts[-1])
    for prompt in prompts:
        load.complete(second, prompt)
    after = load.complete(first, prompts[-1])
    if cached_tokens(after) != cached_tokens(before):
        raise LostError(f"{first} did not keep its newest prompt")
    if after["choices"] != before["choices"]:
        raise LostError(f"{first} changed its reply when its cache shrank")
    return cached_tokens(load.complete(first, prompts[0])) < load.prompt // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("models", nargs=2)
    parser.add_argument("--prompt", type=int, default=4000)
    parser.add_argument("--generate", type=int, default=64)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--clients", type=int, default=32)
    load = Load(**vars(parser.parse_args()))
    try:
        if not squeeze(load):
            sys.exit("the caches never ran short: lower --memory-mb, or raise --requests")
        load.complete_all(load.mixed_work())
    except LostError as error:
        sys.exit(str(error))
    print(f"the cache gave way and kept its reply; none of {load.requests} requests was lost")


if __name__ == "__main__":
    main()

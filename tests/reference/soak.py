"""A long mixed load on a server of its own, with tiny models: every dialect, schemas, calls,
clients that leave, and more models than may be loaded. It fails on any error, on a lost block, or
if the process grows.

    python tests/reference/soak.py --minutes 30"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import tiny_models
from scripted import CALLING_TEMPLATE
from serving import chat_request, read_events, serve

# A plain, a sliding and a recurrent design, and one with experts. The first is asked most.
MODELS = {"gemma3_text": 12, "qwen3_5_text": 6, "llama": 1, "qwen3_moe": 1}
CLIENTS, REQUESTS_A_ROUND = 6, 24
WORDS = tiny_models.PROSE.split()
ENOUGH_TOKENS = 1200  # for random weights that fill every gap in a value with white space
ALLOWED_GROWTH_BYTES = 8 << 20


def some_words(chance, most):
    start = chance.randrange(len(WORDS))
    return " ".join(WORDS[start : start + chance.randint(1, most)])


def conversation(chance):
    """A few system prompts recur, so that prefixes are reused."""
    system = some_words(random.Random(chance.randrange(5)), 120)
    messages = [{"role": "user", "content": f"{system}\n{some_words(chance, 30)}"}]
    for _ in range(chance.randrange(3)):
        messages += [{"role": r, "content": some_words(chance, 20)} for r in ["assistant", "user"]]
    return messages


def some_schema(chance):
    """From a few hundred, so that the cache of compiled schemas stops growing early."""
    properties = {
        "n": {"type": "integer", "minimum": 0, "maximum": chance.randrange(1, 40)},
        "s": {"type": "string", "pattern": f"^[a-f]{{{chance.randrange(1, 6)}}}$"},
    }
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def post(server, path, body):
    """The reply's values: one, or a stream's."""
    connection = server.send(path, body)
    response = connection.getresponse()
    assert response.status == 200, (path, response.status, response.read())
    values = list(read_events(response)) if body.get("stream") else [json.load(response)]
    connection.close()
    assert values and not any(value.get("error") for value in values), (path, values)
    assert values[-1].get("type") not in ("error", "response.failed"), (path, values)
    return values


def any_chat(chance, model, stream, tokens):
    dialect = chance.choice(["openai", "ollama", "anthropic", "responses"])
    if dialect != "responses":
        return chat_request(dialect, model, conversation(chance), stream, tokens)
    body = {"model": model, "input": conversation(chance), "max_output_tokens": max(tokens, 16)}
    return "/v1/responses", body | {"stream": stream}


def chat(server, chance, model):
    post(server, *any_chat(chance, model, chance.random() < 0.5, chance.randint(1, 40)))


def complete(server, chance, model):
    body = {"model": model, "prompt": some_words(chance, 60), "max_tokens": 12, "n": 3}
    assert len(post(server, "/v1/completions", body | {"logprobs": 2})[0]["choices"]) == 3


def embed(server, chance, model):
    body = {"model": model, "input": [some_words(chance, 40) for _ in range(3)]}
    post(server, chance.choice(["/v1/embeddings", "/api/embed"]), body)


def answer_in_schema(server, chance, model):
    schema = some_schema(chance)
    path, body = chat_request("ollama", model, conversation(chance), False, ENOUGH_TOKENS)
    [reply] = post(server, path, body | {"format": schema, "think": False})
    assert reply["done_reason"] == "stop", reply
    jsonschema.validate(json.loads(reply["message"]["content"]), schema)


def call_function(server, chance, model):
    schema = some_schema(chance)
    path, body = chat_request("anthropic", model, conversation(chance), False, ENOUGH_TOKENS)
    body["tools"] = [{"name": "f", "input_schema": schema}]
    body["tool_choice"] = {"type": "tool", "name": "f"}
    [reply] = post(server, path, body | {"thinking": {"type": "disabled"}, "temperature": 1})
    assert reply["stop_reason"] == "tool_use", reply
    jsonschema.validate(reply["content"][-1]["input"], schema)


def leave(server, chance, model):
    """At once, or after a stream's first line."""
    stream = chance.random() < 0.6
    connection = server.send(*any_chat(chance, model, stream, 800))
    if stream and chance.random() < 0.7:
        response = connection.getresponse()
        assert response.status == 200 and response.readline()
        response.close()
    connection.close()


def be_refused(server, chance, model):
    body = chance.choice([{"prompt": "a " * 5000}, {"prompt": "a", "guided_regex": "(a"}])
    server.call("/v1/completions", body | {"model": model}, status=400)


def unload(server, chance, model):
    """Never the first model, whose books are then kept for long enough to go wrong."""
    body = {"model": chance.choice(list(MODELS)[1:]), "keep_alive": 0, "stream": False}
    post(server, "/api/generate", body)


ACTIONS = {chat: 16, complete: 3, embed: 2, answer_in_schema: 4, call_function: 4, leave: 6}
ACTIONS |= {be_refused: 2, unload: 1}


def act(server, seed):
    chance = random.Random(seed)
    [action] = chance.choices(list(ACTIONS), list(ACTIONS.values()))
    action(server, chance, *chance.choices(list(MODELS), list(MODELS.values())))
    return action.__name__


def settle(server):
    """Waits for every block to come back, and returns the memory and the open files in use."""
    server.wait_until_idle()
    server.wait_for_metric("lathe:window_blocks_in_use", 0)
    return server.memory_bytes(), len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


def run_rounds(server, seconds, pause):
    done, samples, deadline = Counter(), [], time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as clients:
        while time.monotonic() < deadline or len(samples) < 8:
            seeds = range(done.total(), done.total() + REQUESTS_A_ROUND)
            done.update(clients.map(lambda seed: act(server, seed), seeds))
            samples.append(settle(server))
            time.sleep(pause)
    return done, samples


def soak(seconds, pause=0.0):
    with tempfile.TemporaryDirectory() as scratch:
        template = Path(scratch, "template.jinja")
        template.write_text(CALLING_TEMPLATE)
        paths = [Path(scratch, name) for name in MODELS]
        for path in paths:
            tiny_models.save_model(tiny_models.make_model(path.name), path)
        # The cache is small enough that sequences are sometimes set aside.
        sizes = ["--context", 2048, "--kv-tokens", 2048, "--checkpoint-mb", 8, "--max-loaded", 3]
        with serve(*paths, "--chat-template", template, *sizes) as server:
            done, samples = run_rounds(server, seconds, pause)
            log, metrics = server.log(), server.call("/metrics").text
            is_sanitized = server.is_sanitized()
            server.log_path.write_text("")  # or serve() would print every load
    count = len(samples)
    quarters = [samples[count * i // 4 : count * (i + 1) // 4] for i in range(4)]
    memory, files = ([statistics.median(s[i] for s in q) for q in quarters] for i in range(2))
    print(f"{done.total()} requests: {dict(done)}; {log.count('unloaded')} models unloaded")
    print("memory by quarter:", *(f"{m / 2**20:.1f}" for m in memory), "MiB; open files:", *files)
    assert " failed" not in log and 'status="5' not in metrics, log
    assert "unloaded" in log
    assert files[3] <= files[1]
    assert is_sanitized or memory[3] <= memory[1] + ALLOWED_GROWTH_BYTES


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--pause", type=float, default=0, help="seconds between rounds")
    options = parser.parse_args()
    soak(options.minutes * 60, options.pause)

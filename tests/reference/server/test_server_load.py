"""Many clients at once, and clients that leave or stall. Order is asserted, never speed."""

import json
import select
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from byte_models import write_model
from conftest import BUILD, full
from serving import (
    DIALECTS,
    PATIENCE,
    chat_pieces,
    chat_request,
    read_events,
    serve,
    user,
    wait_until,
)

COMPLETE = "/v1/completions"
ENDLESS = {"prompt": "Go", "max_tokens": 60_000, "temperature": 0, "n": 1}
GENERATED, RUNNING = "vllm:generation_tokens_total", "vllm:num_requests_running"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as server:
        yield server


@pytest.fixture(scope="module")
def hasty(model):
    """Its steps take next to no time, and give tokens that depend only on the seed."""
    env = {"LATHE_CUDA_PLUGIN": BUILD / "liblathe-paced.so", "PACE_STEP_US": 100, "PACE_ROW_US": 0}
    with serve(model, "--device", "cuda", "--kv-tokens", 1 << 18, env=env) as server:
        yield server


def at_once(function, items, workers=None):
    with ThreadPoolExecutor(workers or len(items)) as pool:
        return list(pool.map(function, items))


def is_answered(connection):
    return bool(select.select([connection.sock], [], [], 0)[0])


def tokens_until_paused(server, before):
    counts = [before]
    while counts[-1] == before or len(set(counts[-5:])) > 1:
        time.sleep(0.1)
        counts.append(server.metric(GENERATED))
    return counts[-1] - before


def test_a_request_alone_equals_eight_copies_at_once(server):
    body = {"prompt": "The same words. " * 9, "temperature": 0, "max_tokens": 100, "logprobs": 1}
    alone = server.json(COMPLETE, body)["choices"]
    assert at_once(lambda _: server.json(COMPLETE, body)["choices"], range(8)) == [alone] * 8


def test_preemption_leaves_the_output_unchanged(server, model):
    prompts = [f"{number} is where this one starts" for number in range(8)]
    body = {"prompt": prompts, "max_tokens": 200, "seed": 3, "temperature": 1, "ignore_eos": True}
    roomy = server.json(COMPLETE, body)["choices"]
    with serve(model, "--kv-tokens", 512) as cramped:
        assert "context of 512 tokens" in cramped.log()
        assert cramped.json(COMPLETE, body)["choices"] == roomy
        assert cramped.metric("vllm:num_preemptions_total") > 0
        cramped.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_work_stops_when_the_client_leaves(server, dialect, stream):
    server.wait_until_idle()
    before = server.metric(GENERATED)
    connection = server.send(*chat_request(dialect, "tiny", user("Go"), stream, 60_000))
    wait_until(lambda: server.metric(GENERATED) > before, "the first token")
    connection.close()
    server.wait_until_idle()
    assert server.metric(GENERATED) - before < 20_000
    assert chat_pieces(server, dialect, "tiny", user("Next"), stream)


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_newcomer(server):
    server.wait_until_idle()
    streaming = server.send(COMPLETE, ENDLESS | {"stream": True})
    next(read_events(streaming.getresponse()))
    long = server.send(COMPLETE, {"prompt": "long " * 13_000, "max_tokens": 1})
    server.wait_for_metric(RUNNING, 2)
    before = server.metric(GENERATED)
    wait_until(lambda: server.metric(GENERATED) >= before + 5, "the stream to flow")
    assert len(server.complete("A newcomer", max_tokens=3)) == 3
    assert not is_answered(long)
    long.close()  # before its first token
    streaming.close()
    server.wait_until_idle()


def test_a_large_batch_leaves_room_for_others(server):
    server.wait_until_idle()
    batch = server.send(COMPLETE, ENDLESS | {"prompt": ["Go"] * 40, "n": 8})
    server.wait_for_metric(RUNNING, 32)
    assert len(server.complete("A newcomer", max_tokens=3)) == 3
    assert server.metric("vllm:num_requests_waiting") == 0
    batch.close()
    server.wait_until_idle()


def test_a_list_of_prompts_does_not_take_every_slot(model):
    with serve(model, "--max-running", 2) as server:
        body = {"prompt": list("abcdefgh"), "max_tokens": 4000, "ignore_eos": True}
        batch = server.send("/v1/completions", body)
        server.wait_for_metric("vllm:num_requests_waiting", 6)
        server.complete("Hi", max_tokens=1)
        assert server.metric("vllm:num_preemptions_total") == 1
        batch.close()


def test_a_slow_template_holds_up_no_other_request(tmp_path):
    """Only the limit on a template's work would end this one, after a thousand times the work of
    the other request, so the server is not asked to finish it."""
    slow = "{% for m in messages %}" * 3 + "{% endfor %}" * 3 + "{{ messages[0].content }}"
    with serve(write_model(tmp_path / "slow", template=slow)) as server:
        rendering = server.send("/tokenize", {"messages": user("a") * 1500})
        server.wait_for_metric("lathe:model_requests", 1)
        assert len(server.complete("Meanwhile", max_tokens=2)) == 2
        assert not is_answered(rendering)
        server.kill()
        rendering.close()


def test_a_client_that_stops_reading_pauses_only_its_own_reply(server):
    """Each event is over a kilobyte, so the whole reply is far more than any buffer holds."""
    server.wait_until_idle()
    before, total = server.metric(GENERATED), 64 * 150
    path, body = chat_request("openai", "tiny", user("Go"), True, 150)
    stalled = server.send(path, body | {"n": 64, "logprobs": True, "top_logprobs": 20})
    assert tokens_until_paused(server, before) < total / 2
    assert len(server.complete("Another client", max_tokens=3)) == 3
    texts = [""] * 64
    for event in read_events(stalled.getresponse()):
        texts[event["choices"][0]["index"]] += event["choices"][0]["delta"]["content"]
    stalled.close()
    assert len(texts[0]) == 150 and texts == texts[:1] * 64


def test_a_fast_stream_loses_nothing_when_its_socket_fills(hasty):
    choices, tokens = 16, 4000
    body = {"prompt": "Go", "n": choices, "max_tokens": tokens, "seed": 5, "ignore_eos": True}
    whole = [choice["text"] for choice in hasty.json(COMPLETE, body)["choices"]]
    before = hasty.metric(GENERATED)
    stalled = hasty.send(COMPLETE, body | {"stream": True})
    assert tokens_until_paused(hasty, before) < choices * tokens
    texts = [""] * choices
    for event in read_events(stalled.getresponse()):
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    stalled.close()
    assert texts == whole


def run_load_clients(server, *options):
    command = [BUILD / "load_clients", "--port", server.port, *options]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


@pytest.mark.parametrize("route", [[], ["--chat"]])
def test_load_clients_count_what_the_server_made(hasty, route):
    before = hasty.metric(GENERATED)
    result = run_load_clients(hasty, "--clients", 64, "--requests", 2, "--generate", 40, *route)
    figures = json.loads(result.stdout)
    assert figures["tokens"] == 64 * 2 * 40 == hasty.metric(GENERATED) - before
    assert figures["first_token_ms"] and figures["gap_ms"]


def test_load_clients_pass_on_a_refusal(hasty):
    result = run_load_clients(hasty, "--clients", 1, "--prompt", 500_000)
    assert result.returncode == 1 and "the prompt is too long" in result.stderr


def test_a_full_queue_gets_a_429(model):
    with serve(model, "--max-running", 1, "--max-waiting", 2) as server:
        held = [server.send(COMPLETE, ENDLESS)]
        server.wait_for_metric(RUNNING, 1)
        held += [server.send(COMPLETE, ENDLESS) for _ in range(2)]
        server.wait_for_metric("vllm:num_requests_waiting", 2)
        for dialect in DIALECTS:
            refused = server.call(*chat_request(dialect, "tiny", user("Hi"), True), status=429)
            assert refused.headers["Retry-After"]
        for connection in held:
            connection.close()
        server.wait_until_idle()
        batch = server.json(COMPLETE, {"prompt": ["a"] * 20, "max_tokens": 2})
        assert len(batch["choices"]) == 20  # it waits for its own places


def refuses_connections(server):
    try:
        socket.create_connection(("127.0.0.1", server.port)).close()
    except ConnectionError:
        return True
    return False


def test_sigterm_drains_and_a_second_signal_stops(model):
    with serve(model, "--max-running", 1) as server:
        idle = server.send("/health")
        idle.getresponse().read()
        blocker = server.send(COMPLETE, ENDLESS)
        server.wait_for_metric(RUNNING, 1)
        queued = server.send(COMPLETE, ENDLESS | {"max_tokens": 50})
        server.wait_for_metric("vllm:num_requests_waiting", 1)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(server), "the port to close")
        assert server.send("/health", connection=idle).getresponse().status == 503
        blocker.close()
        assert json.load(queued.getresponse())["usage"]["completion_tokens"] == 50
        assert server.process.wait(PATIENCE) == 0

    with serve(model) as server:
        endless = server.send(COMPLETE, ENDLESS)
        server.wait_for_metric(RUNNING, 1)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(server), "the port to close")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert endless.getresponse().status == 503


def churn(server, numbers, connections):
    """Distinct streamed requests, every fifth abandoned half-way. Returns the others' replies."""

    def client(share):
        connection, replies = server.connect(), {}
        for number in share:
            body = {"prompt": f"{number} " * 8, "max_tokens": 24, "temperature": 0, "stream": True}
            response = server.send(COMPLETE, body, connection=connection).getresponse()
            assert response.status == 200
            if number % 5 == 0:
                assert len(list(islice(read_events(response), 12))) == 12
                connection.close()
            else:
                replies[body["prompt"]] = "".join(
                    event["choices"][0]["text"] for event in read_events(response)
                )
        connection.close()
        return replies

    size = len(numbers) // connections
    shares = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    return {prompt: text for replies in at_once(client, shares) for prompt, text in replies.items()}


@pytest.mark.parametrize(("requests", "connections"), [(250, 10), full(5000, 200)])
def test_under_churn_answers_are_whole_and_memory_levels_off(model, requests, connections):
    with serve(model, "--kv-tokens", 4096) as server:
        memory = []
        for start in range(0, requests, requests // 5):
            replies = churn(server, range(start, start + requests // 5), connections)
            server.wait_until_idle()
            memory.append(server.memory_bytes())
            assert len(replies) == requests // 5 * 4 // 5
            body = {"prompt": list(replies), "max_tokens": 24, "temperature": 0}
            expected = server.json(COMPLETE, body)["choices"]
            assert list(replies.values()) == [choice["text"] for choice in expected]
        print("bytes in memory after each fifth:", memory)
        if not server.is_sanitized():  # a sanitizer holds on to freed memory
            assert memory[-1] - memory[1] < 8 * 2**20 and memory[-1] < 150 * 2**20

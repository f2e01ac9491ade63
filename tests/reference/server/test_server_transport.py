"""Connections: valid HTTP gets in, and those that stall or have no key hold little."""

import http.client
import json
import os
import re
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from byte_models import write_model
from conftest import BUILD
from scripted import SCRIPTED_DEVICE
from serving import (
    DIALECTS,
    PATIENCE,
    Endpoint,
    chat_request,
    free_port,
    read_events,
    serve,
    user,
    wait_until,
)

COMPLETE = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 2}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
KEY = {"Authorization": "Bearer k"}
CHUNKED = "Transfer-Encoding: chunked"
MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc or prlimit")
slow_if_sanitized = pytest.mark.full if BUILD.name.endswith("san") else lambda test: test


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(model):
    with serve(model, "--api-key", "k") as server:
        yield server


def head(*headers, path=COMPLETE, version="1.1"):
    lines = [f"POST {path} HTTP/{version}", "Host: localhost", *headers, "", ""]
    return "\r\n".join(lines).encode()


def wire(body, **options):
    text = json.dumps(body).encode()
    return head(f"Content-Length: {len(text)}", **options) + text


def connect(server, sent=b""):
    client = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    client.sendall(sent)
    return client


def response_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response


def is_readable(client):
    return bool(select.select([client], [], [], 0)[0])


def is_port_closed(server):
    with suppress(ConnectionError), connect(server):
        return False
    return True


def in_chunks(body):
    return b"".join(b"1;note=x\r\n%c\r\n" % byte for byte in json.dumps(body).encode())


VALID = {
    "no host": b"GET /api/tags HTTP/1.0\r\n\r\n",
    "empty line first": b"\r\n" + HEALTH,
    "bare line feeds": HEALTH.replace(b"\r", b""),
    "whole URL": HEALTH.replace(b"/health", b"http://localhost/health?a=b"),
    "spaces after a value": HEALTH.replace(b"localhost", b"localhost \t"),
    "escaped path": HEALTH.replace(b"health", b"%68ealth"),
    "large cookie": HEALTH.replace(b"\r\n\r\n", b"\r\nCookie: a=%s\r\n\r\n" % (b"x" * 65000)),
    "chunks and a trailer": head(CHUNKED) + in_chunks(SHORT) + b"0\r\nDigest: x\r\n\r\n",
    "names in lower case": wire(SHORT).replace(b"Content-Length: ", b"content-length:"),
}


@pytest.mark.parametrize("name", VALID)
def test_valid_http_is_answered(server, name):
    with connect(server, VALID[name]) as client:
        assert response_on(client).status == 200


INVALID = {
    "two lengths": head("Content-Length: 2", "Content-Length: 3") + b"{} ",
    "length and chunks": head("Content-Length: 5", CHUNKED) + b"0\r\n\r\n",
    "unknown coding": head("Transfer-Encoding: gzip"),
    "no number": head("Content-Length: many"),
    "no chunk": head(CHUNKED) + b"xyz\r\n",
    "endless header": head("Note: " + "x" * MIB),
}


@pytest.mark.parametrize("name", INVALID)
def test_what_follows_invalid_http_is_not_served(server, name):
    with connect(server, INVALID[name] + HEALTH) as client:
        received = client.makefile("rb").read()
    assert re.match(rb"HTTP/1.1 (400|431|501) ", received) and b" 200 " not in received


@pytest.mark.parametrize("framing", [f"Content-Length: {32 * MIB}", CHUNKED])
@pytest.mark.parametrize("more", [[], ["Expect: 100-continue"]])
def test_the_key_is_checked_before_the_body(keyed, framing, more):
    with connect(keyed, head(framing, *more)) as client:
        assert client.makefile("rb").readline().startswith(b"HTTP/1.1 401 ")


def test_a_client_that_sends_its_whole_body_first_still_reads_the_refusal(keyed):
    assert keyed.json(COMPLETE, b" " * 30 * MIB, status=401)["error"]["code"] == "invalid_api_key"


@slow_if_sanitized
def test_a_body_in_chunks_has_the_same_limit(server):
    chunk = b"%x\r\n%s\r\n" % (MIB, b" " * MIB)
    with connect(server, head(CHUNKED) + chunk * 33 + b"0\r\n\r\n") as client:
        assert response_on(client).status == 413


@pytest.mark.parametrize(
    ("start", "filling"),
    [(b"", b"x"), (b"1;", b"x"), (b"fffffff\r\n", b" "), (b"0\r\nNote: ", b"x")],
    ids=["size", "extension", "data", "trailer"],
)
@slow_if_sanitized
def test_an_endless_body_is_not_taken_for_ever(server, start, filling):
    with connect(server, head(CHUNKED) + start) as client, pytest.raises(ConnectionError):
        for _ in range(100):
            client.sendall(filling * MIB)
    server.call("/health")


def test_requests_whose_replies_are_unread_stay_in_the_socket(keyed):
    with connect(keyed) as client, pytest.raises(TimeoutError):
        client.settimeout(0.5)
        for _ in range(100):
            client.sendall(HEALTH * 25_000)
    keyed.call(COMPLETE, SHORT, headers=KEY)


@slow_if_sanitized
def test_stalled_uploads_give_way_to_a_live_one(server):
    sent = wire(SHORT | {"user": "x" * 31 * MIB})
    with ExitStack() as clients:
        stalled = [clients.enter_context(connect(server, sent[:-1])) for _ in range(9)]
        server.call(COMPLETE, SHORT | {"user": "x" * 10 * MIB})
        statuses = []
        for client in [stalled[0], stalled[-1]]:
            client.sendall(sent[-1:])
            statuses.append(response_on(client).status)
    assert statuses == [429, 200]


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@on_linux
@slow_if_sanitized
def test_stalled_connections_make_room_when_descriptors_run_out(model):
    with serve(model, "--api-key", "k") as server, ExitStack() as clients:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (40, 40))
        before, start = cpu_seconds(server.process), time.monotonic()
        stalled = [clients.enter_context(connect(server, HEALTH[: i % 35])) for i in range(50)]
        server.call("/health")
        assert is_readable(stalled[0]) and not is_readable(stalled[-1])
        assert cpu_seconds(server.process) - before < (time.monotonic() - start) / 2
        assert server.log().count("Too many open files") == 1


@slow_if_sanitized
def test_connections_leave_descriptors_for_loading_a_model(model, tmp_path):
    limited = ["sh", "-c", 'ulimit -n 100; exec "$@"', "sh"]
    arguments = [model, write_model(tmp_path / "other"), "--max-loaded", 1]
    with serve(*arguments, prefix=limited) as server, ExitStack() as clients:
        for _ in range(70):
            clients.enter_context(connect(server))
        server.call(COMPLETE, SHORT | {"model": "other"})
        assert re.findall(r"at its limit, with (\d+) connections", server.log()) == ["50"]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_stream_that_shutdown_cuts_off_ends_with_an_error(model, version):
    requests = [chat_request(dialect, "tiny", user("Go"), True, 60_000) for dialect in DIALECTS]
    requests.append(("/v1/responses", {"input": "Go", "stream": True, "temperature": 0}))
    with serve(model) as server, ExitStack() as clients:
        sent = [wire(body, path=path, version=version) for path, body in requests]
        streams = [response_on(clients.enter_context(connect(server, each))) for each in sent]
        server.process.terminate()
        wait_until(lambda: is_port_closed(server), "the port to close")
        server.process.terminate()
        openai, ollama, anthropic, responses = [list(read_events(each))[-1] for each in streams]
        assert server.process.wait(PATIENCE) == 0
    told = "the server is shutting down"
    assert openai["error"]["message"] == ollama["error"] == anthropic["error"]["message"] == told
    assert told in json.dumps(responses) and responses["type"] in ("error", "response.failed")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_request_that_is_arriving_at_shutdown_is_answered(model, number):
    sent = wire(SHORT)
    with serve(model) as server, connect(server, sent[:-5]) as client:
        server.call("/health")  # by when the other's start has been read
        server.process.send_signal(number)
        wait_until(lambda: is_port_closed(server), "the port to close")
        server.process.send_signal(signal.SIGHUP)  # which never means "stop now"
        client.sendall(sent[-5:])
        response = response_on(client)
        assert (response.status, response.headers["Connection"]) == (200, "close")
        assert server.process.wait(PATIENCE) == 0


def test_under_nohup_a_hangup_changes_nothing(model):
    with serve(model, prefix=["nohup"]) as server:
        server.process.send_signal(signal.SIGHUP)
        for _ in range(2):
            server.call(COMPLETE, SHORT)


def test_health_is_a_503_until_the_first_load_ends(model, tmp_path):
    (hold := tmp_path / "hold").touch()
    env = os.environ | SCRIPTED_DEVICE | {"LATHE_API_KEY": "", "SCRIPT_HOLD_LOAD": hold}
    server = Endpoint(free_port())
    command = [BUILD / "lathe", "serve", model, "--device", "cuda", "--port", str(server.port)]
    with subprocess.Popen(command, env=env) as lathe:
        try:
            wait_until(lambda: not is_port_closed(server), "the port to open")
            early = server.send(COMPLETE, SHORT)
            assert "loading" in server.call("/health", status=503).text
            hold.unlink()
            assert early.getresponse().status == 200
            wait_until(lambda: server.send("/health").getresponse().status == 200, "readiness")
        finally:
            lathe.kill()


@slow_if_sanitized
def test_a_client_that_stops_reading_does_not_hold_up_a_swap(model, tmp_path):
    path, body = chat_request("openai", "tiny", user("Go"), True, 60_000)
    with serve(model, write_model(tmp_path / "other"), "--max-loaded", 1) as server:
        unread = server.send(path, body | {"n": 4, "logprobs": True, "top_logprobs": 20})
        stream = unread.getresponse()
        server.call(COMPLETE, SHORT | {"model": "other"})
        assert "stopped reading" in list(read_events(stream))[-1]["error"]["message"]

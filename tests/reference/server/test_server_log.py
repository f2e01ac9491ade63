"""The log has one line for each request, and no prompt unless that is asked for."""

import json
import os
import shlex
import subprocess

import pytest
from byte_models import write_model
from conftest import BUILD
from serving import DIALECTS, Endpoint, chat_request, free_port, serve, user, wait_until

SECRET = "a private question, long enough to fill a block of the cache"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("log") / "model.gguf")


def records(server):
    lines = map(json.loads, server.log().splitlines())
    return [line for line in lines if "path" in line]


def test_each_dialect_is_logged_with_the_counts_of_its_reply(model):
    with serve(model, "--alias", "m", "--log-format", "json", "--api-key", "sesame") as server:
        key = {"headers": {"Authorization": "Bearer sesame"}}
        chat = "/v1/chat/completions", {"messages": user(SECRET), "max_tokens": 4, "store": True}
        for _ in range(2):
            usage = server.json(*chat, **key)["usage"]
        for dialect in DIALECTS:
            server.call(*chat_request(dialect, "m", user(SECRET), True, max_tokens=4), **key)
        server.call("/health")
        first, second, *streamed = records(server)
        assert "sesame" not in server.log() and "private" not in server.log()
    assert first["cached_tokens"] == 0 < second["cached_tokens"]
    assert second["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"]
    assert second["generated_tokens"] == usage["completion_tokens"]
    assert len(streamed) == len(DIALECTS)
    for record in (second, *streamed):
        wanted = {"client": "127.0.0.1", "method": "POST", "status": 200, "model": "m"}
        assert record.items() >= (wanted | {"prompt_tokens": usage["prompt_tokens"]}).items()
        assert record.get("first_token_seconds", 0) <= record["seconds"]


def test_errors_have_their_reason_and_stay_on_their_line(model):
    with serve(model, "--log-errors-only", "--api-key", "k") as server:
        key = {"headers": {"Authorization": "Bearer k"}}
        server.call("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, **key)
        server.call("/v1/models?key=k", status=401)
        refusal = server.json("/v1/completions", {"prompt": "Hi", "top_p": 7}, 400, **key)
        server.call("/a%0Alathe:%20forged%1B[2J%C2%9B%22", status=404)
        lines = [line for line in server.log().splitlines() if " path=" in line]
        assert all(line.isprintable() for line in lines) and "\nlathe: forged" not in server.log()
    fields = [dict(word.split("=", 1) for word in shlex.split(line)[1:]) for line in lines]
    assert [line["status"] for line in fields] == ["401", "400", "404"]
    assert fields[0]["path"] == "/v1/models"
    assert fields[1]["error"] == refusal["error"]["message"]


def test_prompts_when_asked_for(model):
    body = {"prompt": SECRET + "\n" * 9000, "max_tokens": 1}
    with serve(model, "--log-format", "json", "--log-prompts") as server:
        server.send("/tokenize", body).getresponse()
        assert [record["body"] for record in records(server)] == [body]


def test_a_log_that_nobody_reads_holds_nothing_up(model):
    server = Endpoint(free_port())
    command = [BUILD / "lathe", "serve", model, "--threads", "1", "--port", str(server.port)]
    env = os.environ | {"LATHE_API_KEY": ""}
    with subprocess.Popen([*command, "--log-prompts"], stderr=subprocess.PIPE, env=env) as lathe:
        try:
            wait_until(lambda: b"listening" in lathe.stderr.readline(), "the server to listen")
            for _ in range(5):
                server.call("/tokenize", {"prompt": "a" * 100_000})
            os.read(lathe.stderr.fileno(), 1 << 20)
            server.call("/v1/models")
            later = os.read(lathe.stderr.fileno(), 1 << 20).decode().splitlines()
            assert later[-2] == "lathe: warning: 5 lines of the log could not be written"
            assert 'path="/v1/models" status=200' in later[-1]
        finally:
            lathe.kill()

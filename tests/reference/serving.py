"""What the server's tests share: a running server and its clients."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from conftest import BUILD

PATIENCE = 120  # seconds; only a failing test waits this long


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.01)
    return result


def read_events(response):
    """The JSON values of a stream, in either framing. Each line must be whole UTF-8."""
    for line in response:
        line = line.decode().removeprefix("data: ").strip()
        if line.startswith("{"):
            yield json.loads(line)


class Endpoint:
    """Plain HTTP to one port on loopback."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        # A new client reads the system's certificates, which costs more than most tests.
        self.openai, self.anthropic = cache(self.openai), cache(self.anthropic)
        self.ollama = cache(self.ollama)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def send(self, path, body=None, method=None, headers=None, connection=None):
        """Sends a request, and returns its connection with the reply unread."""
        connection = connection or self.connect()
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def call(self, path, body=None, status=200, **options):
        """The response, read into `text`, having checked its status."""
        connection = self.send(path, body, **options)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        assert response.status == status, response.text
        return response

    def json(self, path, body=None, status=200, **options):
        return json.loads(self.call(path, body, status, **options).text)

    def complete(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 0} | fields
        return self.json("/v1/completions", body)["choices"][0]["text"]

    def metric(self, name):
        """Summed over its labels."""
        lines = self.call("/metrics").text
        return sum(
            map(float, re.findall(rf"^{re.escape(name)}(?:{{.*}})? (\S+)$", lines, re.MULTILINE))
        )

    def wait_for_metric(self, name, value):
        wait_until(lambda: self.metric(name) == value, f"{name} to be {value}")

    def wait_until_idle(self):
        for name in ["lathe:model_requests", "vllm:num_requests_running", "lathe:kv_blocks_in_use"]:
            self.wait_for_metric(name, 0)

    def openai(self, key="none", strict=True):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            _strict_response_validation=strict,
        )

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True
        )

    def ollama(self):
        import ollama

        return ollama.Client(host=self.url)


class Server(Endpoint):
    def __init__(self, process, log_path):
        self.process, self.log_path, self.killed = process, log_path, False
        super().__init__(int(wait_until(self.listening_port, "the server to listen")))

    def log(self):
        return self.log_path.read_text()

    def listening_port(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"listening on http://\S+:(\d+)[\n\"]", self.log())
        return found and found[1]

    def kill(self):
        self.killed = True
        self.process.kill()
        self.process.wait()

    def memory_bytes(self):
        if sys.platform == "darwin":
            return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", str(self.process.pid)]))
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * sum(map(int, re.findall(r"(?:VmRSS|VmSwap):\s*(\d+)", status)))

    def is_sanitized(self):
        return re.search(rb"__[at]san_init", Path(self.process.args[0]).read_bytes())


@contextmanager
def serve(*arguments, env=None, prefix=()):
    """A server with empty stores and no way to a hub. It must stop cleanly, which is also where a
    sanitizer's report fails the test. `prefix` is a command that execs it."""
    with tempfile.TemporaryDirectory() as folder:
        stores = {name: f"{folder}/{name}" for name in ["LATHE_HOME", "OLLAMA_MODELS", "HF_HOME"]}
        closed = {"LATHE_OLLAMA_REGISTRY": "off", "HF_HUB_OFFLINE": "1", "LATHE_API_KEY": ""}
        log_path = Path(folder) / "log"
        command = [*prefix, BUILD / "lathe", "serve", "--port", "0", "--threads", "1"]
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [*command, *map(str, arguments)],
                stderr=log,
                env=os.environ | stores | closed | {k: str(v) for k, v in (env or {}).items()},
            )
        try:
            server = Server(process, log_path)
            yield server
            process.send_signal(signal.SIGTERM)
            assert server.killed or process.wait(PATIENCE) == 0
        finally:
            process.kill()
            process.wait()
            print(log_path.read_text())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def chat_request(dialect, model, messages, stream, max_tokens=32, stop=()):
    """The path and body of the same greedy chat in each dialect."""
    body = {"model": model, "messages": messages, "stream": stream}
    if dialect == "ollama":
        options = {"temperature": 0, "num_predict": max_tokens, "stop": stop}
        return "/api/chat", body | {"options": options}
    body |= {"temperature": 0, "max_tokens": max_tokens}
    if dialect == "openai":
        return "/v1/chat/completions", body | {"stop": stop}
    return "/v1/messages", body | {"stop_sequences": stop}


def text_of(value):
    """The text in a reply or a stream's event, in any dialect."""
    for choice in value.get("choices", []):
        return (choice.get("delta") or choice["message"])["content"]
    if "done" in value:
        return value["message"]["content"]
    return value["content"][0]["text"] if "content" in value else value.get("delta", {}).get("text")


def chat_pieces(server, *request, **options):
    connection = server.send(*chat_request(*request, **options))
    response = connection.getresponse()
    assert response.status == 200, response.read()
    pieces = [text for value in read_events(response) if (text := text_of(value))]
    connection.close()
    return pieces


DIALECTS = ["openai", "ollama", "anthropic"]

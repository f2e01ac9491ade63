"""What the server's tests share: a running server, its clients, and tiny models to serve."""

import http.client
import json
import math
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

import gguf
import numpy as np
from conftest import BUILD, finish_gguf

PATIENCE = 120  # seconds; only a failing test waits this long
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# A token below 256 is that byte. Then come the control tokens, then a few longer pieces.
CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|fim_suffix|>"]
CONTROLS += ["<|fim_middle|>"]
BOS, TURN_START, TURN_END, FIM_PREFIX, FIM_SUFFIX, FIM_MIDDLE = range(256, 262)
PIECES = [b" 4", b", 5", b", ", b" 7", b", 8", b"\x00\x00"]
VOCABULARY = [bytes([byte]) for byte in range(256)] + [c.encode() for c in CONTROLS] + PIECES

# What the scripted model says to any prompt, a token an item.
SCRIPT = [b" 4", b", 5", b", ", b"6", b",", b" 7", b", 8"]
SCRIPT += [bytes([byte]) for byte in "😀中".encode()] + [b"<|im_end|>"]
SCRIPT_TEXT = " 4, 5, 6, 7, 8😀中"
WIDTH = 64


def spell(piece):
    """Bytes in the alphabet of byte-level BPE."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in plain]
    return "".join(chr(byte if byte in plain else 256 + moved.index(byte)) for byte in piece)


def tiny_weights(seed, scripted, vocabulary_size):
    """A random model prefers printable ASCII. A scripted one maps each token to the next."""
    generator = np.random.default_rng(seed)

    def normal(rows, scale):
        return generator.normal(0, scale, (rows, WIDTH)).astype(np.float32)

    embedding, head = normal(vocabulary_size, 1), normal(vocabulary_size, 0.4)
    head[:32] = head[127:] = 0
    if scripted:
        embedding[:], head[:] = np.eye(WIDTH)[0], 0
        for place, piece in enumerate(SCRIPT):
            head[VOCABULARY.index(piece), place] = 10
            embedding[VOCABULARY.index(piece)] = np.eye(WIDTH)[(place + 1) % len(SCRIPT)]
    weights = {"token_embd": embedding, "output": head, "output_norm": np.ones(WIDTH, np.float32)}
    for layer in range(2):
        for name in ["attn_norm", "ffn_norm"]:
            weights[f"blk.{layer}.{name}"] = np.ones(WIDTH, np.float32)
        for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
            weights[f"blk.{layer}.{name}"] = normal(WIDTH, 0 if scripted else 0.2)
    return weights


def start_model(
    path,
    template=CHATML,
    add_bos=False,
    context=65536,
    pooling=None,
    controls=(),
    added=(),
    eos="<|im_end|>",
    layers=2,
    feed_forward=WIDTH,
):
    """A writer that lacks only the weights, and the vocabulary's size. `controls` are more control
    tokens, and `added` are tokens such as <think>, which are text."""
    kinds = gguf.TokenType
    tokens = {spell(piece): kinds.NORMAL for piece in VOCABULARY}
    tokens |= dict.fromkeys([*CONTROLS, *controls], kinds.CONTROL)
    tokens |= dict.fromkeys(added, kinds.USER_DEFINED)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_merges([spell(b"\0") + " " + spell(b"\0")])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(list(tokens).index(eos))
    writer.add_add_bos_token(add_bos)
    writer.add_chat_template(template)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling])
    return writer, len(tokens)


def write_model(path, seed=0, scripted=False, **settings):
    writer, vocabulary_size = start_model(path, **settings)
    for name, values in tiny_weights(seed, scripted, vocabulary_size).items():
        writer.add_tensor(f"{name}.weight", values)
    finish_gguf(writer)
    return path


def write_hollow_model(path, least_bytes):
    """A model of zeros that takes no room on disk."""
    inner = 2**20
    layers = least_bytes // (3 * inner * WIDTH * 4) + 1
    writer, vocabulary_size = start_model(path, layers=layers, feed_forward=inner)
    shapes = {"token_embd": (vocabulary_size, WIDTH), "output_norm": (WIDTH,)}
    block = dict.fromkeys(["attn_norm", "ffn_norm"], (WIDTH,))
    block |= dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    block |= {"ffn_gate": (inner, WIDTH), "ffn_up": (inner, WIDTH), "ffn_down": (WIDTH, inner)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), 4 * math.prod(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    os.truncate(path, header + 4 * sum(map(math.prod, shapes.values())))
    return path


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
        found = re.search(r"listening on http://\S+:(\d+)\n", self.log())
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
def serve(*arguments, env=None):
    """A server with empty stores and no way to a hub. It must stop cleanly, which is also where a
    sanitizer's report fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        stores = {name: f"{folder}/{name}" for name in ["LATHE_HOME", "OLLAMA_MODELS", "HF_HOME"]}
        closed = {"LATHE_OLLAMA_REGISTRY": "off", "HF_HUB_OFFLINE": "1", "LATHE_API_KEY": ""}
        log_path = Path(folder) / "log"
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [BUILD / "lathe", "serve", "--port", "0", "--threads", "1", *map(str, arguments)],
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

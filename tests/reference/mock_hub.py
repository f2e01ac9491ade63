"""A Hugging Face hub and an Ollama registry on loopback, and the files that they serve."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
from safetensors.numpy import save_file
from serving import CHATML, PATIENCE
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PAGE = 3  # entries in a page of a repository's tree


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def tree_entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": git_digest(data)}
    if path.endswith((".gguf", ".safetensors")):
        entry |= {"oid": git_digest(b"pointer"), "lfs": {"oid": sha256(data), "size": len(data)}}
    return entry


def ollama_model(weights, family="llama", **layers):
    """A manifest and its blobs. Each keyword is a layer: its media type's last word, its text."""
    blobs = {}

    def describe(media_type, data):
        blobs[sha256(data)] = data
        return {"mediaType": media_type, "digest": f"sha256:{sha256(data)}", "size": len(data)}

    config = json.dumps({"model_format": "gguf", "model_family": family}).encode()
    contents = ({"model": weights} if weights else {}) | {k: v.encode() for k, v in layers.items()}
    return {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": describe("application/vnd.docker.container.image.v1+json", config),
        "layers": [describe(f"application/vnd.ollama.image.{k}", v) for k, v in contents.items()],
    }, blobs


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path = unquote(url.path)
        hub.authorizations.append((self.server, self.headers["Authorization"]))
        if self.server is hub.storage:
            self.send_blob(path[1:])
        elif hub.canned:
            self.answer(*hub.canned.pop(0))
        elif found := re.fullmatch(r"/v2/(.+)/(manifests|blobs)/(.+)", path):
            self.registry(*found.groups())
        elif found := re.fullmatch(r"/(?:api/models/)?([^/]+/[^/]+)/(\w+)/(\w+)/?(.*)", path):
            self.repository(*found.groups(), int(parse_qs(url.query).get("cursor", [0])[0]))
        else:
            self.answer(404)

    def redirect(self, digest):
        port = self.server.hub.storage.server_port
        self.answer(302, b"Found", {"Location": f"http://127.0.0.1:{port}/{digest}"})

    def registry(self, name, kind, reference):
        manifest = self.server.hub.manifests.get(f"{name}:{reference}")
        if kind == "blobs":
            self.redirect(reference.removeprefix("sha256:"))
        elif manifest and manifest["mediaType"] in self.headers["Accept"]:
            self.answer(200, manifest)
        else:
            self.answer(404, {"errors": [{"code": "MANIFEST_UNKNOWN"}]})

    def repository(self, name, action, revision, path, cursor):
        hub = self.server.hub
        name = next((known for known in hub.trees if known.lower() == name.lower()), None)
        if not name:
            return self.answer(401, {"error": "Invalid username or password."})
        tree = hub.trees[name]
        commit = git_digest(json.dumps(tree).encode())
        if action == "revision":
            return self.answer(200, {"id": name, "sha": commit})
        assert revision == commit
        if action == "tree":
            link = (
                f"{hub.url}/api/models/{name}/tree/{commit}?recursive=true&cursor={cursor + PAGE}"
            )
            more = {"Link": f'<{link}>; rel="next"'} if cursor + PAGE < len(tree) else {}
            return self.answer(200, tree[cursor : cursor + PAGE], more)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        entry = next(entry for entry in tree if entry["path"] == path)
        hub.files_asked.append(path)
        if "lfs" in entry:
            return self.redirect(entry["lfs"]["oid"])
        return self.answer(200, hub.blobs[entry["oid"]])

    def send_blob(self, digest):
        hub = self.server.hub
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.downloads.append((digest, asked))
        start = asked if hub.honours_ranges else 0
        data = hub.blobs[digest]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        end = hub.cuts.pop(0) if hub.cuts else len(data)
        try:
            self.wfile.write(data[start:end])
        except ConnectionError:  # lathe refused the rest
            return
        if end < len(data):
            hub.hang_up.wait(PATIENCE)


class MockHub:
    """Like the real ones, it redirects large files to a second server."""

    def __init__(self):
        self.trees, self.manifests, self.blobs = {}, {}, {}
        self.token = None  # if set, files are gated behind it
        self.canned = []  # answers to give before the real ones
        self.cuts = []  # offsets at which the next downloads stop, until `hang_up` is set
        self.hang_up = threading.Event()
        self.honours_ranges = True
        self.files_asked, self.downloads, self.authorizations = [], [], []
        self.api, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        self.url = f"http://127.0.0.1:{self.api.server_port}"

    def publish(self, name, files):
        self.trees[name] = [{"type": "directory", "path": "onnx", "size": 0, "oid": "0" * 40}]
        self.trees[name] += [tree_entry(path, data) for path, data in files.items()]
        for data in files.values():
            self.blobs |= {sha256(data): data, git_digest(data): data}

    def publish_ollama(self, name, weights, **layers):
        self.manifests[name], blobs = ollama_model(weights, **layers)
        self.blobs |= blobs
        return self.manifests[name]


@contextmanager
def mock_hub():
    hub = MockHub()
    for server in hub.api, hub.storage:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
    try:
        yield hub
    finally:
        hub.hang_up.set()
        for server in hub.api, hub.storage:
            server.shutdown()
            server.server_close()


def folder_weights():
    generator = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (258, 64), "lm_head": (258, 64), "model.norm": (64,)}
    for name in ["input_layernorm", "post_attention_layernorm"]:
        shapes[f"model.layers.0.{name}"] = (64,)
    for name in [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        shapes[f"model.layers.0.{name}_proj"] = (64, 64)
    return {
        f"{name}.weight": generator.normal(0, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_folder(folder, weights=None, sharded=False, **changes):
    """A tiny Llama as Hugging Face publishes it. Returns its files by name."""
    folder.mkdir(exist_ok=True)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 258}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "max_position_embeddings": 512, "eos_token_id": 257}
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    weights = weights or folder_weights()
    places = {
        name: f"model-0000{1 + i % 2}-of-00002.safetensors" if sharded else "model.safetensors"
        for i, name in enumerate(weights)
    }
    for shard in set(places.values()):
        save_file({k: v for k, v in weights.items() if places[k] == shard}, folder / shard)
    if sharded:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def one_line(result):
    """The message of a failed command, which must be all that it said but for progress."""
    lines = [line for line in result.stderr.splitlines() if not line.endswith("digest checked")]
    assert len(lines) == 1 and lines[0].startswith("lathe: ") and not result.stdout, result.stderr
    return lines[0]

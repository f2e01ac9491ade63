"""A Hugging Face hub and an Ollama registry on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from serving import PATIENCE

PAGE = 3  # entries in a page of a repository's tree
LONGEST_PEEK = 2**28  # a shorter range, with a stated end, is not counted as a download


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def commit_of(tree):
    return git_digest(json.dumps(tree).encode())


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


def install(store, path, manifest, blobs):
    """Lays a model out as Ollama's store has it. `path` is the manifest's."""
    (store / path).parent.mkdir(parents=True, exist_ok=True)
    (store / path).write_text(json.dumps(manifest))
    (store / "blobs").mkdir(exist_ok=True)
    for digest, data in blobs.items():
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)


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
        elif found := re.fullmatch(r"/(?:api/models/)?([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", url.path):
            cursor = int(parse_qs(url.query).get("cursor", [0])[0])
            self.repository(*map(unquote, found.groups()), cursor)
        else:
            self.answer(404)

    def asked_range(self):
        """Its start, its end or None, and whether it is a peek."""
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        end = int(last) + 1 if last else None
        return int(first), end, bool(end) and end - int(first) <= LONGEST_PEEK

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
        trees = {"main": hub.trees[name]} | hub.revisions.get(name, {})
        commits = {commit_of(tree): tree for tree in trees.values()}
        if action == "revision":
            if tree := (trees | commits).get(revision):
                return self.answer(200, {"id": name, "sha": commit_of(tree)})
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit, tree = revision, commits[revision]
        if action == "tree":
            link = (
                f"{hub.url}/api/models/{name}/tree/{commit}?recursive=true&cursor={cursor + PAGE}"
            )
            more = {"Link": f'<{link}>; rel="next"'} if cursor + PAGE < len(tree) else {}
            return self.answer(200, tree[cursor : cursor + PAGE], more)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        entry = next(entry for entry in tree if entry["path"] == path)
        if not self.asked_range()[2]:
            hub.files_asked.append(path)
        if "lfs" in entry:
            return self.redirect(entry["lfs"]["oid"])
        return self.answer(200, hub.blobs[entry["oid"]])

    def send_blob(self, digest):
        hub = self.server.hub
        asked, asked_end, is_peek = self.asked_range()
        if is_peek:
            hub.peeks.append((asked, asked_end))
        else:
            hub.downloads.append((digest, asked))
            hub.download_ends.append(asked_end)
        start, stop = (asked, asked_end) if hub.honours_ranges else (0, None)
        data = hub.blobs[digest][:stop][: start + hub.longest_answer]
        self.send_response(206 if start or stop else 200)
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        end = hub.cuts.pop(0) if hub.cuts and not is_peek else len(data)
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
        self.revisions = {}  # for a repository, its other trees by their names
        self.token = None  # if set, files are gated behind it
        self.canned = []  # answers to give before the real ones
        self.cuts = []  # offsets at which the next downloads stop, until `hang_up` is set
        self.hang_up = threading.Event()
        self.honours_ranges = True
        self.longest_answer = 2**40
        self.peeks, self.download_ends = [], []
        self.files_asked, self.downloads, self.authorizations = [], [], []
        self.api, self.storage = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        self.url = f"http://127.0.0.1:{self.api.server_port}"

    def publish(self, name, files, revision=None):
        tree = [{"type": "directory", "path": "onnx", "size": 0, "oid": "0" * 40}]
        tree += [tree_entry(path, data) for path, data in files.items()]
        if revision:
            self.revisions.setdefault(name, {})[revision] = tree
        else:
            self.trees[name] = tree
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

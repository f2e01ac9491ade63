#!/usr/bin/env python3
"""Embed the same passages with lathe, sentence-transformers, ONNX Runtime and llama.cpp, and print a
Markdown table. Needs the packages sentence-transformers, onnx and onnxruntime."""

import argparse
import contextlib
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer

Engine = Callable[[list[str]], Any]  # gives [texts][width]


def passages(count: int) -> list[str]:
    """Of 10 to 180 words of the manual."""
    manual = Path(__file__).parent.parent / "docs" / "architecture.md"
    words = [word for word in manual.read_text().split() if word.strip(".,").isalpha()]
    chance = random.Random(0)
    starts = [chance.randrange(len(words) - 180) for _ in range(count)]
    return [" ".join(words[start : start + chance.randint(10, 180)]) for start in starts]


class LastStates(torch.nn.Module):  # type: ignore[misc]  # torch is not read
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def export_onnx(folder: Path, floats: Path, codes: Path) -> None:
    """With ONNX Runtime's own fusions for BERT, and then its int8 too."""
    model = SentenceTransformer(str(folder), model_kwargs={"attn_implementation": "eager"})
    ids = torch.ones(2, 8, dtype=torch.long)
    axes = {name: {0: "batch", 1: "position"} for name in ("ids", "mask")}
    torch.onnx.export(
        LastStates(model[0].auto_model).eval(),
        (ids, ids.tril(6)),
        str(floats),
        input_names=list(axes),
        dynamic_axes=axes,
        dynamo=False,
    )
    optimize_model(str(floats), "bert").save_model_to_file(str(floats))
    quantize_dynamic(floats, codes, extra_options={"DefaultTensorType": 1})


def onnx_engine(path: Path, tokenizer: Any, threads: int, batch: int) -> Engine:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings)

    def embed(texts: list[str]) -> Any:
        order = np.argsort([len(text) for text in texts])  # which spares most padding
        rows = []
        for first in range(0, len(texts), batch):
            some = [texts[i] for i in order[first : first + batch]]
            given = tokenizer(some, padding=True, truncation=True, return_tensors="np")
            mask = given["attention_mask"]
            (states,) = session.run(None, {"ids": given["input_ids"], "mask": mask})
            rows.extend(np.einsum("btw,bt->bw", states, mask.astype(np.float32)))
        return np.array(rows)[np.argsort(order)]

    return embed


@contextlib.contextmanager
def server_engine(*command: object) -> Iterator[Engine]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    with (
        subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):

        def embed(texts: list[str]) -> Any:
            reply = client.post("/v1/embeddings", json={"input": texts}).raise_for_status()
            return np.array([item["embedding"] for item in reply.json()["data"]])

        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.05)
            yield embed
        finally:
            server.terminate()


def print_table(engines: dict[str, Engine], texts: list[str], rounds: int) -> None:
    """The first engine is the baseline, for both speed and accuracy."""
    rates: dict[str, list[float]] = {name: [] for name in engines}
    vectors = {name: embed(texts[:2]) for name, embed in engines.items()}  # to warm up
    for _ in range(rounds):
        for name, embed in engines.items():
            time.sleep(0.05)  # until the last engine's threads have stopped spinning
            start = time.monotonic()
            vectors[name] = embed(texts)
            rates[name].append(len(texts) / (time.monotonic() - start))
    units = {name: v / np.linalg.norm(v, axis=1, keepdims=True) for name, v in vectors.items()}
    baseline = next(iter(engines))
    print("| Engine | Passages a second | Ratio | Least cosine |\n|---|---|---|---|")
    for name in engines:
        ratio = statistics.median(np.divide(rates[name], rates[baseline]))
        cosine = (units[name] * units[baseline]).sum(1).min()
        print(f"| {name} | {statistics.median(rates[name]):.1f} | {ratio:.2f}x | {cosine:.6f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of a BERT model that pools by the mean")
    parser.add_argument("--files", type=Path, required=True, help="a folder for its other forms")
    parser.add_argument("--lathe", type=Path, default="build/lathe")
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--passages", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    files, threads = options.files, options.threads
    files.mkdir(exist_ok=True)
    if not (files / "int8.onnx").exists():
        export_onnx(options.folder, files / "f32.onnx", files / "int8.onnx")
    for kind in ("f16", "q8_0"):
        if not (gguf := files / f"{kind}.gguf").exists():
            command = [options.lathe, "convert", options.folder, gguf, "--type", kind]
            subprocess.run(command, check=True)

    torch.set_num_threads(threads)
    model = SentenceTransformer(str(options.folder), device="cpu")
    engines: dict[str, Engine] = {"sentence-transformers, F32": model.encode}
    engines["sentence-transformers, F32, batches of 4"] = lambda t: model.encode(t, batch_size=4)
    for kind in ("f32", "int8"):
        engine = onnx_engine(files / f"{kind}.onnx", model.tokenizer, threads, batch=2)
        engines[f"ONNX Runtime, {kind.upper()}"] = engine
    with contextlib.ExitStack() as servers:
        for kind in ("f16", "q8_0"):
            llama = [options.llama_server, "-m", files / f"{kind}.gguf", "--embeddings"]
            engine = servers.enter_context(server_engine(*llama, "-t", threads))
            engines[f"llama.cpp, {kind.upper()}"] = engine
        for kind, path in (("F32", options.folder), ("Q8_0", files / "q8_0.gguf")):
            lathe = server_engine(options.lathe, "serve", path, "--threads", threads)
            engines[f"lathe, {kind}"] = servers.enter_context(lathe)
        print_table(engines, passages(options.passages), options.rounds)


if __name__ == "__main__":
    main()

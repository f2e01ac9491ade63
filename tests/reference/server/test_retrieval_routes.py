"""Embedding and reranking through the server and the command, on trained models."""

import json

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from serving import serve, user
from text_support import FRAME, LatheTokenizer, mixed_corpus
from tokenizers import Tokenizer

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "- [a link](https://example.com/a?b=c), **Café** and [SEP]",
]
LOGITS = [-4.320078, 8.607138]  # of the first two, from the reranker's model card
LONG = "word " * 600


def folder_of(name):
    files = ["*.json", "vocab.txt", "model.safetensors"]
    return snapshot_download(name, allow_patterns=files, ignore_patterns=["onnx/*", "openvino/*"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    (folder / "embedder").symlink_to(folder_of("sentence-transformers/all-MiniLM-L6-v2"))
    (folder / "reranker").symlink_to(folder_of("cross-encoder/ms-marco-MiniLM-L6-v2"))
    return folder


@pytest.fixture(scope="module")
def server(models):
    with serve("--threads", 2, models / "embedder", models / "reranker") as running:
        yield running


def embed(server, texts, **fields):
    reply = server.json("/v1/embeddings", {"model": "embedder", "input": texts, **fields})
    return np.float32([item["embedding"] for item in reply["data"]])


def test_routes_agree_alone_and_in_a_large_batch(server):
    vectors = embed(server, DOCUMENTS)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert np.argmax(vectors @ embed(server, QUERY)[0]) == 1
    padded = [text + " " * 300 for text in DOCUMENTS] * 50  # enough to tokenize in parallel
    assert np.array_equal(embed(server, padded), np.tile(vectors, (50, 1)))
    body = {"model": "embedder", "input": DOCUMENTS}
    assert np.array_equal(np.float32(server.json("/api/embed", body)["embeddings"]), vectors)
    body = {"model": "embedder", "prompt": DOCUMENTS[2]}
    assert np.allclose(server.json("/api/embeddings", body)["embedding"], vectors[2], atol=1e-6)
    assert np.array_equal(embed(server, "b", instruction="a "), embed(server, "a b"))


def test_long_inputs(server):
    body = {"model": "embedder", "input": ["a", LONG]}
    cut = server.json("/api/embed", body)
    assert (cut["truncated_tokens"], cut["prompt_eval_count"]) == (602 - 256, 3 + 256)
    assert np.array_equal(np.float32(cut["embeddings"][1:]), embed(server, "word " * 254))
    assert server.json("/v1/embeddings", body, status=400)["error"]["param"] == "input[1]"
    assert "602 tokens" in server.call("/api/embed", body | {"truncate": False}, status=400).text
    assert np.array_equal(embed(server, LONG, truncate_prompt_tokens=3), embed(server, "word"))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank(server, path):
    body = {"model": "reranker", "query": QUERY, "top_n": 2}
    reply = server.json(path, body | {"documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]})
    assert [r["document"]["text"] for r in reply["results"]] == DOCUMENTS[1::-1]
    assert [r["index"] for r in reply["results"]] == [1, 0]
    assert [r["relevance_score"] for r in reply["results"]] == pytest.approx(LOGITS[::-1], abs=5e-3)
    bare = server.json(path, body | {"texts": DOCUMENTS})
    assert bare == [{"index": r["index"], "score": r["relevance_score"]} for r in reply["results"]]
    assert server.json(path, body | {"documents": []})["results"] == []


def test_a_long_pair_is_cut_as_tokenizers_cuts_it(server, models):
    reference = Tokenizer.from_file(str(models / "reranker/tokenizer.json"))
    reference.enable_truncation(64)
    for query, document in [(QUERY, LONG), (LONG, QUERY), ("why " * 50, LONG)]:
        types = reference.encode(query, document).type_ids
        kept = [query, document]
        for side, count in enumerate([types.count(0) - 2, types.count(1) - 1]):
            kept[side] = kept[side] if kept[side] == QUERY else " ".join(kept[side].split()[:count])
        body = {"model": "reranker", "return_documents": False, "truncate_prompt_tokens": 64}
        cut = server.json("/rerank", body | {"query": query, "documents": [document]})
        whole = server.json("/rerank", body | {"query": kept[0], "documents": kept[1:]})
        assert cut["results"] == whole["results"]
        assert cut["truncated_tokens"] > 0 and "truncated_tokens" not in whole


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/chat/completions", {"messages": user("a")}, "it is an embedding model"),
        ("/api/generate", {"model": "reranker", "prompt": "a"}, "it is a reranker"),
        ("/v1/embeddings", {"model": "reranker", "input": "a"}, "cannot embed"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "none"}, "no prompt named"),
        ("/v1/embeddings", {"input": [1], "instruction": "a"}, "token ids"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
        ("/v1/rerank", {"query": "a", "documents": ["b", 1]}, "item 1"),
        ("/v1/rerank", {"documents": ["b"]}, "query"),
        ("/v1/rerank", {"query": "a" * 20000, "documents": [""] * 4096}, "would be repeated"),
    ],
)
def test_refusals(server, path, body, words):
    assert words in server.call(path, {"model": "embedder"} | body, status=400).text


def test_purposes(server, models, lathe):
    for name, purpose, command in [
        ("embedder", "embedding", "embed"),
        ("reranker", "rerank", "rerank"),
    ]:
        assert server.json("/api/show", {"model": name})["capabilities"] == [purpose]
        assert f"lathe {command}" in lathe("run", models / name, "a", status=1).stderr


def rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_embed_command(server, models, lathe, tmp_path):
    texts = [f"{i}" if i % 7 else "" for i in range(600)]  # more than are in flight at once
    (tmp_path / "in.txt").write_bytes(("\ufeff" + "\r\n".join(texts)).encode())
    lathe("embed", models / "embedder", tmp_path / "in.txt", "-o", tmp_path / "out.npy")
    assert np.allclose(np.load(tmp_path / "out.npy"), embed(server, texts), atol=1e-6)
    lines = json.dumps({"id": "x", "text": "a\nb"}) + "\n\n" + json.dumps({"text": LONG})
    result = lathe("embed", models / "embedder", "--dimensions", 8, stdin=lines)
    first, second = rows(result)
    assert (first["id"], second["index"], second["truncated_tokens"]) == ("x", 1, 346)
    assert np.allclose(first["embedding"], embed(server, "a b", dimensions=8)[0], atol=1e-6)
    assert "1 of 2 texts" in result.stderr


@pytest.mark.parametrize(
    "line", [b'{"body": "a"}', b'{"text": ', b'"\xe9"', json.dumps(LONG).encode()], ids=range(4)
)
def test_a_bad_line_is_named_and_leaves_the_old_output(models, lathe, tmp_path, line):
    (tmp_path / "out.npy").write_text("old")
    arguments = ["embed", models / "embedder", "--no-truncate", "-o", tmp_path / "out.npy"]
    assert "line 2" in lathe(*arguments, stdin=b'{"text": "a"}\n' + line, status=1).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_rerank_command(models, lathe, tmp_path):
    command, lines = ["rerank", models / "reranker", QUERY], "\n".join(DOCUMENTS * 3)
    best = rows(lathe(*command, "--top", 4, stdin=lines))
    assert [(row["index"], row["text"]) for row in best] == [
        (i, DOCUMENTS[i % 3]) for i in [1, 4, 7, 0]
    ]
    lathe(*command, "-o", tmp_path / "s.npy", stdin=lines)
    assert np.load(tmp_path / "s.npy")[6:8] == pytest.approx(LOGITS, abs=5e-3)
    assert "choose a reranker" in lathe("rerank", models / "embedder", "a", status=1).stderr


@pytest.mark.full
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_a_tokenizer_survives_conversion(lathe, tmp_path, name):
    source = folder_of(f"sentence-transformers/{name}")
    reference, samples = Tokenizer.from_file(f"{source}/tokenizer.json"), mixed_corpus(markup=[])
    reference.no_padding()
    reference.no_truncation()
    expected = [reference.encode(text).ids for text in samples]
    for output in [tmp_path / "a.gguf", tmp_path / "b.gguf"]:
        assert "other ids" not in lathe("convert", source, output, "--type", "f16").stderr
        ours, source = LatheTokenizer(output), output
        assert [ours.encode(text, FRAME) for text in samples] == expected

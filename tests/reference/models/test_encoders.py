"""Encoders and rerankers against sentence-transformers: tiny random ones, and trained ones."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import BUILD, full
from huggingface_hub import snapshot_download
from library import LatheError, relative_error
from retrieval import Retriever
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PROSE = (Path(__file__).parent.parent / "prose.txt").read_text()
# In bytes, they end on both sides of a tile, a block, a span and a task of the CPU's attention.
TEXTS = [PROSE[i : i + size] for i, size in enumerate([0, 1, 22, 31, 100, 255, 400, 3000])]
TEXTS += ["- [a](https://example.com/?q=1)\n- **Été** `x`", "A Cat"]
PAIRS = [(TEXTS[2], text) for text in TEXTS[1:]] + [(TEXTS[7], TEXTS[6]), (TEXTS[7], TEXTS[7])]

SIZES = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 460, "num_labels": 1}
SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
FAMILIES = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {},
    "nomic_bert": {},
    "modernbert": {"local_attention": 20, "classifier_pooling": "mean", "num_hidden_layers": 4}
    | {"cls_token_id": 0, "sep_token_id": 2},
    "gemma3_text": {"use_bidirectional_attention": True, "sliding_window": 300, "head_dim": 48}
    | {"num_key_value_heads": 1, "query_pre_attn_scalar": 48, "sliding_window_pattern": 2},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 1024},
}


def save_tiny(folder, family, kind=transformers.AutoModel, **changes):
    """With norms and biases at random too, and a token for each byte."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = kind.from_config(config)
    for name, values in model.named_parameters():
        is_gain = values.dim() == 1 and name.endswith("weight") and "gemma" not in family
        values.data.normal_(float(is_gain), 1 if "attention_bias" in name else 0.15)
    model.save_pretrained(folder)

    words = ["<s>", "<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(words[:3])
    second = "</s> $B </s>" if family in ("xlm-roberta", "mpnet") else "$B:1 </s>:1"
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", f"<s> $A </s> {second}", [("<s>", 0), ("</s>", 2)]
    )
    types = ["token_type_ids"] if family in ("bert", "nomic_bert") else []
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        model_max_length=450,
        model_input_names=["input_ids", *types, "attention_mask"],
    ).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, family, pooling="mean", dense=False, include_prompt=True):
    stages = [modules.Transformer(save_tiny(folder / "bare", family))]
    stages.append(modules.Pooling(64, pooling, include_prompt=include_prompt))
    if dense:
        stages.append(modules.Dense(64, 96))
        stages.append(modules.Dense(96, 40, bias=False, activation_function=torch.nn.Identity()))
        stages.append(modules.Normalize())
    prompts = {"query": "find: ", "document": "text: "}
    model = SentenceTransformer(modules=stages, prompts=prompts, default_prompt_name="document")
    model.save(str(folder / "model"), create_model_card=False)
    return model, folder / "model"


def convert(source, output, *options):
    command = [BUILD / "lathe", "convert", source, output, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return output


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("bert", {"pooling": "cls"}),
        ("bert", {"pooling": "lasttoken", "dense": True}),
        ("xlm-roberta", {"include_prompt": False}),
        ("mpnet", {}),
        ("nomic_bert", {}),
        ("modernbert", {}),
        ("gemma3_text", {"dense": True}),
    ],
)
def test_a_family_embeds_by_its_own_recipe(tmp_path, family, recipe):
    oracle, folder = save_embedder(tmp_path, family, **recipe)
    expected = oracle.encode(TEXTS)
    with Retriever(folder, "reference") as model:
        assert relative_error(expected, model.encode(TEXTS)) < 2e-5
    with Retriever(folder, threads=2) as model:
        together = model.encode(TEXTS)
        assert relative_error(expected, together) < 2e-3
        asked = model.encode(TEXTS, prompt_name="query")
        assert relative_error(oracle.encode(TEXTS, prompt_name="query"), asked) < 2e-3
    with Retriever(convert(folder, tmp_path / "model.gguf")) as model:
        alone = np.concatenate([model.encode([text]) for text in TEXTS])
    assert np.array_equal(alone, together)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "mpnet", "modernbert"])
def test_a_family_reranks(tmp_path, family):
    folder = save_tiny(tmp_path / "model", family, transformers.AutoModelForSequenceClassification)
    expected = CrossEncoder(folder).predict(PAIRS)
    for path in [folder, convert(folder, tmp_path / "model.gguf")]:
        for device, bound in [("reference", 1e-5), ("cpu", 1e-3)]:
            with Retriever(path, device) as model:
                assert model.predict(PAIRS) == pytest.approx(expected, abs=bound)


def test_qwen3_reranks_by_its_answer(tmp_path):
    folder = Path(save_tiny(tmp_path / "model", "qwen3", transformers.AutoModelForCausalLM))
    stages = [{"path": "", "type": "x.Transformer"}, {"path": "1_Score", "type": "x.LogitScore"}]
    (folder / "modules.json").write_text(json.dumps(stages))
    (folder / "1_Score").mkdir()
    (folder / "1_Score/config.json").write_text('{"true_token_id": 70, "false_token_id": 80}')
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    decode = Tokenizer.from_file(str(folder / "tokenizer.json")).decode
    for path in [folder, convert(folder, tmp_path / "model.gguf")]:
        with Retriever(path) as model:
            ready = model.prepare(["Why?", PROSE])
            ids = ready.tokens[: ready.count]
            assert "\n<Query>: Why?\n<Document>: " + PROSE[:20] in decode(ids)
            assert decode(ids).endswith("<|im_start|>assistant\n<think>\n\n</think>\n\n")
            logits = oracle(torch.tensor([ids])).logits[0, -1, [70, 80]]
            expected = logits.softmax(0)[0].item()
            assert model.predict([("Why?", PROSE)]) == pytest.approx([expected], abs=1e-3)


def test_what_cannot_be_done_is_refused(tmp_path):
    _, folder = save_embedder(tmp_path, "bert", dense=True)
    with Retriever(folder, context=8192) as model:
        assert model.info.context == 460
        for attempt, words in [
            (lambda: model.predict(PAIRS), "choose a reranker"),
            (lambda: model.logits([5]), "can only embed"),
            (lambda: model.embed([5] * 461), "has 461 tokens"),
            (lambda: model.encode([PROSE], truncate=False), "the limit is 450"),
            (lambda: model.encode(["a"], prompt_name="passage"), "it has .*query"),
        ]:
            with pytest.raises(LatheError, match=words):
                attempt()
    listed = (folder / "modules.json").read_text()
    for old, new, words in [
        ('"2_Dense"', '"../2_Dense"', "should name a folder"),
        ('"2_Dense"', '"9_Dense"', "needs 9_Dense/config.json"),
        ('.Normalize"', '.LSTM"', "LSTM"),
    ]:
        (folder / "modules.json").write_text(listed.replace(old, new))
        with pytest.raises(LatheError, match=words):
            Retriever(folder)
    kind = transformers.AutoModelForSequenceClassification
    with pytest.raises(LatheError, match="classifier of 3 labels"):
        Retriever(save_tiny(tmp_path / "classifier", "bert", kind, num_labels=3))


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def least_cosine(a, b):
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()


@pytest.mark.parametrize(
    "name",
    [
        full("all-MiniLM-L6-v2"),
        full("all-mpnet-base-v2"),
        full("paraphrase-multilingual-MiniLM-L12-v2"),
    ],
)
def test_a_trained_model_embeds(tmp_path, name):
    folder = download(f"sentence-transformers/{name}")
    expected = SentenceTransformer(folder).encode(TEXTS)
    with Retriever(folder) as model:
        assert relative_error(expected, model.encode(TEXTS)) < 3e-3  # a cosine above 0.99999
    with Retriever(convert(folder, tmp_path / "model.gguf", "--type", "q8_0")) as model:
        assert least_cosine(expected, model.encode(TEXTS)) > 0.998


@pytest.mark.full
def test_a_trained_model_reranks_with_no_sigmoid(tmp_path):
    folder = download("cross-encoder/ms-marco-MiniLM-L6-v2")
    expected = CrossEncoder(folder).predict(PAIRS)
    assert expected.min() < 0
    for path in [folder, convert(folder, tmp_path / "model.gguf")]:
        with Retriever(path) as model:
            assert model.predict(PAIRS) == pytest.approx(expected, abs=0.01)

"""Further names that GGUF files give to the usual ways of splitting text."""

import pytest
from gguf import TokenType
from text_support import SAMPLES, LatheTokenizer, byte_level_tokenizer, gguf_keys, write_gguf


@pytest.mark.parametrize(
    ("family", "name", "usual"),
    [
        ("llama", "kormo", "qwen2"),
        ("llama", "f2llmv2", "qwen2"),
        ("llama", "falcon-h1", "llama-bpe"),
        ("llama", "midm-2.0", "llama-bpe"),
        ("glm4moe", "glm4", "llama-bpe"),
        ("llama", "gigachat", "gpt-2"),
        ("llama", "a.x-4.0", "gpt-2"),
        ("llama", "kanana2", "gpt-4o"),
        ("mistral3", "default", "tekken"),  # Ollama's
    ],
)
def test_another_name(family, name, usual, tmp_path):
    reference = byte_level_tokenizer(usual)
    path = write_gguf(tmp_path / "vocab.gguf", family=family, **gguf_keys(reference, name))
    ours = LatheTokenizer(path)
    for text in SAMPLES:
        assert ours.encode(text) == reference.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(("name", "token"), [("deepseek-coder", 32013), ("deepseek-llm", 100000)])
def test_deepseeks_first_files_are_known_by_their_vocabulary(name, token, tmp_path):
    keys = gguf_keys(byte_level_tokenizer("gpt-2"), None)
    spare = [f"<|{i}|>" for i in range(len(keys["tokens"]), token)]
    keys["tokens"] += [*spare, "<\uff5cbegin\u2581of\u2581sentence\uff5c>"]
    keys["token_type"] += [int(TokenType.CONTROL)] * (len(spare) + 1)

    def ids(pre):
        ours = LatheTokenizer(write_gguf(tmp_path / f"{pre}.gguf", **keys | {"pre": pre}))
        return [ours.encode(text) for text in SAMPLES]

    assert ids(None) == ids(name) != ids("gpt-2")


def test_gemmas_turn_markers_are_control_tokens_whatever_their_type(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<start_of_turn>", "<end_of_turn>", *"<>_adefnorstu"]
    kinds = [int(TokenType.NORMAL)] * len(tokens)
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0.0] * len(tokens)}
    ours = LatheTokenizer(write_gguf(tmp_path / "vocab.gguf", family="gemma", **keys))
    assert ours.encode("<start_of_turn><end_of_turn>") == [3, 4]
    assert 4 not in ours.encode("<end_of_turn>", 0)

"""Further names that GGUF files give to the usual ways of splitting text."""

import pytest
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

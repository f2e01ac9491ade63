"""`lathe perplexity` against transformers."""

import json
import math

import pytest
import torch
import transformers
from tiny_folder import write_folder
from tokenizers import Tokenizer, processors

TEXT = (
    "The river rose in the night, and by morning the lower field was under water. We moved the "
    "sheep to the hill behind the church, and waited for the rain to stop.\r\n\r\nIt took three "
    "days. When the water went down, it left a line of branches along the fence, and a rowing boat "
    "that nobody in the village had seen before. The café stayed shut until Friday.\n"
)


def check(lathe, folder, path, window, bos=()):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids, stride = tokenizer.encode(TEXT, add_special_tokens=False).ids, window - len(bos)
    assert len(ids) > window
    total = count = 0
    for start in range(0, len(ids), stride):
        tokens = torch.tensor([[*bos, *ids[start : start + stride]]])
        with torch.no_grad():
            total += model(tokens, labels=tokens).loss.item() * (tokens.numel() - 1)
        count += tokens.numel() - 1

    path.write_text(TEXT, encoding="utf-8-sig", newline="")
    result = lathe("perplexity", folder, path, "--context", window, "--threads", 1, "--json")
    report = json.loads(result.stdout)
    assert report["tokens"] == count
    assert report["perplexity"] == pytest.approx(math.exp(total / count), rel=2e-3)


def test_a_trained_model(lathe, real_model, tmp_path):
    check(lathe, real_model, tmp_path / "text.txt", window=48)


def test_every_window_starts_with_bos(lathe, tmp_path):
    write_folder(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 256)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    check(lathe, tmp_path, tmp_path / "text.txt", window=10, bos=[256])

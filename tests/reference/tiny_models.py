"""Tiny random models of each family, made by transformers, with a tokenizer and chat template."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from library import Floats
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PROSE = Path(__file__).with_name("prose.txt").read_text()
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Widths divide by 256, so that every quantised type applies.
SIZES: dict[str, Any] = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-3,  # large enough to be missed
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def rotary(kind: str, **settings: object) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50000.0, **settings}}


STRETCH = {"factor": 8.0, "original_max_position_embeddings": 256}

# A variant's name starts with its model type.
VARIANTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "llama-bias": {"attention_bias": True, "num_key_value_heads": 1},
    "llama-3": rotary("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH),
    "llama-linear": rotary("linear", factor=4.0),
    "mistral": {"sliding_window": None, "head_dim": 128},
    "qwen2": {"tie_word_embeddings": True, **rotary("default")},
    "qwen2-yarn": rotary("yarn", **STRETCH),
    "qwen3": {"head_dim": 128},
    "qwen3-yarn": {"head_dim": 64, "tie_word_embeddings": True, **rotary("yarn", **STRETCH)},
}


@functools.cache
def tokenizer() -> Any:
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZES["vocab_size"],
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    trained.train_from_iterator([PROSE], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def make_model(variant: str, **changes: object) -> Any:
    """Norms and biases are random too, or a dropped term would go unseen."""
    settings = copy.deepcopy(SIZES | VARIANTS[variant] | changes)
    config = transformers.AutoConfig.for_model(variant.split("-")[0], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        spread = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.3
        parameter.data.normal_(1 if "norm" in name else 0, spread, generator=generator)
    return model


def save_model(model: Any, folder: Path, **options: object) -> Path:
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def transformers_logits(model: Any, tokens: Sequence[int]) -> Floats:
    with torch.no_grad():
        return np.asarray(model(torch.tensor([tokens]), use_cache=False).logits[0].numpy())

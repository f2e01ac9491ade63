"""Random LoRA adapters, made by peft, and their GGUF copies."""

import copy
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import peft
import torch
from conftest import finish_gguf
from gguf_files import architecture_of, converted
from safetensors.numpy import load_file


def make_adapter(model: Any, folder: Path, seed: int = 0, **settings: Any) -> Any:
    """Saves it in `folder`, and gives peft's model. It is strong enough to change every logit."""
    usual = {"r": 6, "lora_alpha": 9, "target_modules": "all-linear"}
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**usual | settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.5 * parameter.shape[-1] ** -0.5, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers="lm_head" in str(settings))
    return adapted.eval()


def write_gguf_adapter(config: Any, folder: Path, path: Path) -> Path:
    """After llama.cpp's convert_lora_to_gguf.py: B's rows and A's columns move as the matrix's do.

    To see where they go, a matrix whose values name their places is converted."""
    architecture = architecture_of(config)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    saved = load_file(folder / "adapter_model.safetensors")
    for key in (key for key in saved if ".lora_A." in key):
        a, b = saved[key], saved[key.replace("lora_A", "lora_B")]
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        name = name.replace("model.", "backbone.") if config.model_type == "nemotron_h" else name
        places = np.arange(len(b) * a.shape[1]).reshape(len(b), -1)
        for piece, moved in converted(config, name, places):
            rows, columns = np.divmod(np.atleast_2d(moved), a.shape[1])
            renamed = names.get_name(piece, try_suffixes=(".weight",))
            assert renamed, piece
            writer.add_tensor(f"{renamed}.lora_a", np.ascontiguousarray(a[:, columns[0]]))
            writer.add_tensor(f"{renamed}.lora_b", b[rows[:, 0]])
    finish_gguf(writer)
    return path

"""Tiny models with random draft heads, and what transformers' layers make of those heads.

The GGUF files follow llama.cpp's conversion/qwen.py, gemma.py and llama.py.
"""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import gguf_files
import numpy as np
import torch
import transformers
from conftest import finish_gguf
from library import Floats
from safetensors.torch import load_file, save_file
from tiny_models import FULL, SLIDING, make_config, make_model, randomise, save_model
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama

Tensors = dict[str, torch.Tensor]


@dataclass
class Headed:
    model: Any
    folder: Path
    head: Path | None  # None if it is in the model's folder
    # Given the tokens that the model has run, and those that the head is then fed: its last logits.
    draft: Callable[[Sequence[int], Sequence[int]], Floats]
    # Writes the model and the head as GGUF.
    write_gguf: Callable[[Path], tuple[Path, Path | None]]


def causal_mask(length: int) -> torch.Tensor:
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


def run_on(layer: Any, features: torch.Tensor, seen: Sequence[int], fed: Sequence[int]) -> Any:
    """Row p has the features of p and the token after it. Later rows have the head's own."""
    for count in range(1, len(fed) + 1):
        last = layer(torch.tensor([[*seen[1:], *fed[:count]]]), features)[:, -1:]
        features = torch.cat([features, last], 1)
    return last


def add_head_tensors(writer: gguf.GGUFWriter, config: Any, names: Any, tensors: Tensors) -> None:
    plain = {name: values.numpy() for name, values in tensors.items()}
    for original in gguf_files.stack_experts(plain).items():
        for name, values in gguf_files.converted(config, *original):
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert renamed, name
            writer.add_tensor(renamed, np.ascontiguousarray(values))


def start_gguf(path: Path, architecture: str, config: Any, folder: Path) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    gguf_files.add_settings(writer, config, gguf_files.architecture_of(config))
    gguf_files.add_rotary(writer, config)
    gguf_files.add_tokenizer(writer, folder, "gpt-2")
    return writer


# ---- Multi-token prediction ----

MTP_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def write_mtp_gguf(folder: Path, head: Tensors, path: Path, *, is_alone: bool) -> Path:
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture, last = gguf_files.architecture_of(config), config.num_hidden_layers
    writer = start_gguf(path, gguf.MODEL_ARCH_NAMES[architecture], config, folder)
    writer.add_block_count(last + 1)
    writer.add_nextn_predict_layers(1)
    tensors = {
        name: values
        for name, values in load_file(folder / "model.safetensors").items()
        if not name.startswith("mtp.") and not (is_alone and ".layers." in name)
    }
    for name, values in head.items():
        if name.startswith("mtp_block."):
            tensors[name.replace("mtp_block", f"model.layers.{last}")] = values
        else:
            renamed = f"blk.{last}.nextn.{name.replace('post_norm', 'shared_head_norm')}"
            writer.add_tensor(renamed, values.numpy() + ("norm" in name))
    add_head_tensors(writer, config, gguf.get_tensor_name_map(architecture, last + 1), tensors)
    finish_gguf(writer)
    return path


def with_mtp(variant: str, root: Path, *, in_own_gguf: bool = False, **changes: object) -> Headed:
    model = make_model(variant, **changes)
    body = model.model
    full_layer = model.config.layer_types.index(FULL)
    layer = MtpLayer(model.config, type(body.layers[0]), type(body.norm), full_layer)
    layer = randomise(layer)
    folder = save_model(model, root / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, values in layer.state_dict().items():
        module, rest = name.split(".", 1)
        tensors[f"mtp.{MTP_NAMES[module]}.{rest}"] = values.contiguous()
    save_file(tensors, folder / "model.safetensors")

    def head(tokens: torch.Tensor, features: torch.Tensor) -> Any:
        positions = torch.arange(tokens.shape[1])[None]
        axes = positions if variant == "qwen3_next" else positions.expand(3, 1, -1)
        turns, mask = body.rotary_emb(features, axes), causal_mask(tokens.shape[1])
        return layer(body.embed_tokens(tokens), features, turns, mask, positions, None)

    @torch.no_grad()
    def draft(seen: Sequence[int], fed: Sequence[int]) -> Floats:
        features = body(torch.tensor([seen]), use_cache=False).last_hidden_state
        return model.lm_head(run_on(head, features, seen, fed))[0, 0].numpy()

    def write_gguf(to: Path) -> tuple[Path, Path | None]:
        state = layer.state_dict()
        if not in_own_gguf:
            return write_mtp_gguf(folder, state, to / "model.gguf", is_alone=False), None
        bare = gguf_files.write_gguf(save_model(model, to / "bare"), to / "model.gguf")
        return bare, write_mtp_gguf(folder, state, to / "mtp-model.gguf", is_alone=True)

    return Headed(model, folder, None, draft, write_gguf)


# ---- Gemma 4's assistant ----


def with_assistant(variant: str, root: Path) -> Headed:
    model = make_model(variant)
    text = make_config(
        variant,
        hidden_size=64,
        num_attention_heads=2,
        num_hidden_layers=2,
        layer_types=[SLIDING, FULL],
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
        use_double_wide_mlp=False,
        final_logit_softcapping=None,
    )
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=model.config.hidden_size
    )
    assistant = randomise(transformers.Gemma4AssistantForCausalLM(config))
    folder, head = save_model(model, root / "model"), root / "assistant"
    assistant.save_pretrained(head)

    @torch.no_grad()
    def draft(seen: Sequence[int], fed: Sequence[int]) -> Floats:
        ran = model.model(torch.tensor([seen]), use_cache=False, return_shared_kv_states=True)
        caches = dict(ran.shared_kv_states)
        # A window counts the fed token's own position, as in llama.cpp.
        caches[SLIDING] = tuple(part[:, :, 1 - text.sliding_window :] for part in caches[SLIDING])
        state = ran.last_hidden_state[:, -1:]
        for token in fed:
            embedded = model.get_input_embeddings()(torch.tensor([[token]]))
            out = assistant(
                inputs_embeds=torch.cat([embedded, state], -1),
                position_ids=torch.tensor([[len(seen)]]),
                shared_kv_states=caches,
            )
            state = out.last_hidden_state
        return out.logits[0, 0].numpy()

    def write_gguf(to: Path) -> tuple[Path, Path | None]:
        writer = start_gguf(to / "mtp-model.gguf", "gemma4-assistant", text, folder)
        writer.add_embedding_length_out(config.backbone_hidden_size)
        writer.add_nextn_predict_layers(text.num_hidden_layers)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, text.num_hidden_layers)
        tensors = load_file(head / "model.safetensors")
        for name in ["pre_projection.weight", "post_projection.weight"]:
            writer.add_tensor(f"nextn.{name}", tensors.pop(name).numpy())
        add_head_tensors(writer, text, names, tensors)
        finish_gguf(writer)
        return gguf_files.write_gguf(folder, to / "model.gguf"), to / "mtp-model.gguf"

    return Headed(model, folder, head, draft, write_gguf)


# ---- EAGLE-3 ----


class Eagle3(torch.nn.Module):
    """Llama's layer, joined up as in llama.cpp's src/models/eagle3.cpp."""

    def __init__(self, config: Any, is_speculators: bool) -> None:
        super().__init__()
        self.config, self.is_speculators = config, is_speculators
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self.fc = torch.nn.Linear(3 * width, width, bias=False)
        self.input_norm = llama.LlamaRMSNorm(3 * width, epsilon) if is_speculators else None
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(width, epsilon)
        for name in ["q_proj", "k_proj", "v_proj"]:
            rows = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * width, rows, bias=False))
        self.norm = llama.LlamaRMSNorm(width, epsilon)
        self.lm_head = torch.nn.Linear(width, config.draft_vocab_size, bias=False)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, width) if is_speculators else None

    def forward(self, embedded: torch.Tensor, features: torch.Tensor) -> Any:
        layer, length = self.midlayer, embedded.shape[1]
        normed = layer.hidden_norm(features)
        turns = llama.LlamaRotaryEmbedding(self.config)(features, torch.arange(length)[None])
        both = torch.cat([layer.input_layernorm(embedded), normed], -1)
        x = layer.self_attn(both, turns, causal_mask(length))[0]
        x = x + (normed if self.is_speculators else features)
        return x + layer.mlp(layer.post_attention_layernorm(x))


def with_eagle3(
    variant: str, root: Path, *, is_speculators: bool = False, **changes: object
) -> Headed:
    """As its authors publish it; or as the speculators library does, with every option on."""
    sizes = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32}
    model = make_model(variant, num_hidden_layers=7, **sizes, **changes)
    config = make_config("llama", num_hidden_layers=1, draft_vocab_size=200, **sizes)
    config._attn_implementation = "eager"
    head = randomise(Eagle3(config, is_speculators))
    known = torch.randperm(config.vocab_size, generator=torch.Generator().manual_seed(2))
    known = known[: config.draft_vocab_size].sort().values
    taps = [1, 3, 6] if is_speculators else [2, 7 // 2, 7 - 3]

    folder, own = save_model(model, root / "model"), root / "eagle3"
    own.mkdir()
    settings = config.to_dict() | {"architectures": ["LlamaForCausalLMEagle3"]}
    tensors = copy.copy(head.state_dict())
    if is_speculators:
        settings = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "draft_vocab_size": settings.pop("draft_vocab_size"),
            "transformer_layer_config": settings,
            "eagle_aux_hidden_state_layer_ids": taps,
            "norm_before_residual": True,
            "norm_before_fc": True,
        }
        tensors = {name.replace("midlayer", "layers.0"): values for name, values in tensors.items()}
    (own / "config.json").write_text(json.dumps(settings))
    tensors["d2t"] = known - torch.arange(len(known))
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), known)
    save_file(tensors, own / "model.safetensors")

    @torch.no_grad()
    def draft(seen: Sequence[int], fed: Sequence[int]) -> Floats:
        inputs = model(torch.tensor([seen]), output_hidden_states=True).hidden_states
        tapped = torch.cat([inputs[layer] for layer in taps], -1)
        features = head.fc(head.input_norm(tapped) if head.input_norm else tapped)
        table = head.embed_tokens or model.get_input_embeddings()
        last = run_on(lambda tokens, rows: head(table(tokens), rows), features, seen, fed)
        logits = torch.full([config.vocab_size], -torch.inf)
        logits[known] = head.lm_head(head.norm(last))[0, 0]
        return logits.numpy()

    def write_gguf(to: Path) -> tuple[Path, Path | None]:
        writer = start_gguf(to / "eagle3-model.gguf", "eagle3", config, folder)
        writer.add_array("eagle3.target_layers", taps)
        writer.add_uint32("eagle3.target_hidden_size", config.hidden_size)
        writer.add_bool("eagle3.norm_before_residual", is_speculators)
        writer.add_bool("eagle3.norm_before_fc", is_speculators)
        writer.add_tensor("d2t", known.numpy())
        state = {n.replace("midlayer", "model.layers.0"): t for n, t in head.state_dict().items()}
        for name, renamed in [
            ("fc", "fc"),
            ("input_norm", "enc.output_norm"),
            ("model.layers.0.hidden_norm", "blk.0.attn_norm_2"),
        ]:
            if f"{name}.weight" in state:
                writer.add_tensor(f"{renamed}.weight", state.pop(f"{name}.weight").numpy())
        add_head_tensors(writer, config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), state)
        finish_gguf(writer)
        return gguf_files.write_gguf(folder, to / "model.gguf"), to / "eagle3-model.gguf"

    return Headed(model, folder, own, draft, write_gguf)

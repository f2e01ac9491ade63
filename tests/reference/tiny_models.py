"""Tiny random models of each family, made by transformers, with a tokenizer and chat template."""

import copy
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from library import Floats
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

torch.set_num_threads(1)  # on such small products, further threads only spin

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
    "phi3": {"pad_token_id": 0},
}

# Designs with experts, windows or recurrent layers. These are narrower, and no width is a square.
SLIDING, FULL = "sliding_attention", "full_attention"
NARROW = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32}
WINDOW = NARROW | {"sliding_window": 24}
EXPERTS = {"num_experts": 6, "moe_intermediate_size": 32, "num_experts_per_tok": 3}
DELTA_NET = NARROW | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    **rotary("default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1]),
}
GEMMA_4 = WINDOW | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
DESIGNS: dict[str, dict[str, Any]] = {
    "qwen3_moe": NARROW | EXPERTS | {"norm_topk_prob": True},
    "mixtral": NARROW | {"num_local_experts": 4},
    "gpt_oss": WINDOW
    | {"num_local_experts": 6, "num_experts_per_tok": 3}
    | rotary("yarn", truncate=False, **STRETCH),
    "qwen3_5_text": DELTA_NET | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma3_text": WINDOW
    | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text-dense": GEMMA_4 | KEYS_AS_VALUES,
    "gemma4_unified_text": GEMMA_4 | KEYS_AS_VALUES,
    "gemma4_text-experts": GEMMA_4
    | KEYS_AS_VALUES
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32},
    "gemma4_text-small": GEMMA_4
    | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": SIZES["vocab_size"]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
}

# Close relatives of those above, which test_relatives.py takes through fewer tests.
SMALL = {"hidden_size": 128, "intermediate_size": 64, "pad_token_id": 0}
GRANITE = SMALL | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6}
GRANITE |= {"attention_multiplier": 0.1, "logits_scaling": 1.5}
GRANITE_EXPERTS = GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}
GRANITE_4 = {"layer_types": [FULL, FULL], "shared_intermediate_size": 96}
GRANITE_4 |= {"position_embedding_type": "rope"}
RELATIVES: dict[str, dict[str, Any]] = {
    "granite": GRANITE | {"attention_bias": True},
    "granitemoe": GRANITE_EXPERTS | {"tie_word_embeddings": True},
    "granitemoeshared": GRANITE_EXPERTS | {"shared_intermediate_size": 96},
    "granitemoehybrid": GRANITE | GRANITE_4 | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granitemoehybrid-experts": GRANITE_EXPERTS | GRANITE_4,
    "smollm3": SMALL | {"num_hidden_layers": 5},
    "ministral3": SMALL
    | {"head_dim": 32, "max_position_embeddings": 512}
    | rotary("yarn", factor=32.0, original_max_position_embeddings=16),
    "gemma": SMALL | {"head_dim": 64, "hidden_act": "gelu", "tie_word_embeddings": True},
    "gemma2": WINDOW
    | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}
    | {"attn_implementation": "eager"},  # transformers' default leaves out the cap
    "qwen3_next": DELTA_NET
    | EXPERTS
    | {"shared_expert_intermediate_size": 64}
    | rotary("default", partial_rotary_factor=0.25),
}
GRANITE_H = {"layer_types": ["mamba", FULL, "mamba"], "num_hidden_layers": 3}
GRANITE_H |= {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
NEMOTRON = SMALL | {"head_dim": 64, "mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 2}
NEMOTRON |= {"ssm_state_size": 16, "chunk_size": 16, "layer_norm_epsilon": 2e-3}
NEMOTRON_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
NEMOTRON_EXPERTS |= {"moe_shared_expert_intermediate_size": 96, "routed_scaling_factor": 2.5}
LFM2 = SMALL | {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3, "norm_eps": 2e-3}
RELATIVES |= {
    "granitemoehybrid-mamba": RELATIVES["granitemoehybrid"]
    | GRANITE_H
    | {"position_embedding_type": "nope", "intermediate_size": 96},
    "granitemoehybrid-mamba-experts": GRANITE_EXPERTS
    | GRANITE_H
    | {"shared_intermediate_size": 96, "mamba_n_groups": 2},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*M-"},
    "nemotron_h-experts": NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "ME*M"},
    "nemotron_h-latent": NEMOTRON
    | NEMOTRON_EXPERTS
    | {"hybrid_override_pattern": "M*E", "moe_latent_size": 64},
    "lfm2": LFM2 | {"intermediate_size": 130, "block_multiple_of": 32},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1},
}
RELATIVES["ministral3"]["rope_parameters"] |= {
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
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


def make_config(variant: str, **changes: object) -> Any:
    settings = copy.deepcopy(SIZES | (VARIANTS | DESIGNS | RELATIVES)[variant] | changes)
    return transformers.AutoConfig.for_model(variant.split("-")[0], **settings)


def randomise(model: Any) -> Any:
    """Norms, biases and sinks too, or a dropped term would go unseen."""
    generator = torch.Generator().manual_seed(1)
    family = model.config.get_text_config().model_type
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim > 1 and not name.endswith("bias")
        mean, spread = 0.0, parameter.shape[-1] ** -0.5 if is_matrix else 0.3
        if "norm" in name or name.endswith("scale"):
            adds_one = (
                family.split("_")[0] in ("gemma", "gemma2", "gemma3")
                or family.startswith(("qwen3_5", "qwen3_next"))
            ) and "linear_attn" not in name
            mean = 0 if adds_one else 1
        if name.endswith("A_log"):
            mean, spread = -2, 1  # so that some heads remember for long
        if family == "gpt_oss" and name.endswith("gate_up_proj_bias"):
            spread = 4  # so that the clamps come into play
        parameter.data.normal_(mean, spread, generator=generator)
        if family.startswith("gemma4") and "k_norm" in name:
            parameter.data *= len(parameter) ** -0.5  # it has no other scale on its scores
        if name.endswith("router.scale"):
            parameter.data *= len(parameter) ** 0.5  # which the router divides by
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.1, generator=generator)
    return model.eval()


def make_model(variant: str, **changes: object) -> Any:
    config = make_config(variant, **changes)
    return randomise(transformers.AutoModelForCausalLM.from_config(config))


def save_model(model: Any, folder: Path, **options: object) -> Path:
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def transformers_logits(model: Any, tokens: Sequence[int]) -> Floats:
    with torch.no_grad():
        return np.asarray(model(torch.tensor([tokens]), use_cache=False).logits[0].numpy())


def edit_json(path: Path, remove: Sequence[str] = (), **changes: object) -> None:
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: settings[key] for key in settings if key not in remove}))

"""A tiny Hugging Face folder that is written without torch, for tests that need no oracle."""

import json

import numpy as np
from byte_models import CHATML
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def folder_weights():
    generator = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (258, 64), "lm_head": (258, 64), "model.norm": (64,)}
    for name in ["input_layernorm", "post_attention_layernorm"]:
        shapes[f"model.layers.0.{name}"] = (64,)
    for name in [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        shapes[f"model.layers.0.{name}_proj"] = (64, 64)
    return {
        f"{name}.weight": generator.normal(0, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_folder(folder, weights=None, sharded=False, **changes):
    """A tiny Llama as Hugging Face publishes it. Returns its files by name."""
    folder.mkdir(exist_ok=True)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 258}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "max_position_embeddings": 512, "eos_token_id": 257}
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    weights = weights or folder_weights()
    places = {
        name: f"model-0000{1 + i % 2}-of-00002.safetensors" if sharded else "model.safetensors"
        for i, name in enumerate(weights)
    }
    for shard in set(places.values()):
        save_file({k: v for k, v in weights.items() if places[k] == shard}, folder / shard)
    if sharded:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}

"""APR files as other tools write them, against transformers, and as lathe does."""

import json
import re
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from apr_files import (
    Entry,
    as_apr_q4,
    as_apr_q8,
    as_gguf_type,
    as_random_q4_k,
    from_gguf,
    read_apr,
    read_gguf,
    write_apr,
)
from gguf_files import write_gguf
from library import LatheError, Model, mean_kl, relative_error
from tiny_models import (
    DESIGNS,
    VARIANTS,
    make_config,
    make_model,
    save_model,
    tokenizer,
    transformers_logits,
)

TOKENS = list(range(0, 512, 16))
AS_F32 = partial(as_gguf_type, "F32")
ODD_WIDTHS = {"hidden_size": 96, "intermediate_size": 352, "head_dim": 32}


def imported(oracle, store=AS_F32):
    """As `apr import` takes safetensors. The oracle is given the values that were stored."""
    config, entries = oracle.config, {}
    for name, parameter in oracle.named_parameters():
        entries[name], values = (store if parameter.ndim > 1 else AS_F32)(parameter.data.numpy())
        parameter.data = torch.tensor(values, dtype=torch.float32)
    same = ["hidden_size", "intermediate_size", "max_position_embeddings", "rms_norm_eps"]
    metadata = {key: getattr(config, key) for key in same} | {
        "model_type": "Auto",
        "architecture": config.model_type,
        "num_layers": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "rope_theta": config.rope_parameters["rope_theta"],
        "rope_type": 2 if "qwen" in config.model_type else 0,
        "quantization": {"quant_type": "int4", "bits": 4, "symmetric": True},
    }
    return metadata, entries


def assert_matches(oracle, path):
    tokenizer().save_pretrained(path.parent)
    expected = transformers_logits(oracle, TOKENS)
    with Model(path, "reference") as reference, Model(path, "cpu") as cpu:
        assert relative_error(expected, reference.logits(TOKENS)) < 5e-5
        assert mean_kl(expected, cpu.logits(TOKENS)) < 1e-3


def renamed(entries, pattern, replacement):
    return {re.sub(pattern, replacement, name): entry for name, entry in entries.items()}


STORES = {
    "APR-Q4": as_apr_q4,
    "APR-Q4 under 8": partial(as_apr_q4, code=8),
    "APR-Q8": as_apr_q8,
    "APR-Q8 under 9": partial(as_apr_q8, code=9),
    "padded Q4_K": as_random_q4_k,
    "flattened Q4_K": partial(as_random_q4_k, flat=True),
} | {
    kind: partial(as_gguf_type, kind)
    for kind in ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
}


@pytest.mark.parametrize("kind", STORES)
def test_every_type(kind, tmp_path):
    oracle = make_model("qwen3", **ODD_WIDTHS)
    assert_matches(oracle, write_apr(tmp_path / "m.apr", *imported(oracle, STORES[kind])))


def test_quantised_vectors(tmp_path):
    oracle = make_model("llama", **ODD_WIDTHS)
    metadata, entries = imported(oracle)
    for module, store in [
        ("model.norm", as_apr_q4),
        ("model.layers.0.input_layernorm", as_apr_q8),
        ("model.layers.1.input_layernorm", partial(as_gguf_type, "BF16")),
    ]:
        gains = oracle.get_submodule(module).weight
        entries[f"{module}.weight"], values = store(gains.data.numpy())
        gains.data = torch.tensor(values, dtype=torch.float32)
    assert_matches(oracle, write_apr(tmp_path / "m.apr", metadata, entries))


@pytest.mark.parametrize("variant", ["llama", "llama-tied", "llama-bias", "mistral", "qwen2"])
def test_imported_from_safetensors(variant, tmp_path):
    oracle = make_model(variant)
    metadata, entries = imported(oracle)
    if variant == "qwen2":  # tied, with an empty head, and named as early files are
        entries = renamed(entries, r"^model\.", "") | {"lm_head.weight": Entry(0, (512, 256), b"")}
    assert_matches(oracle, write_apr(tmp_path / "m.apr", metadata, entries))


def hugging_face_names(entries):
    for pattern, replacement in [
        (r"^blk", "model.layers"),
        (r"attn_([qkv])\.", r"self_attn.\1_proj."),
        (r"ffn_(gate|up|down)\.", r"mlp.\1_proj."),
        (r"^token_embd", "model.embed_tokens"),
    ]:
        entries = renamed(entries, pattern, replacement)
    return entries


@pytest.mark.parametrize("variant", ["llama-3", "qwen2", "qwen3_moe"])
def test_imported_from_gguf(variant, tmp_path):
    """With GGUF's names, and with a mixture. A Llama's rows keep GGUF's order under either."""
    oracle = make_model(variant)
    metadata, entries = from_gguf(write_gguf(save_model(oracle, tmp_path), tmp_path / "m.gguf"))
    assert_matches(oracle, write_apr(tmp_path / "m.apr", metadata, entries))
    origin = {"original_format": "gguf"} if variant == "llama-3" else {}
    write_apr(tmp_path / "m.apr", metadata | origin, hugging_face_names(entries))
    assert_matches(oracle, tmp_path / "m.apr")


def test_a_llama_that_says_it_pairs_halves(tmp_path):
    oracle = make_model("llama")
    metadata, entries = imported(oracle)
    entries = renamed(entries, r"model\.layers\.(\d)\.self_attn\.q_proj", r"blk.\1.attn_q")
    assert_matches(oracle, write_apr(tmp_path / "m.apr", metadata | {"rope_type": 2}, entries))


def test_only_the_models_own_config_json_is_used(tmp_path):
    oracle = make_model("gemma3_text")
    oracle.config.save_pretrained(tmp_path)
    metadata = {"architecture": "gemma3", "hidden_size": 96, "num_layers": 6, "num_heads": 4}
    entries = {name: AS_F32(p.data.numpy())[0] for name, p in oracle.named_parameters()}
    assert_matches(oracle, write_apr(tmp_path / "m.apr", metadata, entries))
    make_model("gemma3_text", num_hidden_layers=5).config.save_pretrained(tmp_path)
    with pytest.raises(LatheError, match=r"put its config\.json beside it"):
        Model(tmp_path / "m.apr")


def test_an_imported_gemma_adds_no_leading_space(lathe, tmp_path):
    make_config("gemma3_text").save_pretrained(tmp_path)
    metadata = {"architecture": "gemma3", "hidden_size": 96, "num_layers": 6, "num_heads": 4}
    metadata["tokenizer.vocabulary"] = ["<unk>", "<bos>", "<eos>", "▁", "a", "▁a"]
    metadata |= {"tokenizer.model": "llama", "tokenizer.scores": [0.0] * 6}
    path = write_apr(tmp_path / "m.apr", metadata, {"model.norm.weight": AS_F32(np.ones(96))[0]})
    assert json.loads(lathe("tokenize", path, stdin="a a").stdout) == [4, 5]


def llama_3(variant, context):
    rotary = VARIANTS[variant].get("rope_parameters", {"rope_type": "default"})
    return make_model(
        variant, rope_parameters=rotary | {"rope_theta": 5e5}, max_position_embeddings=context
    )


def test_llama_3_1_needs_the_scaling_that_an_import_loses(tmp_path):
    oracle = llama_3("llama-3", 131072)
    metadata, entries = imported(oracle)
    without_context = {"max_position_embeddings": 0, "tokenizer.vocabulary": ["<|python_tag|>"]}
    for changes in (without_context, {}):
        path = write_apr(tmp_path / "m.apr", metadata | changes, entries)
        with pytest.raises(LatheError, match=r"rotary scaling.*put its config\.json beside it"):
            Model(path)
    oracle.config.save_pretrained(tmp_path)
    assert_matches(oracle, path)


def test_llama_3_1_keeps_its_scaling_through_gguf(tmp_path):
    oracle = llama_3("llama-3", 131072)
    metadata, entries = from_gguf(write_gguf(save_model(oracle, tmp_path), tmp_path / "m.gguf"))
    assert_matches(oracle, write_apr(tmp_path / "m.apr", metadata, entries))
    del entries["rope_freqs.weight"]
    with pytest.raises(LatheError, match="lacks the rotary scaling"):
        Model(write_apr(tmp_path / "m.apr", metadata, entries))


def test_llama_3_0_has_no_scaling_to_lose(tmp_path):
    oracle = llama_3("llama", 8192)
    assert_matches(oracle, write_apr(tmp_path / "m.apr", *imported(oracle)))


# ---- Writing ----


@pytest.mark.parametrize("variant", ["llama-tied", "qwen2", "qwen3_moe"])
def test_the_formats_own_keys_are_enough_for_other_readers(lathe, variant, tmp_path):
    oracle = make_model(variant)
    source = write_gguf(save_model(oracle, tmp_path), tmp_path / "m.gguf")
    lathe("convert", source, tmp_path / "m.apr")
    metadata, entries = read_apr(tmp_path / "m.apr")
    original = read_gguf(source)[1]
    assert entries == {"output.weight": original["token_embd.weight"]} | original
    assert metadata["rope_type"] == (0 if variant == "llama-tied" else 2)
    assert metadata["num_layers"] == 2
    assert not metadata.keys() & {"num_hidden_layers", "num_attention_heads", "context_length"}
    assert None not in metadata.values()
    del metadata["lathe.gguf"]
    assert_matches(oracle, write_apr(tmp_path / "m.apr", metadata, entries))


@pytest.mark.parametrize(
    ("kind", "widths", "codes"),
    [
        ("q4_k_m", {}, {0, 12, 14}),
        ("q4_k_m", ODD_WIDTHS, {0, 1, 12}),
        ("q5_k_m", {}, {0, 14}),
        ("q4_0", ODD_WIDTHS, {0, 1}),
        ("q8_0", {}, {0, 1}),
    ],
)
def test_portable_types(lathe, kind, widths, codes, tmp_path):
    oracle, path = make_model("qwen3", **widths), tmp_path / "m.apr"
    lathe("convert", save_model(oracle, tmp_path / "folder"), path, "--type", kind, "--portable")
    entries = read_apr(path)[1]
    assert {entry.code for entry in entries.values()} == codes
    assert all(entry.code == 0 for entry in entries.values() if len(entry.shape) == 1)
    assert not widths or entries["token_embd.weight"].code == 1
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, oracle.config.num_hidden_layers)
    for name, parameter in oracle.named_parameters():
        code, shape, data = entries[names.get_name(name, try_suffixes=(".weight",))]
        values = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType(code))
        values = torch.tensor(values.reshape(*shape[:-1], -1)[..., : shape[-1]])
        assert (values - parameter).norm() < 0.1 * parameter.norm()
        parameter.data = values
    assert_matches(oracle, path)


@pytest.mark.parametrize("kind", ["APR-Q4", "APR-Q8", "padded Q4_K", "flattened Q4_K"])
def test_converting_the_formats_own_types(lathe, kind, tmp_path):
    oracle = make_model("llama", **ODD_WIDTHS)
    source = write_apr(tmp_path / "m.apr", *imported(oracle, STORES[kind]))
    tokenizer().save_pretrained(tmp_path)
    for name, flags in [("out.apr", []), ("out.gguf", []), ("folder", ["--type", "f32"])]:
        lathe("convert", source, tmp_path / name, *flags)
        is_exact = flags or kind == "APR-Q4" or (kind, name) == ("padded Q4_K", "out.apr")
        with Model(tmp_path / name, "reference") as model:
            expected, logits = transformers_logits(oracle, TOKENS), model.logits(TOKENS)
        assert relative_error(expected, logits) < (5e-5 if is_exact else 0.2)


@pytest.mark.parametrize("variant", ["llama-3", "mistral", "qwen2-yarn", "qwen3", *DESIGNS])
def test_every_family_goes_from_gguf_to_apr_and_back(lathe, variant, tmp_path):
    folder, experts = save_model(make_model(variant), tmp_path), "MXFP4" * (variant == "gpt_oss")
    source = write_gguf(folder, tmp_path / "m.gguf", "Q5_0", expert_kind=experts)
    apr, back = tmp_path / "m.apr", tmp_path / "back.gguf"
    lathe("convert", source, apr, "--threads", 1)
    lathe("convert", apr, back, "--threads", 1)
    (keys, tensors), (keys_back, tensors_back) = read_gguf(source), read_gguf(back)
    assert tensors_back == tensors
    assert keys_back.items() >= keys.items()
    greedy = ["Hello", "--temperature", 0, "-n", 32, "--threads", 1, "--device", "cpu"]
    assert len({lathe("run", path, *greedy).stdout for path in [source, apr, back]}) == 1
    with Model(source) as original, Model(apr) as converted:
        assert np.array_equal(original.logits(TOKENS), converted.logits(TOKENS))

"""`lathe convert` on every family, against transformers, llama.cpp and the gguf package."""

import json
import math
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from conftest import finish_gguf, full
from expert_ties import typical_error, without_near_ties
from gguf_files import llama_cpp_logits, quantise, write_gguf
from library import Model, relative_error
from quantised_files import SCHEMES, write_quantised
from safetensors.torch import load_file, save_file
from test_published_forms import PHI_MODELS, save_phi
from test_tokenizer import CORPUS, assert_same_ids, sentencepiece_style
from text_support import FRAME, PATTERNS, LatheTokenizer, byte_level_tokenizer, write_folder
from tiny_models import (
    DESIGNS,
    NARROW,
    PROSE,
    STRETCH,
    VARIANTS,
    edit_json,
    make_model,
    rotary,
    save_model,
    transformers_logits,
)
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

TOKENS = np.random.default_rng(3).integers(512, size=40).tolist()
EXACT = 1e-4  # of the logits' length, for floats summed in another order
MIXES = ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"]


@pytest.fixture(scope="module")
def convert(lathe):
    def run(source, target, *flags):
        lathe("convert", source, target, *flags, "--threads", 1)
        return target

    return run


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def decoded(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def load_in_transformers(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert model.config.architectures == [type(model).__name__]
    return model


def lathe_logits(path, tokens=TOKENS):
    with Model(path, "reference") as model:
        return model.logits(tokens)


# ---- Every family ----


@pytest.fixture(scope="module", params=[*VARIANTS, *DESIGNS])
def tiny(request, convert, tmp_path_factory):
    smaller = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 32}
    oracle = make_model(request.param, **(smaller if request.param in VARIANTS else {}))
    work = tmp_path_factory.mktemp(request.param)
    folder = save_model(oracle, work / "saved")
    tokens = without_near_ties(oracle, TOKENS)
    return SimpleNamespace(
        oracle=oracle,
        folder=folder,
        tokens=tokens,
        logits=transformers_logits(oracle, tokens),
        ours=convert(folder, work / "ours.gguf"),
        published=write_gguf(folder, work / "published.gguf"),
    )


def test_gguf_has_the_published_tensors(tiny):
    ours, published = tensors_of(tiny.ours), tensors_of(tiny.published)
    for name in [name for name in published if "ffn_gate_up_exps" in name]:
        halves = [ours.pop(name.replace("gate_up", role)).data for role in ("gate", "up")]
        np.testing.assert_array_equal(np.concatenate(halves, 1), published.pop(name).data)
    assert ours.keys() == published.keys()
    for name, tensor in published.items():
        np.testing.assert_allclose(ours[name].data.ravel(), tensor.data.ravel(), 1e-6, err_msg=name)
    assert relative_error(tiny.logits, lathe_logits(tiny.ours, tiny.tokens)) < EXACT


def test_llama_cpp_loads_our_gguf_and_agrees(tiny, llama_cpp, convert, tmp_path):
    oracle, path = tiny.oracle, tiny.ours
    if oracle.config.model_type == "gpt_oss":  # llama.cpp rounds YaRN's range, and gpt-oss does not
        oracle = make_model("gpt_oss", **rotary("default"))
        path = convert(save_model(oracle, tmp_path / "unscaled"), tmp_path / "model.gguf")
    tokens, logits = llama_cpp_logits(llama_cpp, path, PROSE[:100])
    assert tokens == LatheTokenizer(tiny.folder).encode(PROSE[:100])
    assert typical_error(transformers_logits(oracle, tokens), logits) < 5e-3  # its cache is F16


@pytest.mark.parametrize("source", ["published", full("ours"), full("folder")])
def test_transformers_loads_our_folder_and_agrees(tiny, source, convert, tmp_path):
    folder = convert(getattr(tiny, source), tmp_path / "back")
    logits = transformers_logits(load_in_transformers(folder), tiny.tokens)
    assert relative_error(tiny.logits, logits) < EXACT
    assert relative_error(tiny.logits, lathe_logits(folder, tiny.tokens)) < EXACT
    chat = [{"role": "user", "content": PROSE[:200] + " 12345"}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True
    )
    assert ids["input_ids"] == LatheTokenizer(tiny.folder).chat(chat)


def test_through_apr(tiny, convert, tmp_path):
    path = convert(tiny.folder, tmp_path / "model.apr")
    for each in path, convert(path, tmp_path / "back"):
        assert relative_error(tiny.logits, lathe_logits(each, tiny.tokens)) < EXACT


# ---- Settings that one format hides ----

LLAMA_3_2 = rotary(
    "llama3",
    factor=32.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
    rope_theta=500000.0,
)


def test_llama_3_scaling_is_recovered_from_its_divisors(convert, tmp_path):
    oracle = make_model("llama", num_hidden_layers=1, max_position_embeddings=131072, **LLAMA_3_2)
    path = write_gguf(save_model(oracle, tmp_path / "saved"), tmp_path / "model.gguf")
    config = json.loads((convert(path, tmp_path / "back") / "config.json").read_text())
    assert config["rope_parameters"] == config["rope_scaling"] == LLAMA_3_2["rope_parameters"]
    assert config["rope_theta"] == 500000


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", rotary("yarn", attention_factor=1.5, beta_fast=16.0, **STRETCH)),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"] * 3}),
        ("qwen3_5_text", {"layer_types": ["full_attention", *["linear_attention"] * 2]}),
    ],
)
def test_rare_settings_survive(variant, changes, convert, tmp_path):
    oracle = make_model(variant, **NARROW | changes)
    tokens = without_near_ties(oracle, TOKENS)
    expected = transformers_logits(oracle, tokens)
    path = convert(save_model(oracle, tmp_path / "saved"), tmp_path / "model.gguf")
    assert relative_error(expected, lathe_logits(path, tokens)) < EXACT
    back = load_in_transformers(convert(path, tmp_path / "back"))
    assert relative_error(expected, transformers_logits(back, tokens)) < EXACT


@pytest.mark.parametrize(
    ("variant", "changes", "cause"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 20}, "attention scale"),
        ("qwen3", rotary("yarn", truncate=False, **STRETCH), "rotary scaling"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "activation"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "would not load"),
    ],
)
def test_what_gguf_cannot_state_is_refused(variant, changes, cause, lathe, tmp_path):
    folder = save_model(make_model(variant, **NARROW | changes), tmp_path / "saved")
    assert cause in lathe("convert", folder, tmp_path / "model.gguf", status=1).stderr
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("name", PHI_MODELS)
def test_phi_keeps_its_window_and_both_sets_of_factors(name, convert, tmp_path):
    folder, _ = save_phi(name, tmp_path / "saved")
    back = convert(convert(folder, tmp_path / "model.gguf"), tmp_path / "back")
    before, after = load_in_transformers(folder), load_in_transformers(back)
    for tokens in TOKENS, TOKENS * 2:  # within the original context, and beyond it
        expected = transformers_logits(before, tokens)
        assert relative_error(expected, transformers_logits(after, tokens)) < EXACT


def test_sampling_stops_templates_and_pooling_survive(lathe, convert, tmp_path):
    folder = save_model(make_model("llama", **NARROW), tmp_path / "saved")
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "do_sample": True}
    stated = sampling | {"repetition_penalty": 1.1, "suppress_tokens": [7, 8]}
    edit_json(folder / "generation_config.json", eos_token_id=[2, 300, 301, 302], **stated)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    path = convert(folder, tmp_path / "model.gguf")
    back = convert(convert(path, tmp_path / "model.apr"), tmp_path / "back")

    generation = GenerationConfig.from_pretrained(back).to_dict()
    assert {key: generation[key] for key in stated} == stated
    assert generation["eos_token_id"] == [2, 0, 300, 301, 302]  # 0 is <|endoftext|>
    templates = AutoTokenizer.from_pretrained(back).chat_template
    assert templates == AutoTokenizer.from_pretrained(folder).chat_template
    assert templates.keys() == {"default", "tool_use"}
    fields = gguf.GGUFReader(path).fields
    assert [fields[f"tokenizer.ggml.{k}_token_id"].contents() for k in ("eos", "eot")] == [2, 300]
    reports = [json.loads(lathe("inspect", p, "--json").stdout) for p in (folder, path, back)]
    assert all(report["sampling"] == reports[0]["sampling"] for report in reports)
    assert all(report["pooling"] == "mean" for report in reports)


def test_towers_are_left_out_with_a_word(lathe, tmp_path):
    oracle = make_model("gemma3_text")
    folder = save_model(oracle, tmp_path / "saved")
    weights = {f"language_model.{k}": v for k, v in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"vision_tower.weight": torch.ones(4)}, folder / "model.safetensors")
    config = {"model_type": "gemma3", "text_config": oracle.config.to_dict()}
    (folder / "config.json").write_text(json.dumps(config))
    assert "left out 1 tensor" in lathe("convert", folder, tmp_path / "text").stderr
    logits = transformers_logits(load_in_transformers(tmp_path / "text"), TOKENS)
    assert relative_error(transformers_logits(oracle, TOKENS), logits) < EXACT


# ---- Types ----

WIDE = {"hidden_size": 256, "intermediate_size": 256}
MIXED_MODELS = {
    "untied": ("llama", WIDE | {"num_hidden_layers": 9, "head_dim": 64}),
    "narrow": ("qwen2", NARROW | {"num_hidden_layers": 9}),
    "tied": ("qwen3_5_text", WIDE),
    "eight experts": ("mixtral", WIDE | {"num_local_experts": 8, "head_dim": 64}),
    "tables": ("gemma4_text-small", WIDE | {"hidden_size_per_layer_input": 256}),
    "odd": ("llama", NARROW | {"intermediate_size": 40}),
}
USUAL_MIXES = [(model, "q4_k_m") for model in ("untied", "tied", "odd")]


@pytest.mark.parametrize(
    ("model", "mix"),
    [
        (model, mix) if model == "narrow" or (model, mix) in USUAL_MIXES else full(model, mix)
        for model in MIXED_MODELS
        for mix in MIXES
        if model != "odd" or mix not in ("q8_0", "q4_0")  # llama-quantize itself fails on those
    ],
)
def test_mixes_are_those_of_llama_cpp(model, mix, llama_cpp, convert, tmp_path):
    variant, changes = MIXED_MODELS[model]
    folder = save_model(make_model(variant, **changes), tmp_path / "saved")
    floats = convert(folder, tmp_path / "floats.gguf")
    path = convert(folder, tmp_path / "model.gguf", "--type", mix)
    quantised = quantise(llama_cpp, floats, mix.upper())
    ours, theirs, truth = tensors_of(path), tensors_of(quantised), tensors_of(floats)
    assert {n: t.tensor_type for n, t in ours.items()} == {
        n: t.tensor_type for n, t in theirs.items()
    }
    for name, tensor in truth.items():
        error, their_error = (
            np.linalg.norm(decoded(t[name]) - tensor.data) for t in (ours, theirs)
        )
        assert error <= 1.02 * their_error, name
    kinds = [gguf.GGUFReader(p).fields["general.file_type"].contents() for p in (path, quantised)]
    assert kinds[0] == kinds[1]


def test_quantised_blocks_are_copied(llama_cpp, lathe, convert, tmp_path):
    folder = save_model(make_model("llama"), tmp_path / "saved")
    source = quantise(llama_cpp, write_gguf(folder, tmp_path / "model.gguf"), "Q3_K_M")
    path = convert(convert(source, tmp_path / "model.apr"), tmp_path / "back.gguf")
    before, after = tensors_of(source), tensors_of(path)
    assert {n: t.data.tobytes() for n, t in before.items()} == {
        n: t.data.tobytes() for n, t in after.items()
    }
    said = lathe("convert", source, tmp_path / "bf16").stderr
    assert "as BF16, since safetensors cannot hold Q3_K" in said
    said = lathe("convert", source, tmp_path / "again.gguf", "--type", "q4_0").stderr
    assert "quantised already" in said
    exact = convert(source, tmp_path / "f32", "--type", "f32")
    logits = transformers_logits(load_in_transformers(exact), TOKENS)
    assert relative_error(lathe_logits(source), logits) < EXACT


USUAL_SCHEMES = ["awq", "gptq-act-order", "nvfp4", "fp8-deepseek"]


@pytest.mark.parametrize("name", [n if n in USUAL_SCHEMES else full(n) for n in SCHEMES])
def test_quantised_folders_become_floats(name, convert, tmp_path):
    oracle = make_model("llama", num_hidden_layers=1, intermediate_size=128)
    folder, twin = write_quantised(oracle, SCHEMES[name], tmp_path)
    expected = lathe_logits(twin)
    floats = convert(folder, tmp_path / "floats", "--type", "f32")
    logits = transformers_logits(load_in_transformers(floats), TOKENS)
    assert relative_error(expected, logits) < EXACT


@pytest.mark.parametrize(("name", "mix"), [("awq", []), ("gptq", ["--type", "q4_0"])])
def test_16_bit_quantised_folders_are_rounded_once_at_most(name, mix, convert, tmp_path):
    """As published, all but their matrices are F16."""
    oracle = make_model("llama", num_hidden_layers=1, intermediate_size=128).half()
    folder, twin = write_quantised(oracle, SCHEMES[name], tmp_path)
    floats = load_file(twin / "model.safetensors")
    copy = load_file(convert(folder, tmp_path / "copy") / "model.safetensors")
    torch.testing.assert_close(copy, {n: t.half() for n, t in floats.items()}, rtol=0, atol=0)
    path = convert(convert(folder, tmp_path / "model.apr", *mix), tmp_path / "model.gguf")
    up = decoded(tensors_of(path)["blk.0.ffn_up.weight"])
    np.testing.assert_array_equal(up, floats["model.layers.0.mlp.up_proj.weight"])


@pytest.mark.full
@pytest.mark.parametrize("variant", ["qwen3_5_moe_text", "gpt_oss", "mixtral"])
def test_mlx_folders_are_inputs(variant, convert, tmp_path):
    """mlx-lm renames and stacks experts, and adds Qwen3.5's 1 to its gains."""
    import mlx_lm
    from test_quantised import as_published

    as_published(variant, tmp_path / "saved")
    mlx_lm.convert(str(tmp_path / "saved"), tmp_path / "mlx", quantize=True, q_group_size=32)
    if variant == "gpt_oss":  # its GGUF implies an unrounded range, which mlx-lm lacks
        edit_json(tmp_path / "mlx/config.json", rope_scaling=None, **rotary("default"))
    expected = lathe_logits(tmp_path / "mlx")
    path = convert(tmp_path / "mlx", tmp_path / "model.gguf", "--type", "f32")
    assert typical_error(expected, lathe_logits(path)) < EXACT
    model = load_in_transformers(convert(tmp_path / "mlx", tmp_path / "back", "--type", "f32"))
    assert typical_error(expected, transformers_logits(model, TOKENS)) < EXACT


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_come_back_bit_for_bit(dtype, convert, tmp_path):
    folder = save_model(make_model("llama-bias", **NARROW).to(dtype), tmp_path / "saved")
    back = convert(convert(folder, tmp_path / "model.gguf"), tmp_path / "back")
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (folder, back)), rtol=0, atol=0
    )
    assert AutoModelForCausalLM.from_pretrained(back).dtype == dtype


def test_mxfp4_stays_at_four_bits(convert, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = save_model(make_model("gpt_oss"), tmp_path / "saved")
    source = write_gguf(folder, tmp_path / "model.gguf", expert_kind="MXFP4")
    packed = convert(source, tmp_path / "packed")
    stored = load_file(packed / "model.safetensors")
    floats = load_file(convert(source, tmp_path / "f32", "--type", "f32") / "model.safetensors")
    for role in "gate_up", "down":
        name = f"model.layers.1.mlp.experts.{role}_proj"
        parts = stored[f"{name}_blocks"], stored[f"{name}_scales"]
        assert torch.equal(convert_moe_packed_tensors(*parts, dtype=torch.float32), floats[name])
    back = tensors_of(convert(packed, tmp_path / "back.gguf", "--type", "q4_k_m"))
    for name, tensor in tensors_of(source).items():
        if name.endswith("exps.weight"):
            np.testing.assert_array_equal(back[name].data, tensor.data)


@pytest.mark.parametrize(("value", "kind"), [(math.nan, "q8_0"), (1e6, "f16")])
def test_a_value_that_does_not_fit_is_named(value, kind, lathe, tmp_path):
    oracle = make_model("llama", **NARROW)
    oracle.model.layers[1].mlp.up_proj.weight.data[3, 5] = value
    folder = save_model(oracle, tmp_path / "saved")
    result = lathe("convert", folder, tmp_path / "model.gguf", "--type", kind, status=1)
    assert "model.layers.1.mlp.up_proj.weight holds" in result.stderr


# ---- Tokenizers ----


def model_with(tokenizer, folder, variant="llama", **config):
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    rows = tokenizer.get_vocab_size() // 8 * 8 + 8  # padded, as real tables are
    make_model(variant, vocab_size=rows, **sizes).save_pretrained(folder)
    return write_folder(folder, tokenizer, **config)


def check_trip(reference, folder, convert, llama_cpp):
    path = convert(folder, folder.with_name("model.gguf"))
    through_apr = convert(folder, folder.with_name("model.apr"))
    back = convert(path, folder.with_name("back"))
    assert_same_ids(LatheTokenizer(path), reference)
    assert_same_ids(LatheTokenizer(through_apr), reference)
    written = AutoTokenizer.from_pretrained(back)
    for text in CORPUS:
        ids = reference.encode(text).ids
        assert written.encode(text) == ids, repr(text)
        assert written.decode(ids) == reference.decode(ids, skip_special_tokens=False), repr(text)
    # No newline: llama.cpp splits Gemma 4's text there, and our trained merges cross it.
    text = "It's 12345 o'clock,  you  HTTPServer 你好"
    assert LatheTokenizer(path).encode(text, FRAME) == reference.encode(text).ids
    assert llama_cpp_logits(llama_cpp, path, text)[0] == reference.encode(text).ids
    return gguf.GGUFReader(path).fields


@pytest.mark.parametrize("name", [*PATTERNS, "gpt-2", "smollm"])
def test_byte_level_tokenizers(name, convert, llama_cpp, tmp_path):
    reference = byte_level_tokenizer(name)
    fields = check_trip(reference, model_with(reference, tmp_path / "saved"), convert, llama_cpp)
    assert fields["tokenizer.ggml.pre"].contents() == name


@pytest.mark.parametrize(
    ("style", "variant"),
    [("normalizer", "llama"), ("never", "gemma3_text"), ("never", "gemma4_text-dense")],
)
def test_sentencepiece_tokenizers(style, variant, convert, llama_cpp, tmp_path):
    reference = sentencepiece_style(style)
    start = [("<s>", reference.token_to_id("<s>"))]
    reference.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    check_trip(reference, model_with(reference, tmp_path / "saved", variant), convert, llama_cpp)


def test_a_tokenizer_that_gguf_has_no_name_for(lathe, convert, tmp_path):
    tokenizer = byte_level_tokenizer("gpt-2")
    steps = [pre_tokenizers.Split(Regex("[aeiou]"), "isolated"), tokenizer.pre_tokenizer[0]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    folder = model_with(tokenizer, tmp_path / "saved")
    assert "pre-tokenizer" in lathe("convert", folder, tmp_path / "model.gguf", status=1).stderr
    copy = convert(folder, tmp_path / "copy", "--type", "bf16")
    assert (copy / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_published_vocabularies(name, shared_data, convert, tmp_path):
    """From GGUF to a folder, and from there to GGUF again, against llama.cpp's own ids."""
    vocabulary = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    fields = gguf.GGUFReader(vocabulary).fields
    size = len(fields["tokenizer.ggml.tokens"].data)
    saved = save_model(make_model("llama", vocab_size=size, **NARROW), tmp_path / "saved")
    tiny = gguf.GGUFReader(convert(saved, tmp_path / "tiny.gguf"))
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for prefix, source in ("llama.", tiny.fields), ("tokenizer.", fields):
        for key, field in source.items():
            if key.startswith(prefix):
                writer.add_key_value(key, field.contents(), *field.types)
    for tensor in tiny.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    finish_gguf(writer)

    folder = convert(tmp_path / "model.gguf", tmp_path / "folder")
    written = Tokenizer.from_file(str(folder / "tokenizer.json"))
    again = LatheTokenizer(convert(folder, tmp_path / "again.gguf"))
    texts = vocabulary.with_suffix(".gguf.inp").read_bytes().split(b"\n__ggml_vocab_test__\n")[:-1]
    lines = vocabulary.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert written.encode(text.decode(), add_special_tokens=False).ids == ids, text
        assert again.encode(text) == ids, text


# ---- Trained weights ----


@pytest.mark.full
@pytest.mark.parametrize("widened", [False, True])
def test_q4_k_m_is_as_good_as_llama_quantize(widened, real_model, llama_cpp, lathe, tmp_path):
    """The real width leaves most tensors to Q5_0, and the widened one gives them all K-quants."""
    from test_accuracy import widen

    folder = widen(real_model, tmp_path / "widened") if widened else real_model
    lathe("convert", folder, tmp_path / "ours.gguf", "--type", "q4_k_m")
    floats = write_gguf(folder, tmp_path / "floats.gguf", "BF16", pattern="smollm")
    ours, theirs = (
        json.loads(lathe("perplexity", path, "-", "--json", stdin=PROSE).stdout)["perplexity"]
        for path in (tmp_path / "ours.gguf", quantise(llama_cpp, floats, "Q4_K_M"))
    )
    print(f"perplexity {ours:.3f}, and {theirs:.3f} from llama-quantize")
    assert ours < 1.01 * theirs

"""Small files that ask for much time or memory are refused, or read, before they get it."""

import json
import math
import resource
import struct

import pytest
from apr_files import write_apr
from conftest import one_line

LLAMA = {"model_type": "llama", "num_attention_heads": 1, "tie_word_embeddings": True}
LLAMA |= dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 2)
LLAMA |= {"max_position_embeddings": 8}
OBJECTS = b'{"__metadata__": [' + b"{}," * (1 << 18) + b"{}]}"
NUMBERS = b'{"__metadata__": [' + b"0," * (1 << 22) + b"0]}"


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def write_zeros(folder, config, shapes):
    """Tensors whose names end with "_proj" are FP8, and the rest F32."""
    header, end = {}, 0
    for name, shape in shapes.items():
        kind, size = ("F8_E4M3", 1) if name.endswith("_proj") else ("F32", 4)
        place = [end, end := end + size * math.prod(shape)]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": place}
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(safetensors(json.dumps(header).encode())) + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_llama(folder, layers=1, more_shapes=None, **changes):
    shapes = {"model.embed_tokens.weight": [2, 2], "model.norm.weight": [2]}
    for layer in range(layers):
        for name in ["input_layernorm", "post_attention_layernorm"]:
            shapes[f"model.layers.{layer}.{name}.weight"] = [2]
        for name in [f"self_attn.{x}" for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
            shapes[f"model.layers.{layer}.{name}_proj.weight"] = [2, 2]
    config = LLAMA | {"num_hidden_layers": layers} | changes
    return write_zeros(folder, config, shapes | (more_shapes or {}))


@pytest.fixture
def refusal(lathe):
    return lambda path: one_line(lathe("inspect", path, status=1))


@pytest.mark.parametrize("text", [OBJECTS, NUMBERS], ids=["objects", "numbers"])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "model.apr"])
def test_json_of_too_many_values(refusal, tmp_path, name, text):
    path = tmp_path / name
    if name == "model.apr":
        write_apr(path, text, {})
    else:
        path.write_bytes(text if name == "config.json" else safetensors(text))
    assert f"{name}: its JSON has over 262144 objects or 4194304 values" in refusal(tmp_path)


def test_brackets_in_strings_are_not_counted(lathe, tmp_path):
    lathe("inspect", write_llama(tmp_path, comment='"{' * (1 << 19)))


def test_a_gguf_array_of_zeros(refusal, tmp_path):
    """Twelve zeros spell an empty array, so one damaged count could make a million of them."""
    header = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"x" + struct.pack("<IIQ", 9, 9, 1 << 16)
    (tmp_path / "model.gguf").write_bytes(header + bytes(12 << 16))
    assert "near byte 49: its settings have over 65536 values" in refusal(tmp_path)


def test_a_template_with_a_zero_byte_is_not_cut_short(lathe, tmp_path):
    vocabulary = {"tokenizer.vocabulary": ["<unk>", "<0x0A>"]}
    path = write_apr(tmp_path / "model.apr", vocabulary, {})
    (tmp_path / "chat_template.jinja").write_bytes("Hello".encode("utf-16-le"))
    assert "has a zero byte" in one_line(lathe("template", path, stdin="{}", status=1))


def test_too_many_files(refusal, tmp_path):
    for number in range(1, 4098):
        (tmp_path / f"model-{number:05}-of-04097.safetensors").write_bytes(safetensors(b"{}"))
    assert "over 4096 parts" in refusal(tmp_path)


def test_an_empty_tensor_of_absurd_width(refusal, tmp_path):
    write_llama(tmp_path, more_shapes={"visual.weight": [0, 2**63 - 1]})
    assert "visual.weight lacks a valid type, shape" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("device", "cause"), [("cpu", "a step of 512 tokens needs"), ("reference", "out of memory")]
)
def test_a_layer_too_wide_for_memory(lathe, tmp_path, device, cause):
    """The file is mostly a hole. Its weights take 6 GB, and one activation 512 GB."""
    width = 1 << 28
    shapes = {"gate": [width, 2], "up": [width, 2], "down": [2, width]}
    shapes = {f"model.layers.0.mlp.{name}_proj.weight": shape for name, shape in shapes.items()}
    write_llama(tmp_path, more_shapes=shapes, intermediate_size=width, max_position_embeddings=1024)
    assert cause in lathe("bench", tmp_path, "--device", device, status=1).stderr.splitlines()[-1]


def test_groups_of_settings_are_read_once(lathe, refusal, tmp_path):
    """Reading each group for each matrix takes 100 million turns, and most of a minute."""
    count = 10_000
    shapes = {f"visual.{i}_proj": [1, 32] for i in range(count)}
    shapes |= {f"{name}_scale": [1] for name in shapes}

    def write(sizes, shapes):
        groups = {i: {"weights": {"group_size": size}} for i, size in enumerate(sizes)}
        settings = {"quant_method": "fp8", "config_groups": groups}
        return write_llama(tmp_path, more_shapes=shapes, quantization_config=settings)

    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    assert "FP8   10000 tensors" in lathe("inspect", write([1] * count, shapes)).stdout
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 15
    assert "over 64 sizes of group" in refusal(write(range(65), {}))


@pytest.mark.parametrize(("count", "words"), [(999_400, "999 thousand"), (999_900, "1 million")])
def test_a_count_of_parameters_is_rounded_in_words(lathe, tmp_path, count, words):
    write_llama(tmp_path, more_shapes={"visual.weight": [count]})
    assert f"parameters     {words}\n" in lathe("inspect", tmp_path).stdout

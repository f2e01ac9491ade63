"""The encoding of blocks, read back by the gguf package and compared with llama.cpp's."""

import ctypes as c
import subprocess

import gguf
import numpy as np
import pytest
import safetensors
from conftest import ROOT

# In the order of block_type.
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
QUANTISED, K_QUANTS = TYPES[3:], TYPES[8:]
KINDS = gguf.GGMLQuantizationType


def blocks_for(kind, x):
    values, size = gguf.GGML_QUANT_SIZES[KINDS[kind]]
    return np.empty(-(-x.size // values) * size, np.uint8)


@pytest.fixture(scope="module")
def encode(tmp_path_factory):
    """Gives the bytes, having checked whether they hold every value."""
    path = tmp_path_factory.mktemp("encode") / "encode.so"
    names = ["quant", "unpack", "codebook", "codebook_tables", "encode", "encode_search"]
    sources = [f"src/quant/{name}.c" for name in names]
    flags = ["-std=c11", "-D_GNU_SOURCE", "-ffp-contract=off", "-shared", "-fPIC", "-Isrc"]
    flags += ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
    subprocess.run(["cc", *flags, *sources, "-o", path, "-lm"], cwd=ROOT, check=True)
    function = c.CDLL(str(path)).block_encode
    function.restype = c.c_bool

    def run(kind, x, held=True):
        x = np.ascontiguousarray(x, np.float32)
        out = blocks_for(kind, x)
        assert function(TYPES.index(kind), x.ctypes, None, out.ctypes, c.c_int64(x.size)) == held
        return out

    return run


def decode(kind, blocks):
    return gguf.dequantize(blocks, KINDS[kind])


@pytest.fixture(scope="module")
def trained(real_model):
    """A piece of every matrix of a trained model."""
    tensors = safetensors.deserialize((real_model / "model.safetensors").read_bytes())
    pieces = [t["data"][:4096] for _, t in sorted(tensors) if len(t["shape"]) == 2]
    return decode("BF16", np.frombuffer(b"".join(pieces), np.uint8))


@pytest.mark.parametrize("kind", TYPES[:8])
def test_simple_types_equal_the_gguf_package(encode, trained, kind):
    x = np.concatenate([trained, np.random.default_rng(0).standard_t(3, 8192).astype(np.float32)])
    assert encode(kind, x).tobytes() == gguf.quantize(x, KINDS[kind]).tobytes()


@pytest.mark.parametrize("kind", K_QUANTS)
def test_k_quants_err_less_than_llama_cpp(encode, trained, llama_cpp, kind):
    """ggml_quantize_chunk is what llama-quantize calls."""
    folders = [llama_cpp, llama_cpp.parent / "lib"]
    libraries = [path for folder in folders for path in folder.glob("libggml-base.*")]
    if not libraries:
        pytest.skip("this llama.cpp was built without shared libraries")
    theirs = blocks_for(kind, trained)
    rows = map(c.c_int64, [0, trained.size // 256, 256])
    c.CDLL(str(libraries[0])).ggml_quantize_chunk(
        int(KINDS[kind]), trained.ctypes, theirs.ctypes, *rows, None
    )
    our_error, their_error = (
        np.square(decode(kind, blocks) - trained).sum()
        for blocks in [encode(kind, trained), theirs]
    )
    assert our_error <= their_error


@pytest.mark.parametrize("kind", QUANTISED)
def test_awkward_blocks_stay_within_a_step_and_a_half(encode, kind):
    noise = np.random.default_rng(0).normal(size=(16, 256))
    shapes = [noise, abs(noise), -abs(noise), noise**5 / 100, 5 + noise / 1000, noise > 2]
    shapes += [np.ones((1, 256)), -np.ones((1, 256)), noise * (np.arange(256) < 40)]
    for size in [1e-44, 1e-38, 1e-20, 1e-8, 1e-6, 1e-4, 1, 1000]:
        x = (np.concatenate(shapes) * size).astype(np.float32)
        error = abs(decode(kind, encode(kind, x)).reshape(x.shape) - x).max(1)
        step = 2 * abs(x).max(1) / 2 ** int(kind[1])
        finest = 128 * 2.0**-24  # what scales lose as they leave the range of f16
        assert (error <= 1.5 * step + finest).all(), size


@pytest.mark.parametrize("kind", TYPES)
def test_zeros_stay_zeros_and_fill_the_last_block(encode, kind):
    assert not decode(kind, encode(kind, np.zeros(256))).any()
    x = np.linspace(-1, 2, 300)
    blocks = encode(kind, x)
    padded = np.pad(x, (0, decode(kind, blocks).size - x.size))
    assert blocks.tobytes() == encode(kind, padded).tobytes()


@pytest.mark.parametrize("kind", QUANTISED)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -1e9])
def test_values_out_of_reach_are_reported_and_stored_finite(encode, kind, value):
    x = np.random.default_rng(0).normal(size=768)
    x[5], x[256:512:2], x[257:512:2] = value, value, -value
    y = decode(kind, encode(kind, x, held=False))
    assert np.isfinite(y).all()
    assert abs(y[5]) < 0.3 if np.isnan(value) else y[5] * np.sign(value) > 60000
    np.testing.assert_allclose(y[512:], x[512:], atol=0.5)


@pytest.mark.parametrize(("kind", "largest"), [("F16", 65504), ("BF16", 255 * 2.0**120)])
def test_halves_keep_infinities_and_make_none(encode, kind, largest):
    special = [np.nan, np.inf, -np.inf, largest]
    np.testing.assert_array_equal(decode(kind, encode(kind, special)), special)
    assert list(decode(kind, encode(kind, [3.4e38, -3.4e38], held=False))) == [largest, -largest]

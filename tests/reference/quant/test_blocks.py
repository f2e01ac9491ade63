"""The decoding of blocks, value by value, against the gguf package."""

import ctypes as c

import gguf
import numpy as np
import pytest
from conftest import BUILD
from stream_types import STREAM_TYPES, decode_streams

# In the order of block_type.
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
TYPES += ["MXFP4", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"]
TYPES += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]


@pytest.fixture(scope="module")
def decode():
    """liblathe.so does not export block_decode."""
    library = c.CDLL(str(BUILD / "tests/libinternal.so"))

    def run(kind, rows, columns, data):
        out = np.empty((rows, columns), np.float32)
        number = [*TYPES, *STREAM_TYPES].index(kind)
        library.block_decode(number, data.ctypes, out.ctypes, c.c_int64(out.size))
        return out

    return run


@pytest.mark.parametrize("kind", TYPES)
def test_random_bytes(decode, kind):
    stored = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[stored]
    data = np.random.default_rng(0).integers(256, size=(256, 512 // values * size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, stored)
    assert np.isfinite(expected).mean() > 0.9
    np.testing.assert_array_equal(decode(kind, 256, 512, data), expected)


@pytest.mark.parametrize("kind", STREAM_TYPES)
def test_types_that_the_released_package_lacks(decode, kind):
    data = np.random.default_rng(0).integers(256, size=(256, 18), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = decode_streams(data, kind)
    np.testing.assert_array_equal(decode(kind, *expected.shape, data), expected)


def every_mxfp4_byte():
    """codes[exponent][256][16] and exponents[exponent][256]: each byte is in each place."""
    codes = (np.arange(256)[:, None] + 37 * np.arange(16)).astype(np.uint8)
    exponents = np.arange(255, dtype=np.uint8)  # the format keeps 255 for NaN
    return np.tile(codes, (255, 1, 1)), np.stack([np.roll(exponents, i) for i in range(256)], 1)


def test_mxfp4_as_gguf_holds_it(decode):
    codes, exponents = every_mxfp4_byte()
    data = np.concatenate([exponents[..., None], codes], -1).reshape(len(codes), -1)
    with np.errstate(over="ignore"):
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType.MXFP4)
    np.testing.assert_array_equal(decode("MXFP4", *expected.shape, data), expected)

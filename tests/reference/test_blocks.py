"""The decoding of blocks, value by value, against the gguf package and transformers."""

import ctypes as c
import os
import subprocess

import gguf
import numpy as np
import pytest
import torch
from conftest import ROOT
from library import fields
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# In the order of block_type.
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
TYPES += ["MXFP4", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"]


class Weight(c.Structure):
    _fields_ = fields(
        (c.c_char_p, "name"),
        (c.c_int, "type"),
        (c.c_int64, "rows columns"),
        (c.c_void_p, "data"),
        (c.c_size_t, "row_stride column_stride"),
        (c.c_void_p, "exponents"),
    )


@pytest.fixture(scope="module")
def decode(tmp_path_factory):
    """Reads a matrix as back ends do. liblathe.so does not export these functions."""
    path = tmp_path_factory.mktemp("blocks") / "blocks.so"
    sources = ["src/quant/quant.c", "src/quant/unpack.c", "src/plan/weight.c"]
    flags = ["-std=c11", "-D_GNU_SOURCE", "-shared", "-fPIC", "-Iinclude", "-Isrc"]
    subprocess.run(["cc", *flags, *sources, "-o", path, "-lm"], cwd=ROOT, check=True)
    library = c.CDLL(str(path), os.RTLD_LAZY)
    library.weight_row.restype = c.c_void_p

    def run(kind, rows, columns, data, exponents=None):
        matrix = Weight(None, TYPES.index(kind), rows, columns, data.ctypes.data)
        matrix.exponents = None if exponents is None else exponents.ctypes.data
        out, scratch = np.empty((rows, columns), np.float32), c.create_string_buffer(4 * columns)
        for row, values in enumerate(out):
            blocks = c.c_void_p(library.weight_row(c.byref(matrix), c.c_int64(row), scratch))
            library.block_decode(matrix.type, blocks, values.ctypes, c.c_int64(columns))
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


def test_mxfp4_as_safetensors_holds_it(decode):
    codes, exponents = every_mxfp4_byte()
    one_expert = torch.tensor(codes[None]), torch.tensor(exponents[None])
    expected = convert_moe_packed_tensors(*one_expert, dtype=torch.float32)[0].T.numpy()
    np.testing.assert_array_equal(decode("MXFP4", *expected.shape, codes, exponents), expected)

"""llama.cpp's samplers, through ctypes."""

import ctypes as c

import numpy as np
import pytest
from conftest import LIBRARY
from library import fields

TOKEN_DATA = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


class Candidates(c.Structure):
    _fields_ = fields(
        (c.c_void_p, "data"), (c.c_size_t, "size"), (c.c_int64, "selected"), (c.c_bool, "sorted")
    )


class ModelParams(c.Structure):
    _fields_ = fields((c.c_uint64 * 64, "opaque"))  # larger than any release's


class LlamaCpp:
    def __init__(self, library, path):
        self.library = c.CDLL(str(library))
        self.library.llama_backend_init()
        self.library.llama_model_default_params.restype = ModelParams
        defaults = self.library.llama_model_default_params()
        model = self.new("llama_model_load_from_file", bytes(path), defaults)
        self.vocabulary = self.new("llama_model_get_vocab", model)
        # Later releases lost that first integer, as the mangled name of a C++ twin shows.
        self.dry_takes_context = b"llama_sampler_init_dry_testingiff" in library.read_bytes()

    def new(self, name, *arguments):
        function = getattr(self.library, name)
        function.restype = c.c_void_p
        made = function(*arguments)
        assert made, name
        return c.c_void_p(made)

    def apply(self, chain, logits, history=(), among=slice(None)):
        """The logits of the tokens that are left. A link is a sampler's name and arguments."""
        data = np.array([(token, logit, 0) for token, logit in enumerate(logits)], TOKEN_DATA)[
            among
        ]
        left = Candidates(data.ctypes.data, len(data), -1, False)
        for name, *arguments in chain:
            sampler = self.new(f"llama_sampler_init_{name}", *arguments)
            for token in history:
                self.library.llama_sampler_accept(sampler, token)
            self.library.llama_sampler_apply(sampler, c.byref(left))
            self.library.llama_sampler_free(sampler)
        first = (left.data - data.ctypes.data) // TOKEN_DATA.itemsize
        return {int(token): float(logit) for token, logit, _ in data[first : first + left.size]}

    def dry(self, multiplier, base, allowed, window, breakers):
        context = [4096] if self.dry_takes_context else []
        spelled = (c.c_char_p * len(breakers))(*map(str.encode, breakers))
        settings = c.c_float(multiplier), c.c_float(base), allowed, window
        return "dry", self.vocabulary, *context, *settings, spelled, c.c_size_t(len(breakers))


def open_llama_cpp(folder, path):
    """`folder` has its programs, and `path` is a model."""
    name = f"libllama{LIBRARY.suffix}"
    for library in [folder / name, folder.parent / "lib" / name]:
        if library.exists():
            return LlamaCpp(library, path)
    pytest.skip("llama.cpp's library is not beside its programs")

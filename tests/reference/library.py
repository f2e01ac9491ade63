"""liblathe.so through ctypes: models, their logits and their event streams."""

import ctypes as c
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from conftest import LIBRARY
from numpy.typing import NDArray

EVENT_TOKEN, EVENT_EMBEDDING, EVENT_END = 1, 3, 4

Floats = NDArray[np.float32]


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    """Struct fields, from pairs of a type and the names that have it."""
    return [(name, kind) for kind, names in groups for name in names.split()]


class Error(c.Structure):
    _fields_ = fields((c.c_int, "status"), (c.c_char * 512, "message"))


class Options(c.Structure):
    _fields_ = fields(
        (c.c_size_t, "size"),
        (c.c_char_p, "device kv_type chat_template"),
        (c.c_int32, "threads context"),
        (c.c_int64, "kv_tokens"),
        (c.c_int32, "max_running max_waiting"),
        (c.c_void_p, "log log_context"),
        (c.c_char_p, "reply_format"),
        (c.c_int64, "checkpoint_bytes"),
        (c.c_char_p, "draft"),
        (c.c_bool, "no_lookup"),
    )


class Info(c.Structure):
    _fields_ = fields(
        (c.c_char_p, "family device"),
        (c.c_int32, "vocabulary width context threads block_tokens"),
    )


class Request(c.Structure):
    _fields_ = fields(
        (c.c_size_t, "size"),
        (c.POINTER(c.c_int32), "prompt"),
        (c.c_size_t, "prompt_count"),
        (c.c_int32, "max_tokens choices"),
        (c.c_float, "temperature"),
        (c.c_int32, "top_k"),
        (c.c_float, "top_p min_p repeat_penalty"),
        (c.c_int32, "repeat_window"),
        (c.c_float, "presence_penalty frequency_penalty"),
        (c.c_uint64, "seed"),
        (c.c_void_p, "biases"),
        (c.c_size_t, "bias_count"),
        (c.c_void_p, "stops"),
        (c.c_size_t, "stop_count"),
        (c.c_bool, "ignore_stop_tokens no_prefix_reuse logprobs prompt_logprobs"),
        (c.c_int32, "top_logprobs"),
        (c.c_void_p, "notify notify_context"),
        (c.c_char_p, "chat"),
        (c.c_int, "tool_choice"),
        (c.c_char_p, "tool_name"),
        (c.c_bool, "no_parallel_calls"),
        (c.c_int32, "reasoning_budget"),
        (c.c_char_p, "schema regex"),
        (c.c_int64, "cache_owner"),
    )


class Event(c.Structure):
    _fields_ = fields(
        (c.c_int, "kind"),
        (c.c_int32, "choice"),
        (c.c_char_p, "text"),
        (c.c_size_t, "text_length"),
        (c.c_int32, "token"),
        (c.c_float, "logprob"),
        (c.c_void_p, "top"),
        (c.c_int32, "top_count"),
        (c.c_int, "finish"),
        (c.c_char_p, "stop_string"),
        (c.POINTER(c.c_float), "embedding"),
        (c.POINTER(Error), "error"),
        (c.c_int64, "prompt_tokens cached_tokens generated_tokens"),
        (c.c_double, "queue_seconds prompt_seconds generation_seconds"),
        (c.c_int64, "reasoning_tokens"),
        (c.c_int32, "call"),
        (c.c_int64, "drafted_tokens accepted_tokens"),
    )


class LatheError(Exception):
    def __init__(self, error: Error) -> None:
        super().__init__(error.message.decode())
        self.status = error.status


@functools.cache
def library() -> c.CDLL:
    loaded = c.CDLL(str(LIBRARY))
    loaded.lathe_model_describe.restype = c.POINTER(Info)
    loaded.lathe_stream_next.restype = c.POINTER(Event)
    return loaded


def call(name: str, *arguments: object) -> None:
    """Calls a function whose last parameter is the error."""
    error = Error()
    if getattr(library(), name)(*arguments, c.byref(error)):
        raise LatheError(error)


def call_for_array(item: Any, name: str, *arguments: Any) -> Any:
    """Calls a function that allocates its result, and gives a copy: bytes, or a list."""
    array, count = c.POINTER(item)(), c.c_size_t()
    call(name, *arguments, c.byref(array), c.byref(count))
    items = array[: count.value]
    library().lathe_free(array)
    return items


def token_array(tokens: Sequence[int]) -> c.Array[c.c_int32]:
    return (c.c_int32 * len(tokens))(*tokens)


def events(stream: c.c_void_p) -> Iterator[Event]:
    """Reads a stream to its end, and frees it."""
    try:
        while (event := library().lathe_stream_next(stream, -1).contents).kind != EVENT_END:
            yield event
        if event.error:
            raise LatheError(event.error.contents)
    finally:
        library().lathe_stream_free(stream)


class Model:
    """Use it in a `with` block. Further options are the numeric fields of lathe_model_options."""

    def __init__(self, path: Path, device: str = "cpu", threads: int = 1, **options: int) -> None:
        self.handle = c.c_void_p()
        chosen = Options(c.sizeof(Options), device.encode(), threads=threads, **options)
        call("lathe_model_load", os.fsencode(path), c.byref(chosen), c.byref(self.handle))
        self.info: Info = library().lathe_model_describe(self.handle).contents

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        library().lathe_model_free(self.handle)

    def logits(self, tokens: Sequence[int], first: int = 0) -> Floats:
        """[len(tokens) - first, vocabulary]"""
        out = np.empty((len(tokens) - first, self.info.vocabulary), np.float32)
        span = c.c_size_t(len(tokens)), c.c_size_t(first)
        call("lathe_logits", self.handle, token_array(tokens), *span, c.c_void_p(out.ctypes.data))
        return out

    def request(self, prompt: Sequence[int] = (), **settings: float) -> Request:
        """The model's defaults, but for `settings`."""
        request = Request()
        library().lathe_request_init(self.handle, c.byref(request), c.c_size_t(c.sizeof(request)))
        request.prompt, request.prompt_count = token_array(prompt), len(prompt)
        for name, value in settings.items():
            setattr(request, name, value)
        return request

    def start(self, function: str, request: Request) -> Iterator[Event]:
        stream = c.c_void_p()
        call(function, self.handle, c.byref(request), c.byref(stream))
        return events(stream)

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[tuple[int, float]]:
        """Starts at once on `count` sampled tokens, and yields each with its log-probability."""
        request = self.request(prompt, max_tokens=count, temperature=1, seed=1, logprobs=True)
        request.ignore_stop_tokens = request.no_prefix_reuse = True
        stream = self.start("lathe_generate", request)
        return ((event.token, event.logprob) for event in stream if event.kind == EVENT_TOKEN)

    def embed(self, tokens: Sequence[int]) -> Floats:
        stream = self.start("lathe_embed", self.request(tokens))
        (values,) = (e.embedding[: self.info.width] for e in stream if e.kind == EVENT_EMBEDDING)
        return np.array(values, np.float32)


def log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def mean_kl(truth: Floats, other: Floats) -> float:
    """The KL divergence of `other` from `truth`, both logits, averaged over positions."""
    total = 0.0
    for truth_row, other_row in zip(truth, other, strict=True):
        expected = log_softmax(truth_row)
        total += float((np.exp(expected) * (expected - log_softmax(other_row))).sum())
    return total / len(truth)


def relative_error(truth: Floats, other: Floats) -> float:
    """The length of the difference over the length of the truth, at the worst position."""
    return float((np.linalg.norm(other - truth, axis=-1) / np.linalg.norm(truth, axis=-1)).max())

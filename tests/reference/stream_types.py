"""Q1_0 and Q2_0, which the released gguf package cannot decode.

As dequantize_row_q1_0 and dequantize_row_q2_0 in llama.cpp's ggml-quants.c have them."""

import numpy as np

STREAM_TYPES = {"Q1_0": [-1, 1], "Q2_0": [-1, 0, 1, 2]}  # what their codes stand for


def decode_streams(blocks: np.ndarray, kind: str) -> np.ndarray:
    """Each row of `blocks` is an f16 scale and 16 bytes of codes."""
    levels = np.array(STREAM_TYPES[kind], np.float32)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, len(levels) // 2) & (len(levels) - 1)
    return np.asarray(
        blocks[:, :2].copy().view(np.float16) * levels[codes.reshape(len(blocks), -1)]
    )

"""Finding inputs on which no router is torn between two experts.

Routing is a step function: where two experts' logits nearly tie, the rounding of a 16-bit cache may
rightly pick the other, and the output then differs by far more than rounding."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from library import Floats, relative_error
from tiny_models import transformers_logits

CLEAR_MARGIN = 0.004  # about five times what that rounding moves a difference of two logits


def first_near_tie(oracle: Any, tokens: Sequence[int]) -> int | None:
    """The first position at which the last expert chosen barely beats the next."""
    margins = [torch.ones(len(tokens))]
    top_k = torch.topk

    def watch(scores: Any, k: int, dim: int, **options: Any) -> Any:
        if k == scores.shape[-1] or scores.shape[:-1].numel() != len(tokens) or scores.ndim > 2:
            return top_k(scores, k, dim, **options)  # a lone group, or the best within a group
        are_shares = torch.allclose(scores.sum(-1), torch.tensor(1.0))
        best = top_k(scores.log() if are_shares else scores, k + 1).values
        margins.append((best[..., -2] - best[..., -1]).ravel())
        return top_k(scores, k, dim)

    with mock.patch("torch.topk", watch), mock.patch("torch.Tensor.topk", watch):
        transformers_logits(oracle, tokens)
    close = (torch.stack(margins).amin(0) < CLEAR_MARGIN).nonzero()
    return int(close[0]) if len(close) else None


def without_near_ties(oracle: Any, tokens: Sequence[int]) -> list[int]:
    changed = list(tokens)
    while (position := first_near_tie(oracle, changed)) is not None:
        changed[position] -= 1
    return changed


def typical_error(truth: Floats, other: Floats) -> float:
    """The median over positions, which passes over those where a near tie fell the other way."""
    return float(np.median([relative_error(*rows) for rows in zip(truth, other, strict=True)]))

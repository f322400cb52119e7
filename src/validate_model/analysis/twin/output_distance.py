"""Measure the KL divergence, top-1 agreement and loss of models' logits."""

import numpy as np


def kl_and_agreement(source: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Compute the mean KL divergence (nats per token) and the top-1 agreement of two logits."""
    width = min(source.shape[-1], other.shape[-1])
    source, other = _logprobs(source[:, :width]), _logprobs(other[:, :width])
    kl = float((np.exp(source) * (source - other)).sum(axis=-1).mean())
    return max(kl, 0.0), float((source.argmax(-1) == other.argmax(-1)).mean())


def loss_of(logits: np.ndarray, ids: list[int]) -> float:
    """The mean cross-entropy of each next token, in nats."""
    return float(-_logprobs(logits)[np.arange(len(ids) - 1), ids[1:]].mean())


def _logprobs(logits: np.ndarray) -> np.ndarray:
    shifted = np.maximum(logits - logits.max(axis=-1, keepdims=True), -1e4)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def centred(logits: np.ndarray) -> np.ndarray:
    """Subtract each row's median from logits, which changes no prediction."""
    return np.asarray(logits - np.median(logits, axis=-1, keepdims=True))

"""A language model's head on whole logits, in float64 NumPy, with gradients derived by hand."""

import numpy as np
from scipy import special

from policysample import logits
from tests.support import as_float64, inf, normals


def model(batch=(3, 7), width=8, classes=301, seed=0):
    hidden, weights = normals(*batch, width, seed=seed), normals(classes, width, seed=seed + 1)
    tokens = np.random.default_rng(seed).integers(classes, size=batch, dtype=np.int32)
    return hidden, weights, tokens


def masking_bias(tokens, classes=301):
    """It masks whole blocks at the start, and classes here and there, but none of the tokens."""
    bias = normals(classes, seed=5)
    bias[:130], bias[::7] = -inf, -inf
    bias[tokens[tokens >= 130]] = 0.5
    return bias


def as_bitmask(flags):
    padded = np.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % 32)])
    return logits.Bitmask(np.packbits(padded, -1, bitorder="little").view("<u4"))


def flags_of(support, classes):
    """The classes that a bitmask or ids allow."""
    if not isinstance(support, tuple):
        return (np.asarray(support)[..., None] == np.arange(classes)).any(-2)
    words = np.ascontiguousarray(support.words).view(np.uint8)
    return np.unpackbits(words, -1, classes, "little") == 1


def times(probs, x):
    return probs * np.where(probs > 0, x, 0)


class Head:
    def __init__(self, hidden, weights, bias=None, soft_cap=None, temperature=1.0, support=None):
        self.hidden, self.weights = as_float64(hidden), as_float64(weights)
        x = self.hidden @ self.weights.T + (0 if bias is None else as_float64(bias))
        self.temperature = as_float64(temperature)[..., None]
        self.cap_derivative = 1 if soft_cap is None else 1 - np.tanh(x / soft_cap) ** 2
        if soft_cap is not None:
            x = np.where(x > -inf, soft_cap * np.tanh(x / soft_cap), x)
        self.classes = np.arange(x.shape[-1])
        if support is not None:
            x = np.where(flags_of(support, x.shape[-1]), x, -inf)
        self.logits = x / self.temperature
        self.logs = special.log_softmax(self.logits, -1)
        self.probs = np.exp(self.logs)
        self.entropy = -times(self.probs, self.logs).sum(-1)

    def log_prob(self, tokens):
        return np.take_along_axis(self.logs, tokens[..., None], -1)[..., 0]

    def vjp(self, d_logits):
        """The gradients of the hidden states, the weights and the bias."""
        d_products = d_logits / self.temperature * self.cap_derivative
        flat, states = (x.reshape(-1, x.shape[-1]) for x in (d_products, self.hidden))
        return d_products @ self.weights, flat.T @ states, flat.sum(0)

    def gradients(self, tokens, d_log_prob, d_entropy):
        hit = d_log_prob[..., None] * ((tokens[..., None] == self.classes) - self.probs)
        spread = d_entropy[..., None] * times(self.probs, self.logs + self.entropy[..., None])
        return self.vjp(hit - spread)

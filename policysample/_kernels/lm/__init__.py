"""Kernels for language models: tiles of the logits, ranking and packed sequences."""

"""Optimizers, with PyTorch's keywords, defaults and arithmetic."""

from claret.session.training.optimizers.standard import SGD, Adam, AdamW, Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

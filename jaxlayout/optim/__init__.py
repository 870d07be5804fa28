"""Optimizer state layouts, the optax wrapper and accumulated gradients."""

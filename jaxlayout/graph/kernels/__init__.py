"""Kernels as entries of the rule table: Pallas calls and cuDNN attention are read, and ``kernel`` declares the rest."""

from jaxlayout.graph.kernels import cudnn, declared, pallas

__all__ = ["cudnn", "declared", "pallas"]

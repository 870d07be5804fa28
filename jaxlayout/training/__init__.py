"""Choosing a whole training set-up: ``plan_training``."""

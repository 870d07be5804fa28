"""Choosing every layout of a step."""

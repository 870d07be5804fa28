"""Traced programs: one walker and one table of dimension rules."""

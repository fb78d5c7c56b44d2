"""Numba building blocks, below both engines and the returns."""

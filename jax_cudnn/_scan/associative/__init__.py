"""Reads `jax.lax.associative_scan` from the slices, operators and pads that it leaves behind."""

"""Turns a cell that is stated in JAX into code for the GPU. It knows no cell by name."""

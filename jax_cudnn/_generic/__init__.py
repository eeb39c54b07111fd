"""Kernels for any scan whose sequences are independent, written from the step's own operations.

A thread runs a small state's whole step, and a block runs a deep cell's.
"""

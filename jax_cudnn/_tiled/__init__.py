"""Scans whose units are independent, and each hold a few numbers or rows of numbers.

Their kernels move operands through tiles in shared memory, and keep no step's state.
"""

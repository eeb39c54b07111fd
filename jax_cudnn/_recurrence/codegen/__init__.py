"""Writes a cell as C++."""

"""Restates a loop and the work around it as one scan, so that the tiled kernels can take it all."""

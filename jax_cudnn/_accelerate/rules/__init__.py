"""One module for each kind of equation that `accelerate` rewrites or reports."""

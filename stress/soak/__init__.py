"""Long runs, many kernels and many processes. `python -m stress.soak` runs them."""

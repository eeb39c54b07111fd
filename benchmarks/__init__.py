"""Speed beside the peers. Run `python -m benchmarks --help`."""

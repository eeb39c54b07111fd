"""What `implementation=None` takes: the costs, the thresholds, and the rules that read them."""

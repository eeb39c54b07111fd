"""The sizes at which `implementation=None` changes its mind.

They were fitted on an H100, by `python -m benchmarks --suites defaults`. Each operation's
`ranking.py` holds the rules that read them.
"""

# RNNs
FEWEST_STEPS = 4
FEWEST_CUDNN_STEPS, LEAST_CUDNN_WORK = 8, 2**32
MANY_WIDE_SEQUENCES, FEWEST_STEPS_IN_WAVES = 1024, 16
MOST_CUDNN_STEPS = 16384
LEAST_LOOPED_WORK = 2**26

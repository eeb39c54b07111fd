"""The sizes at which `implementation=None` changes its mind.

`Gpu` holds round figures. `Scan` was fitted with `python -m benchmarks --suites loops --only
fitting`, and the others on an H100 with `--suites defaults --seed 0 --candidates`.
The modules beside this one hold the rules that read them.
"""


class Fused:
    # Below this, loading the weights takes longer than XLA's unrolled steps. A plain cell's steps
    # are cheaper still, and each member loads weights of its own.
    FEWEST_STEPS, FEWEST_CHEAP_STEPS = 4, 8
    # Past these, the sequences run in waves that each load the weights. They earn that back with a
    # step for every so many units.
    WAVES = 256, 1024  # the hidden size, and the sequences
    WAVES_IN_FLOAT32_TRAINING = 128, 256
    UNITS_PER_STEP_IN_WAVES = 32
    # A block has room for 32 units. Once the GPU is full, far fewer leave most of it idle.
    LEAST_HIDDEN_WHEN_FULL, FULL_SEQUENCES = 8, 16384
    # Each set of weights has a block to itself, however few sequences it has.
    MANY_NETWORKS = 264
    # A wide layer multiplies 8 sequences at a time, so XLA's matmuls catch up as a step's work,
    # sequences * hidden², grows.
    LEAST_WIDE_HIDDEN, FEWEST_WIDE_STEPS, MOST_WIDE_WORK = 513, 8, 2**30


class Gradients:
    # Our kernel takes a matrix's gradient from these sizes on.
    FEWEST_ROWS, FEWEST_GATES = 2048, 192
    # In 16 bits it gains only where memory bounds it: with narrow factors, and many gates' values.
    MOST_16_BIT_WIDTH, FEWEST_16_BIT_VALUES = 256, 2**25
    # In microseconds: a block's start and end, each of its slabs, and each column of a slab.
    START, SLAB, COLUMN = 6, 0.55, 0.0023
    MOST_SHARED_VALUES = 2**23  # of all the splits' shares
    # From this many units over all rows, it pays to move fewer bytes at the cost of more launches.
    MANY_UNITS = 2**22
    MOST_SHARING_WIDTH = 512  # Past it, arithmetic bounds the gradients, and not memory.


class Exact:
    # These also judge a layer with many sets of weights, whatever its matmuls.
    # A step of XLA's loop takes this long for each stage, and once more.
    XLA_STAGE_MICROSECONDS = 4
    # It also reads the weights, and multiplies and adds, at these many a microsecond.
    XLA_READING_RATE, XLA_RATE, XLA_RATE_AT_HIGHEST = 5e5, 1e8, 1.5e7
    # Ours may take this many times as long. In training XLA also finds the weights' gradient.
    ALLOWANCE, TRAINING_ALLOWANCE = 1.15, 1.5


class CudnnRnn:
    # It costs more to start than XLA, and earns that back over many steps or much work, which is
    # steps * sequences * hidden².
    FEWEST_STEPS, FEWEST_TRAINING_STEPS, LEAST_WORK = 8, 16, 2**32
    # Beyond these it has no graph to replay, and launches bound all but the largest steps.
    MOST_GRAPH_STEPS, MOST_GRAPH_BYTES, LEAST_STEP_WORK = 16384, 3 << 29, 2**28
    VALUES_PER_UNIT = 16  # in the arena, at each step
    MOST_PARAMETERS = 2**30
    # Its standard algorithm wins on wide layers.
    LEAST_HIDDEN = 257
    # In float32 and float64 it trains faster only by overlapping layers or directions.
    LEAST_HIDDEN_TO_OVERLAP, FEWEST_STEPS_TO_OVERLAP, MOST_SEQUENCES_TO_OVERLAP = 512, 32, 256
    LEAST_HIDDEN_FOR_XLA_INFERENCE = 1024  # of one such layer


class Loop:
    # What it saves is a matrix's gradient at every step. In float32 and float64 a large batch makes
    # that matmul as efficient as the loop's single one.
    FEWEST_STEPS = 32
    LEAST_WIDE_HIDDEN, FEWEST_WIDE_STEPS = 512, 4
    MOST_SEQUENCES_ABOVE_16_BITS = 512


class Gpu:
    # These are an H100's, as XLA's programs reach them. A loop's counter and test cost each turn.
    LAUNCH_MICROSECONDS, ITERATION_MICROSECONDS = 2.5, 4
    CONVOLUTION_MICROSECONDS = 15  # The host takes this long over a call of cuDNN.
    BRANCH_MICROSECONDS = 10  # The host must wait for a condition's value.
    BYTES_A_MICROSECOND = 2.5e6
    # Multiply-adds a microsecond: without tensor cores, and on them times the bytes of an operand.
    PLAIN_PRODUCTS, TENSOR_CORE_BYTES = 2e7, 6e8
    # What a unit's step takes besides its arithmetic, and what a function such as `exp` takes.
    STEP_INSTRUCTIONS, FUNCTION_INSTRUCTIONS = 4, 10


class Scan:
    # The promise is 1.15 times the time, and the ratio of two estimates can be twice too low. A
    # call also takes the host longer to launch than XLA's own kernels, which no estimate counts.
    MOST_TIME, LEAST_GAIN_MICROSECONDS = 0.55, 25
    # XLA fuses some levels of an associative scan, and launches the rest as one graph. So it takes
    # only this part of its estimate, and our launches cost the host this much more in each mode.
    MOST_TIME_OF_TREE = 0.7  # That part is at most 1.5 times too high.
    TREE_SHARE, TREE_GAIN_MICROSECONDS, TREE_GAIN_IN_TRAINING = 0.35, 50, 150
    # The promise is 1.5 times the scratch memory plus 256 MiB.
    MOST_GROWTH, SPARE_BYTES = 1.35, 176 << 20
    SEGMENT_BYTES = 80 << 20  # In inference, a segment of this size already hides its launches.
    # All of a program's loops hold their residuals at once, so each has only a little to spare.
    SPARE_RESIDUAL_BYTES, MOST_SMALL_BYTES = 256 << 10, 64 << 10
    MOST_UNREAD_BYTES = 16 << 20  # of results, before a loop is decided again without them
    # Past both, a pointwise loop fills the GPU, and its time is that of the states that it keeps.
    MANY_UNITS, MANY_STATES = 8191, 2**25
    # A rescheduled loop makes the launches of XLA's own, less some, so both estimates err alike.
    MOST_TIME_RESCHEDULED = 0.93
    MOST_TIME_DEEP = 0.8  # XLA's small matmuls take about twice their estimate, and ours don't.
    WHOLE_STEP_GAIN_MICROSECONDS = 100  # Less isn't worth the seconds that it takes to compile.
    MOST_UNROLL, MOST_UNROLLED = 8, 500  # steps and operations in a turn
    LARGE_STEP_BYTES = 4 << 20  # of its results, whose copy then costs more than unrolling gains
    # Cells run as a stack only within these: their steps, and each one's units over all sequences.
    FEWEST_STACKED_STEPS, MOST_STACKED_UNITS = 48, 2**15
    ATTEMPTS = 3  # to find a segment that is short enough


class Conv:
    # Under both of these the host bounds a step, and XLA's calls cost it less than ours. Work is
    # products * the bytes of a value.
    LEAST_POSITIONS, LEAST_WORK = 2**15, 2**29
    CHANNEL_MULTIPLE = 8  # without it, cuDNN has only slow engines for groups, dilation and 3-D
    LEAST_EXAMPLE_POSITIONS = 1024  # from here XLA's per-example weight gradient is slow


class Depthwise:
    # The kernels won on every problem that was timed, and these are the edges of those problems.
    # Past them a convolution is close to a dense one, or too small to be worth a compilation.
    FEWEST_CHANNELS, MOST_MULTIPLIER = 3, 16
    FEWEST_VALUES = 2**16  # in the result


class Ctc:
    FEWEST_FRAMES = 16
    # A sequence has a block to itself, which few labels can't fill and many take in turns.
    MANY_SEQUENCES, FEWEST_LABELS_OF_MANY = 4096, 8
    FEW_SEQUENCES, MOST_LABELS_OF_FEW = 128, 640
    MOST_LABELS_IN_INFERENCE = 255  # the kernels find the gradient whether it is wanted or not

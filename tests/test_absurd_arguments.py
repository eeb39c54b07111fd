"""Sizes that would abort or stall the process get a quick answer, or an error with the limit."""

import json
import sys

import pytest

from tests.checks import run_python

CALLS = {
    "jc.init_weights(key, 'lstm', 4, 2**31)": "hidden_size must be at most 2,147,483,647",
    "jc.init_weights(key, 'lstm', 4, 2**30)": "hidden_size and num_layers would make an array",
    "jc.init_weights(key, 'gru', 2**63, 4)": "input_size must be at most",
    "jc.init_weights(key, 'rnn', 4, 4, num_layers=10**9)": "num_layers must be at most 4,096",
    "jc.init_state(jc.init_weights(key, 'rnn', 4, 4), (2**31, 2**31))": "batch_shape would make",
    "jc.interop.from_flat(x.ravel(), 'gru', 4, 4, num_layers=10**9)": "num_layers must be at most",
    "jc.interop.from_flat(x.ravel(), 'gru', 4, 4, num_layers=4096)": "flat must have shape",
    "jc.conv(x, w, padding=2**31)": "padding must be at most 2,147,483,647",
    "jc.conv(x, w, padding=-(2**70))": "padding must be at least",
    "jc.conv(x, w, padding=2**30)": "padding may span at most 2,147,483,647",
    "jc.conv(x, w, padding=2**29)": "the limit is 1,099,511,627,776 elements",
    "jc.conv(x, w, stride=2**31)": "stride must be at most 2,147,483,647",
    "jc.conv(x, w, stride=2**31 - 1)": "(2, 1, 1, 4)",
    "jc.conv(x, w, dilation=2**30)": "dilation and padding may span at most",
    "jc.conv(x, w, dilation=2**20, padding='VALID')": "(2, 0, 0, 4)",
    "jc.conv_transpose(x, w, stride=2**31 - 1)": "stride, dilation and padding may span at most",
    "jc.conv_transpose(x, w, stride=2**24)": "the limit is",
    "jc.conv_transpose(x, w, output_padding=2**31)": "output_padding must be at most",
    "jc.lax.conv_general_dilated(x, w.T, (2**31, 1), 'SAME', None, None, nhwc)": "may span at most",
    "jc.lax.conv_general_dilated(x, w.T, (1, 1), [(2**31, 0)] * 2, None, None, nhwc)": "may span",
    "jc.lax.conv_transpose(x, w, (2**31, 1), 'SAME')": "may span at most",
    "jc.local_response_norm(np.ones((2, 30_000), 'f'), 20_000)": "(2, 30000)",
    "jc.local_response_norm(x, 2**40)": "(2, 6, 6, 4)",
}

PROGRAM = """
import json, resource, signal, sys, jax, numpy as np, jax_cudnn as jc
key, x, w = jax.random.key(0), np.ones((2, 6, 6, 4), "f"), np.ones((3, 3, 4, 4), "f")
nhwc = "NHWC", "OIHW", "NHWC"
resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
for call in json.loads(sys.argv[1]):
    signal.alarm(60)
    try:
        print(np.asarray(eval(call)).shape)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
def test_under_a_cap_on_memory_and_time():
    answers = run_python("-c", PROGRAM, json.dumps(list(CALLS)), JAX_PLATFORMS="cpu").splitlines()
    for (call, expected), answer in zip(CALLS.items(), answers, strict=True):
        assert expected in answer, call

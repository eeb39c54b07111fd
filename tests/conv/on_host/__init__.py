"""Stands in for the depthwise handlers with the kernels themselves, compiled for the CPU."""

import contextlib
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jax_cudnn
from jax_cudnn import _extension
from tests import stand_in

_HERE = Path(__file__).parent


@contextlib.contextmanager
def installed():
    jax.clear_caches()  # of programs on the plain stand-in
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in.installed(),
        mock.patch.object(stand_in, "_depthwise_pass", functools.partial(_call, folder)),
    ):
        yield
    jax.clear_caches()


@functools.cache
def _compiled(folder, source):
    path = tempfile.mkdtemp(dir=folder) + "/pass"
    command = ["c++", "-std=c++20", "-pthread", *os.environ.get("CXXFLAGS", "").split()]
    command += [f"-I{each}" for each in (_HERE, Path(jax_cudnn.__file__).parent / "kernels")]
    command += ["-include", "cuda.h", "-xc++", "-", "-o", path]
    subprocess.run(command, input=source + '#include "main.cc"\n', text=True, check=True)
    return path


def _call(folder, types, x, y, operands, attributes):
    source = _extension.load().depthwise.sources(attributes)[0]
    crews = 1 + (x.size + y.size) % 19  # any number must do

    def run(*operands):
        command = [_compiled(folder, source), *map(str, (*x.shape[:3], *y.shape[1:3], crews))]
        given = b"".join(np.asarray(each).tobytes() for each in operands)
        written = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout
        parts = np.split(np.frombuffer(written, x.dtype), [types[0].size])
        return [part.reshape(like.shape) for part, like in zip(parts, types, strict=False)]

    return jax.pure_callback(run, types, *operands)

"""The disk cache of compiled kernels. Whatever happens to it costs at most a compilation."""

import concurrent.futures
import os
import stat

import pytest

from jax_cudnn import _extension
from tests.checks import run_python

pytestmark = pytest.mark.skipif(
    _extension.why_unavailable() is not None, reason="the extension is not installed"
)

SOURCE = '#include "value.h"\nextern "C" __global__ void Kernel(int* to) { *to = kValue + %d; }'


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "not" / "yet made"
    _extension.configure_compiler(_extension.load())


def compiles(folder, n=0, *, value=1, architecture="sm_90", most_bytes=1 << 20):
    """Whether a process that had just started would run NVRTC."""
    jit = _extension.load().jit
    jit.configure({"value.h": f"constexpr int kValue = {value};"}, folder, most_bytes)
    before = jit.compilations()
    assert jit.compile(SOURCE % n, architecture).startswith(b"\x7fELF")
    return jit.compilations() > before


def test_all_that_shapes_the_binary_is_in_the_key(folder):
    variants = [{}, {"n": 1}, {"value": 2}, {"architecture": "sm_100"}]
    assert all(compiles(folder, **each) for each in variants)
    assert not any(compiles(folder, **each) for each in variants)


def test_it_is_private(folder):
    compiles(folder)
    (file,) = folder.iterdir()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder, file)] == [0o700, 0o600]


def swap_with_another_entry(file):
    compiles(file.parent, n=1)
    next(each for each in file.parent.iterdir() if each != file).replace(file)


def make_a_pipe(file):
    file.unlink()
    os.mkfifo(file)


DAMAGE = {
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "one byte": lambda file: file.write_bytes(file.read_bytes()[:-1] + b"?"),
    "swapped": swap_with_another_entry,
    "a pipe": make_a_pipe,
    "open to others": lambda file: file.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles(folder)
    damage(*folder.iterdir())
    assert compiles(folder) and not compiles(folder)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root gives files away")
def test_another_user_s_entry_is_not_run(folder):
    compiles(folder)
    os.chown(*folder.iterdir(), 12345, -1)
    assert compiles(folder)


def test_a_folder_that_can_t_be_written_keeps_nothing(folder, tmp_path):
    (tmp_path / "file").touch()
    for each in ("", tmp_path / "file", tmp_path / "file" / "below", "/proc/self"):
        assert compiles(each) and compiles(each)


def test_a_full_disk_leaves_no_trace(folder):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        has_compiled = compiles(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert has_compiled and not list(folder.iterdir())


def test_the_entries_used_longest_ago_go_and_no_other_file(folder):
    compiles(folder)
    (first,) = folder.iterdir()
    most = {"most_bytes": first.stat().st_size * 5 // 2}
    compiles(folder, 1, **most)
    (folder / "notes").write_bytes(bytes(1 << 20))
    for each in folder.iterdir():
        os.utime(each, (0, each != first))
    assert not compiles(folder, 0, **most) and compiles(folder, 2, **most)
    assert [compiles(folder, n, **most) for n in (0, 2, 1)] == [False, False, True]
    assert (folder / "notes").exists() and len(list(folder.iterdir())) == 3


def test_processes_and_threads_fill_it_at_once(folder):
    program = """
import concurrent.futures, jax_cudnn
jit = jax_cudnn._extension.load().jit
sources = [f"__global__ void Kernel{n % 6}() {{}}" for n in range(24)]
cubins = list(concurrent.futures.ThreadPoolExecutor(8).map(jit.compile, sources, ["sm_90"] * 24))
assert len(set(cubins)) == 6 and jit.compilations() <= 6
print(jit.compilations())
"""

    def run(_=None):
        return int(run_python("-c", program, JAX_CUDNN_CACHE_DIR=str(folder)))

    assert sum(concurrent.futures.ThreadPoolExecutor().map(run, range(3))) >= 6
    assert len(list(folder.iterdir())) == 6 and run() == 0


def test_no_header_comes_from_the_working_directory(monkeypatch, tmp_path):
    (tmp_path / "stray.h").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="could not open source file"):
        _extension.load().jit.compile('#include "stray.h"', "sm_90")


def test_compiling_leaves_the_stack_limit_alone():
    program = """
import contextlib, resource, jax_cudnn
before = resource.getrlimit(resource.RLIMIT_STACK)
with contextlib.suppress(RuntimeError):
    jax_cudnn._extension.load().jit.compile('#include "absent.h"', "sm_90")
assert resource.getrlimit(resource.RLIMIT_STACK) == before
"""
    run_python("-c", program)


def test_the_environment_names_the_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_CUDNN_CACHE_DIR", raising=False)
    assert _extension.cache_folder() == str(tmp_path / "jax_cudnn")
    for given, meant in (("", ""), ("~/kernels", os.path.expanduser("~/kernels"))):
        monkeypatch.setenv("JAX_CUDNN_CACHE_DIR", given)
        assert _extension.cache_folder() == meant


def test_a_user_with_no_home_has_no_cache(monkeypatch):
    for name in ("JAX_CUDNN_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # as it does for such a user
    assert _extension.cache_folder() == ""

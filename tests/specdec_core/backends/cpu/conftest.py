"""Every build of the kernels. A compile error fails; only a missing tool or a missing instruction skips."""

import ctypes
import functools
import platform
import shutil

import pytest

from specdec_core.backends.cpu import library
from specdec_core.backends.hardware import processor_features
from tests.specdec_core.backends.cpu import emulated

AVX2, AVX512 = "avx2 fma f16c", "avx2 fma f16c avx512f avx512bw avx512dq avx512vl"
# name: (compiler, the x86 features that it may use, or Arm's -march, and the instruction set that results)
BUILDS = {
    "portable": ("gcc", "", "portable"),
    "avx2": ("gcc", AVX2, "AVX2"),
    "avx2-vnni": ("gcc", f"{AVX2} avx_vnni", "AVX2 VNNI"),
    "avx512": ("gcc", AVX512, "AVX-512"),
    "avx512-vnni": ("gcc", f"{AVX512} avx512_vnni", "AVX-512 VNNI"),
    "gcc11-avx2": ("gcc-11", AVX2, "AVX2"),
    "gcc11-avx512-bf16": ("gcc-11", f"{AVX512} avx512_vnni avx512_bf16", "AVX-512 VNNI"),
    "clang-avx2": ("clang", AVX2, "AVX2"),
    "clang-avx512-bf16": ("clang", f"{AVX512} avx512_vnni avx512_bf16", "AVX-512 VNNI"),
    "neon": ("aarch64-linux-gnu-gcc", "armv8-a", "NEON"),
    "clang-neon-dotprod": ("clang --target=aarch64-linux-gnu", "armv8.2-a+dotprod", "NEON dotprod"),
}


def _need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="session")
def arm_program(tmp_path_factory):
    return functools.cache(lambda *compiler: emulated.build(compiler, tmp_path_factory.mktemp("arm")))


@pytest.fixture
def own_kernels():
    _need("cc")
    assert library.is_available()


@pytest.fixture(params=["own", *(pytest.param(name, marks=pytest.mark.slow) for name in BUILDS)])
def kernels(request, monkeypatch, tmp_path, arm_program):
    """Runs the test once with each build in the library's place."""
    if request.param == "own":
        yield request.getfixturevalue("own_kernels")
        return
    command, features, instruction_set = BUILDS[request.param]
    compiler = command.split()
    _need(compiler[0])
    if instruction_set.startswith("NEON"):
        _need("qemu-aarch64", "aarch64-linux-gnu-gcc")
        with emulated.running(arm_program(*compiler, f"-march={features}"), tmp_path) as emulator:
            assert emulator.instruction_set == instruction_set
            monkeypatch.setattr(library, "address", emulator.address)
            monkeypatch.setattr(library, "call", emulator.call)
            yield
        return
    if platform.machine() != "x86_64":
        pytest.skip("this is not an x86 machine")
    path = library.build([*compiler, *(f"-m{feature.replace('_', '')}" for feature in features.split())])
    if missing := set(features.split()) - set(processor_features().split()):
        pytest.skip(f"it compiles, but this processor has no {', '.join(sorted(missing))}")
    monkeypatch.setattr(library, "load", functools.cache(lambda: ctypes.CDLL(str(path))))
    library.load().instruction_set.restype = ctypes.c_char_p
    assert library.load().instruction_set().decode() == instruction_set
    yield

"""The C kernels without Python, against plain C: from both compilers, and on emulated CPUs."""

import functools
import platform
import subprocess
import sys
import tomllib

import pytest

from mtmd.kernels.selection import list_instruction_sets
from tests.support import ROOT, needs_native, needs_programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the compilers and emulators are Linux's")
[EXTENSION] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
ARM_GCC, ARM_CLANG = "aarch64-linux-gnu-gcc -static", "clang --target=aarch64-linux-gnu -static"
needs_arm = needs_programs("aarch64-linux-gnu-gcc", "qemu-aarch64", "clang")


@pytest.fixture(scope="module")
def check_kernels(tmp_path_factory):
    """Build tools/check_kernels.c with a compiler, run it, and return the sets that passed."""

    @functools.cache
    def build_program(compiler):
        program = tmp_path_factory.mktemp("check") / "check"
        sources = [name for name in EXTENSION["sources"] if not name.endswith("module.c")]
        flags = *EXTENSION["extra-compile-args"], *compiler.split()[1:], "-Wall", "-Werror"
        command = [compiler.split()[0], *flags, "tests/tools/check_kernels.c", *sources, "-lm", "-o", program]
        subprocess.run(command, cwd=ROOT, check=True)
        return program

    def run_program(compiler, *emulator):
        return subprocess.check_output([*emulator, build_program(compiler)], text=True).split()

    return run_program


@pytest.mark.slow
@needs_arm
@pytest.mark.parametrize(
    ("compiler", "cpu", "expected"),
    [
        (ARM_GCC, "cortex-a53", ["neon"]),
        (ARM_GCC, "neoverse-n1", ["neon", "neon_dotprod"]),
        (ARM_GCC, "max", ["neon", "neon_dotprod", "neon_i8mm"]),
        (ARM_CLANG, "max", ["neon", "neon_dotprod", "neon_i8mm"]),
    ],
)
def test_arm(check_kernels, compiler, cpu, expected):
    assert check_kernels(compiler, "qemu-aarch64", "-cpu", cpu) == expected


@pytest.mark.slow
@needs_native
@needs_programs("gcc", "clang")
@pytest.mark.parametrize("compiler", ["clang", "gcc -O1 -fsanitize=address,undefined -fno-sanitize-recover"])
def test_host_cpu_without_openmp(check_kernels, compiler, monkeypatch):
    monkeypatch.delenv("MTMD_MAX_ISA", raising=False)
    assert check_kernels(compiler) == [isa.name for isa in list_instruction_sets()]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="this is not x86")
@needs_programs("clang", "qemu-x86_64")
@pytest.mark.parametrize(("cpu", "expected"), [("IvyBridge", []), ("Haswell", ["avx2"])])
def test_older_x86(check_kernels, cpu, expected):
    assert check_kernels("clang", "qemu-x86_64", "-cpu", cpu) == expected


def test_the_package_lists_every_c_file():
    files = {str(path.relative_to(ROOT)) for path in (ROOT / "mtmd/kernels/c").rglob("*.[ch]")}
    assert files == {*EXTENSION["sources"], *EXTENSION["depends"]}

"""What an install gives, outside the checkout. These tests fetch setuptools."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from mtmd.kernels.selection import choose_kernels
from tests.support import GOLDEN, ROOT, WIDE, needs_programs

pytestmark = [pytest.mark.hub, pytest.mark.slow]
CHECK = f"""
import sys, numpy, pathlib, mtmd, mtmd.preprocess, mtmd.projectors
home = pathlib.Path(sys.argv[1], "mtmd")
assert all(home in pathlib.Path(m.__file__).parents for m in (mtmd, mtmd.preprocess, mtmd.projectors))
assert (home / "py.typed").exists()
encoder = mtmd.load(sys.argv[2], device="cpu")
expected = numpy.load({str(GOLDEN / "wide.npy")!r})
error = numpy.asarray(encoder.encode({str(WIDE)!r})) - expected
assert numpy.linalg.norm(error) < 0.02 * numpy.linalg.norm(expected)
print(encoder.kernels)
"""


def run(*command, cwd, **environment):
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=leftovers)


def kernels_after_install(requirement, folder, model, **environment):
    site = folder / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site,
        requirement,
        cwd=folder,
        **environment,
    )
    (folder / "preprocess.py").write_text("raise SystemExit('a file of the user was imported')")
    # -S keeps an editable install of the checkout from filling in what the package lacks.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if "site-packages" in entry)])
    return run(sys.executable, "-S", "-c", CHECK, site, model, cwd=folder, PYTHONPATH=path).strip()


def test_a_wheel_built_from_the_sdist(source, tmp_path, tiny_gguf):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)
    [wheel] = tmp_path.glob("*.whl")
    here = choose_kernels("auto", "auto", torch.device("cpu")).name
    assert kernels_after_install(wheel, tmp_path, tiny_gguf, CC="false") == here


@needs_programs("clang")
def test_clang_builds_the_kernels(source, tmp_path, tiny_gguf):
    here = choose_kernels("auto", "auto", torch.device("cpu")).name
    assert kernels_after_install(source, tmp_path, tiny_gguf, CC="clang") == here


def test_a_git_url_with_no_compiler(source, tmp_path, tiny_gguf):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test", cwd=source
    )
    assert (
        kernels_after_install(f"git+{source.as_uri()}", tmp_path, tiny_gguf, CC="no-such-compiler") == "torch"
    )

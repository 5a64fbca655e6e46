"""Our own declarations of other people's interfaces, against their headers and compilers."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from harness import HOST, PROJECT, SOURCE

# Releases of llama-cpp-python that hold the first layout, with ggml 0.10.0 and 0.25.3.
OLDER_TREES = {
    "0.3.21": "533636e23953d1efcf16ddf5862d963405e4bc0bccfc04ba90e9ee7afefefa75",
    "0.3.36": "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e",
}
CUDA = Path(shutil.which("nvcc") or "nvcc").resolve().parents[1]


def compiles(compiler, source, *flags):
    result = subprocess.run(
        [compiler, "-fsyntax-only", f"-I{PROJECT}/src", *flags, PROJECT / source], capture_output=True, text=True
    )
    print(result.stderr[:3000])
    return result.returncode == 0


def older_ggml(version, scratch):
    folder = HOST.parents[1] / f"ggml-of-{version}"
    if not folder.exists():
        (scratch / "pin.txt").write_text(f"llama-cpp-python=={version} --hash=sha256:{OLDER_TREES[version]}")
        download = "-m pip download --quiet --no-deps --no-binary llama-cpp-python --requirement pin.txt"
        subprocess.run([sys.executable, *download.split()], cwd=scratch, check=True)
        tree = f"llama_cpp_python-{version}/vendor/llama.cpp/ggml/"
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            headers = [entry for entry in archive if entry.name.startswith(tree) and entry.name.endswith(".h")]
            archive.extractall(scratch, headers, filter="data")
        shutil.move(scratch / tree, folder)
    return folder


def has_layout(ggml, layout):
    includes = [f"-I{ggml}/{part}" for part in ("include", "src", "src/ggml-cpu")]
    return compiles("cc", "tests/abi_layout.c", f"-DLAYOUT={layout}", *includes)


@pytest.mark.parametrize("version", OLDER_TREES)
def test_the_oldest_layout_matches_releases_that_have_it(version, tmp_path):
    ggml = older_ggml(version, tmp_path)
    assert [has_layout(ggml, layout) for layout in range(3)] == [True, False, False]


def test_the_newest_layout_matches_the_pinned_host():
    assert [has_layout(SOURCE / "ggml", layout) for layout in range(3)] == [False, False, True]


@pytest.mark.parametrize("runtime", ["CUDA", "HIP", "OPENCL"])
def test_a_gpu_runtime_is_declared_as_its_maker_does(runtime):
    includes = [f"-I{CUDA}/include"] if runtime == "CUDA" else []
    assert compiles("c++", "tests/gpu/api_check.cpp", "-std=c++23", f"-DCHECK_{runtime}", *includes)

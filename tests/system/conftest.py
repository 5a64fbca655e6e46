"""Tests that need more than the pinned host: Debian packages that .ci/run installs, and micromamba."""

import subprocess

import pytest
from harness import HOST


@pytest.fixture(scope="session")
def b9222():
    """The programs of conda-forge's llama.cpp, which has Vulkan."""
    prefix = HOST.parents[1] / "llama.cpp-b9222"
    if not (prefix / "bin/llama-server").exists():
        subprocess.run(["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge", "llama.cpp=9222"], check=True)
    return prefix / "bin"

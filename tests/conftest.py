import sys

import pytest
from harness import SOURCE, document, run

sys.path.insert(0, str(SOURCE / "gguf-py"))


@pytest.fixture(scope="session")
def texts():
    """Four unlike texts, as tokens of the real model."""
    from llama import Context

    names = ["docs/build.md", "CONTRIBUTING.md", "grammars/README.md", "ggml/src/ggml-alloc.c"]
    with Context(cells=256) as context:
        return [context.tokenize(document(name)) for name in names]


@pytest.fixture(scope="session")
def architectures(tmp_path_factory):
    """A random model of every architecture that llama.cpp can write."""
    folder = tmp_path_factory.mktemp("architectures")
    run("-s 1 -o", folder, program="test-llama-archs")
    yield folder
    for model in folder.iterdir():
        model.unlink()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    import models

    return models.llama(tmp_path_factory.mktemp("tiny") / "tiny.gguf")

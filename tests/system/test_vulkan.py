"""The staged route on llama.cpp b9222, with Mesa's software device. It is slow, so the model is small and random."""

import json
import re

import models
import pytest
from harness import Server, largest_move, reports, run

VULKAN = {"GGML_VK_VISIBLE_DEVICES": 0}
PROMPT = [5 + (i * i + i // 40) % 199 for i in range(500)]
TURBO4 = "-ctk turbo4 -ctv turbo4"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.llama(tmp_path_factory.mktemp("vulkan") / "model.gguf", layers=3, width=128, hidden=64)


def story(b9222, model, folder, flags, variables):
    """The next token after a prompt, a decode, a shift and a restore, and the server's log."""
    flags += " -c 1024 -np 1 -ub 64 --cache-reuse 32 -lv 4 --slot-save-path"
    with Server(flags, folder, model=model, server=b9222 / "llama-server", env=variables) as server:
        steps = [server.top(PROMPT), server.top(PROMPT + [7])]
        server.call("/slots/0?action=save", {"filename": "slot"})
        steps.append(server.top(PROMPT[:20] + PROMPT[120:] + [7, 8]))
        server.call("/slots/0?action=restore", {"filename": "slot"})
        steps.append(server.top(PROMPT + [7, 9]))
        assert [evaluated for _, evaluated in steps] == [500, 1, 1, 1]
        return [best for best, _ in steps], server.log


@pytest.fixture(scope="module")
def stock(b9222, model, tmp_path_factory):
    steps, _ = story(b9222, model, tmp_path_factory.mktemp("slots"), "-ctk f16 -fa on -ngl 99", VULKAN)
    return steps


@pytest.mark.parametrize(
    "engine, layers, hosts", [("cpu", 99, ["Vulkan0"]), ("opencl", 99, ["Vulkan0"]), ("cpu", 3, ["CPU", "Vulkan0"])]
)
def test_prefill_decode_shift_and_restore_match_stock(b9222, model, stock, tmp_path, engine, layers, hosts):
    steps, log = story(b9222, model, tmp_path, f"{TURBO4} -ngl {layers}", VULKAN | {"TURBOQUANT_ENGINE": engine})
    assert sorted(report.host for report in reports(log)) == hosts
    assert (reports(log)[-1].engine == "opencl") == (engine == "opencl")
    assert re.search(r"Vulkan0 model buffer size = +(?!0\.00)", log)
    assert max(map(largest_move, stock, steps)) < 0.5


def test_with_no_gpu_engine_the_launcher_stops(b9222, model):
    assert "TURBOQUANT_ENGINE=cpu" in run(b9222 / "llama-server", "-m", model, env=VULKAN, status=2).stderr


@pytest.mark.parametrize("on_vulkan", [False, True])
def test_tq_weights_run_on_opencl(b9222, model, tmp_path, on_vulkan):
    run("quantize", model, tmp_path / "tq.gguf", "TQ3_1S")

    def next_token(engine, variables):
        variables = variables | {"TURBOQUANT_ENGINE": engine, "XDG_CACHE_HOME": tmp_path}
        with Server("-c 256 -lv 4", model=tmp_path / "tq.gguf", server=b9222 / "llama-server", env=variables) as server:
            assert ("_TQ model buffer" in server.log) == (engine == "opencl")
            return server.top(PROMPT[:60])[0]

    assert largest_move(next_token("cpu", {}), next_token("opencl", VULKAN if on_vulkan else {})) < 0.15


def test_the_benchmark_shows_one_wait_and_one_write_for_each_layer(b9222, model):
    variables = VULKAN | {"TURBOQUANT_ENGINE": "cpu", "PATH": b9222}
    _, ours = json.loads(run("bench --json -d 0 -r 1 -m", model, env=variables).stdout)
    assert (ours["route"], ours["waits_per_layer"], ours["writes_per_layer"]) == ("staged", 1, 1)

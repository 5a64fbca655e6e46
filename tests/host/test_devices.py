"""Beside a GPU backend, for which tests/gpu/double stands in: two devices with 8 and 4 GiB free."""

import json
import re
import subprocess
import sys

import models
import pytest
from harness import (
    BUILD,
    HOST,
    MODEL,
    PROJECT,
    SOURCE,
    Server,
    double_of,
    environment,
    largest_move,
    on_real_text,
    perplexity,
    reports,
    run,
)

CUDA = double_of("cuda")
OWN_STREAM = CUDA | {"DOUBLE_EARLY_STREAM": 1}  # which hides llama.cpp's from us
STAGED = CUDA | {"TURBOQUANT_ENGINE": "cpu"}
NO_ENGINE = CUDA | {"DOUBLE_KIND": "Vulkan"}
PROMPT = [5 + i * i % 199 for i in range(700)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Each token uses both experts. With more, a rounding can change the router's choice and so the whole answer."""
    return models.llama(tmp_path_factory.mktemp("deep") / "deep.gguf", layers=8, experts=2)


def complete(model, *arguments, **options):
    return run("llama-completion -no-cnv -p hello -n 4 -c 512 -v -m", model, *arguments, **options)


def layers_by_device(log):
    return re.findall(r"layer +\d+ assigned to device (?:turbo4-turbo4@?)?(\w*)", log)


@pytest.mark.parametrize(
    "variables, engine", [(STAGED, None), (CUDA, "cuda"), (double_of("hip") | {"DOUBLE_EARLY_STREAM": 1}, "hip")]
)
def test_each_route_matches_the_cpu_over_two_gpus(variables, engine):
    alone, _ = perplexity("llama-perplexity", *on_real_text(context=512))
    split, log = perplexity("llama-perplexity", *on_real_text(context=512), env=variables)
    assert split == pytest.approx(alone, rel=0.01 if engine else 1e-4)
    assert [report.host[-1] for report in reports(log)] == ["0", "1"]
    assert not engine or {report.engine for report in reports(log)} == {engine}


@pytest.mark.parametrize(
    "flags",
    ["", "-ngl 5", "-ngl 0", "-ngl 1", "-ngl 6 -ts 1,3", "-ts 0,1", "--device CUDA1 -ngl 4", "-sm none -mg 1 -ngl 3"],
)
def test_layers_go_where_stock_puts_them_and_all_are_packed(deep, flags):
    ours = complete(deep, flags, env=CUDA).stderr
    stock = complete(deep, "--device CUDA0,CUDA1 -ctk f16 --fit off", flags, env=CUDA).stderr
    assert layers_by_device(ours)[-9:] == layers_by_device(stock)[-9:]
    assert len(layers_by_device(stock)) >= 9
    assert sum(report.f16_mib for report in reports(ours)) == pytest.approx(8 * 512 * 128 * 4 / 2**20, abs=0.15)
    assert "stay uncompressed" not in ours


@pytest.mark.parametrize("variables", [CUDA, STAGED])
@pytest.mark.parametrize("flags", ["--n-cpu-moe 5", "-ot attn_k=CPU", "-ngl 4", "-ngl 0", "-np 2 -kvu"])
def test_weights_left_on_the_cpu_change_nothing(deep, flags, variables):
    with Server("-c 2048", model=deep) as alone, Server("-c 2048", flags, model=deep, env=variables) as beside:
        assert largest_move(alone.top(PROMPT)[0], beside.top(PROMPT)[0]) < 0.05
        assert largest_move(alone.top(PROMPT + [9])[0], beside.top(PROMPT + [9])[0]) < 0.05


def test_a_cache_larger_than_a_gpus_largest_buffer_is_one_cache(deep):
    (report,) = reports(complete(deep, "--device CUDA0 -c 4096", env=CUDA | {"DOUBLE_BUFFER_MIB": 3}).stderr)
    assert report.f16_mib == 16


def test_a_discrete_gpu_with_no_engine_stops_and_an_integrated_one_takes_the_cpus(deep):
    refusal = complete(deep, env=NO_ENGINE, status=2).stderr
    assert "TURBOQUANT_ENGINE=cpu" in refusal
    assert "-ctk q8_0" in refusal
    assert "TURBOQUANT_ENGINE=cpu" in run("doctor", env=NO_ENGINE, status=1).stdout
    assert reports(complete(deep, "-ngl 0", env=NO_ENGINE).stderr)
    assert {r.host for r in reports(complete(deep, env=NO_ENGINE | {"DOUBLE_INTEGRATED": 1}).stderr)} == {
        "Vulkan0",
        "Vulkan1",
    }


def test_an_engine_that_fails_its_check_is_named_and_the_next_is_tried(deep):
    wrong = CUDA | {"DOUBLE_WRONG": "attend4"}
    assert re.search("cuda: Double 0 failed its check.*; opencl: ", complete(deep, env=wrong, status=2).stderr)
    assert "gets the engine" in complete(deep, env=wrong | {"DOUBLE_INTEGRATED": 1}).stderr


def test_streams_that_do_not_keep_in_step_are_caught_before_a_model_runs(deep, tmp_path):
    fresh = CUDA | {"XDG_CACHE_HOME": tmp_path}
    assert "does not work inside this llama.cpp" in complete(deep, env=fresh | {"DOUBLE_UNORDERED": 1}, status=2).stderr
    assert "self-test" in run("doctor", env=fresh | {"DOUBLE_UNORDERED": 1}, status=1).stdout
    assert not list(tmp_path.glob("turboquant/hosts/*"))
    complete(deep, env=fresh)
    assert len(list(tmp_path.glob("turboquant/hosts/*"))) == 2


def test_a_driver_that_crashes_does_not_send_the_model_to_the_cpu(deep):
    assert "TURBOQUANT_ENGINE=cpu" in complete(deep, env=CUDA | {"DOUBLE_CRASH": 1}, status=1).stderr


@pytest.mark.parametrize(
    "variables, flags, advice",
    [
        ({"DOUBLE_FAIL": "launch:400"}, "-n 200", "the GPU failed"),
        ({"DOUBLE_MEMORY": 120}, "-c 262144 -ub 8", "smaller -c"),
    ],
)
def test_a_gpu_that_fails_or_fills_up_ends_the_run_with_its_cause(deep, variables, flags, advice):
    assert advice in complete(deep, flags, "--ignore-eos", env=CUDA | variables, status=1).stderr


@pytest.mark.parametrize(
    "variables", [CUDA, OWN_STREAM, STAGED, STAGED | {"TURBOQUANT_ENGINE": "cuda", "DOUBLE_KIND": "Vulkan"}]
)
def test_tq_weights_run_beside_a_gpu(deep, tmp_path, variables):
    model, cache = tmp_path / "tq.gguf", {"XDG_CACHE_HOME": tmp_path}
    run("quantize --tensor-type attn_v=q5_0 --token-embedding-type tq3_1s", deep, model, "TQ4_1S")
    with Server("-c 512", model=model, env=cache) as alone:
        with Server("-c 512 -ngl 7", model=model, env=cache | variables) as beside:
            assert largest_move(alone.top(PROMPT[:99])[0], beside.top(PROMPT[:99])[0]) < 0.15


def test_a_draft_and_its_target_each_keep_their_own_types(deep, tiny):
    for flags, expected in [("-ctk f16 -ctkd turbo2", {"turbo2"}), ("-ctk turbo3 -ctkd q8_0 -ngl 4", {"turbo3"})]:
        with Server("-c 512 --spec-type draft-simple", flags, "-md", tiny, model=deep, env=CUDA) as server:
            assert server.complete(PROMPT[:50], 16, ignore_eos=True)["tokens_predicted"] == 16
            assert {report.keys for report in reports(server.log)} == expected


@pytest.mark.parametrize("variables, route, most_waits", [(STAGED, "staged", 1), (CUDA, "direct", 1 / 8)])
def test_the_benchmark_counts_a_routes_waits_and_transfers(deep, variables, route, most_waits):
    _, ours = json.loads(run("bench --json -d 0 -r 1 -dev CUDA0 -m", deep, env=variables).stdout)
    assert (ours["route"], ours["waits_per_layer"]) == (route, most_waits)
    assert ours["writes_per_layer"] == (route == "staged")
    assert ours["reads_per_layer"] <= (3 if route == "staged" else 0) + 3 / 8  # the mask and the cells come once


def test_llama_bench_combines_lists_of_types_and_layers(deep):
    rows = json.loads(run("llama-bench -p 8 -n 0 -r 1 -o json -ctk f16,turbo3 -ngl 3,99 -m", deep, env=CUDA).stdout)
    assert sorted(row["devices"].count("turbo3") for row in rows) == [0, 0, 2, 3]


def test_gpu_check_goes_from_a_random_model_to_its_times(tmp_path):
    (tmp_path / "bin").symlink_to(BUILD / "bin")
    shape = "--layers 2 --heads 4 --kv-heads 2 --head-size 64 --width 256 --hidden 256".split()
    writer = [sys.executable, PROJECT / "bench/random_model.py", *shape, tmp_path / "random.gguf"]
    subprocess.run(writer, env={"PYTHONPATH": SOURCE / "gguf-py"}, check=True)
    variables = environment(CUDA | {"LLAMA": HOST / "bin", "DEPTHS": 0, "PROMPT_TOKENS": 256})
    check = ["sh", PROJECT / "tools/gpu_check.sh", tmp_path, "host", "logits", "times"]
    assert subprocess.run(check, env=variables).returncode == 0
    report = (tmp_path / "report.txt").read_text()
    assert re.search(r"engine: cuda.*on the GPU engine.*stock q4_0 +0 .*turbo3-turbo3 +0 +direct", report, re.DOTALL)


def test_size_counts_the_scratch_and_the_batch_on_a_gpu():
    def mib(*flags, **options):
        types = json.loads(run("size --json -c 8192", *flags, "-m", MODEL, **options).stdout)["types"]
        return next(row["bytes"] for row in types if row["type"] == "turbo3") / 2**20

    assert mib() + 13 < mib(env=CUDA) < mib("-ub 2048", env=CUDA) - 20

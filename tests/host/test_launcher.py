"""What the command does with flags and variables, and what it refuses."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from harness import BUILD, HOST, MODEL, Server, reports, run


def complete(model, *arguments, **options):
    return run("llama-completion -no-cnv -p hello -n 4 --temp 0 -c 512 -m", model, *arguments, **options)


def types_of(result):
    return [(report.keys, report.values) for report in reports(result.stderr)]


def test_help_and_version():
    assert "turbo3" in run("--help").stdout
    assert run("--version").stdout.startswith("turboquant 0.")
    assert "usage" in run(status=2).stderr
    for subcommand in ("eval", "size", "bench", "quantize", "convert", "doctor", "env", "host"):
        usage, *_, example = run(subcommand, "--help").stdout.splitlines()
        assert usage.startswith(f"usage: turboquant {subcommand}")
        assert f"turboquant {subcommand}" in example
        run(subcommand, "--format nonsense", status=2)


def test_the_report_line_counts_every_byte_and_stays_off_standard_output():
    result = run("llama-completion -no-cnv -p hello -n 4 -c 8192 -lv 0 -ctk turbo3 -ctv turbo3 -m", MODEL)
    (report,) = reports(result.stderr)
    assert (report.cells, report.f16_mib, report.host) == (8192, 180.0, "CPU")
    assert 3.25 < report.bits <= 3.5
    assert report.mib == pytest.approx(report.bits / 16 * 180, abs=0.15)
    assert "turboquant" not in result.stdout


@pytest.mark.parametrize(
    "flags, variables, expected",
    [
        ("", {}, ("turbo4", "turbo4")),
        ("-ctk turbo3", {}, ("turbo3", "f16")),
        ("-ctv turbo2", {}, ("f16", "turbo2")),
        ("--cache-type-k Q8_0 --cache_type_v Turbo3_0", {}, ("q8_0", "turbo3")),
        ("-ctk turbo2.5 -ctv turbo3.5 -fa auto -ngl 99", {}, ("turbo2.5", "turbo3.5")),
        ("-ngl 1 --device none", {}, ("turbo4", "turbo4")),
        ("-ctk turbo2", {"LLAMA_ARG_CACHE_TYPE_K": "q4_0", "LLAMA_ARG_CACHE_TYPE_V": "TURBO3"}, ("turbo2", "turbo3")),
    ],
)
def test_types_come_from_flags_and_variables(tiny, flags, variables, expected):
    assert types_of(complete(tiny, flags, env=variables)) == [expected]


def test_a_stock_type_beside_a_turbo_type_is_replaced_aloud(tiny):
    result = complete(tiny, "-ctk q5_0 -ctv turbo3")
    assert types_of(result) == [("turbo4", "turbo3")]
    assert "K q5_0 cannot stand beside a turbo type; using turbo4" in result.stderr


def test_stock_types_give_stock_itself(tiny):
    with (
        Server("-ctk q8_0 -ctv q4_0 -c 512", model=tiny) as ours,
        Server("-ctk q8_0 -ctv q4_0 -c 512", model=tiny, program="env") as stock,
    ):
        assert ours.top("hello " * 50) == stock.top("hello " * 50)
        assert "turboquant:" not in ours.log


@pytest.mark.parametrize(
    "flags, variables, advice",
    [
        ("-ctk turbo5", {}, "use turbo2"),
        ("-ctk", {}, "needs a value"),
        ("-ctk f32 -ctv turbo3", {}, "use f16"),
        ("-nkvo", {}, "drop it"),
        ("", {"LLAMA_ARG_NO_KV_OFFLOAD": "1"}, "drop it"),
        ("-fa off", {}, "use -fa on"),
        ("", {"LLAMA_ARG_FLASH_ATTN": "0"}, "use -fa on"),
        ("--device CUDA0", {}, "drop the flag"),
        ("-sm row", {}, "use -sm layer"),
        ("-sm tensor", {}, "use -sm layer"),
        ("--moe-cache-mib 64", {}, "--moe-cache-mib 0"),
        ("", {"TURBOQUANT_ENGINE": "abacus"}, "use cpu"),
        ("", {"TURBO_LAYER_ADAPTIVE": "yes"}, "0, 1, 2, 5, 6 or 7"),
    ],
)
def test_what_would_run_uncompressed_or_wrongly_is_refused_with_advice(tiny, flags, variables, advice):
    result = complete(tiny, flags, env=variables, status=2)
    assert advice in result.stderr
    assert not result.stdout


def test_a_missing_program_is_named():
    assert "turboquant host" in run("llama-nothing", status=127).stderr
    assert "'/no such/llama-server'" in run(Path("/no such/llama-server"), status=127).stderr


def test_a_host_that_cannot_load_the_plug_in_is_not_run(tmp_path):
    static_host = tmp_path / "llama-server"
    static_host.write_text('#!/bin/sh\n[ "$1" = --list-devices ] && echo "Available devices:" || echo served\n')
    static_host.chmod(0o755)
    result = run(static_host, "-ctk turbo3", status=1)
    assert "cannot load the plug-in" in result.stderr
    assert "`turboquant host` builds" in result.stderr
    assert "served" not in result.stdout


def test_paths_and_prompts_stay_text(tiny, tmp_path):
    folder = tmp_path / "it's $(here); *"
    for part in ("bin/turboquant", "lib/turboquant/libturboquant-plugin.so"):
        (folder / part).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(BUILD / part, folder / part)
    model = Path(shutil.copy(tiny, folder / "a model.gguf"))
    result = run(
        HOST / "bin/llama-completion", "-no-cnv -n 1 -c 256 -p -nkvo -m", model, program=folder / "bin/turboquant"
    )
    assert types_of(result) == [("turbo4", "turbo4")]


def test_exit_status_and_signals_are_the_programs(tiny, tmp_path):
    complete(tmp_path / "missing.gguf", status=1)
    with Server("-c 256", model=tiny) as server:
        assert Path(f"/proc/{server.process.pid}/exe").resolve().name == "llama-server"
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


def test_llama_cli_chats():
    result = run(
        "llama-cli -st -n 16 --temp 0 -c 512 -ctk turbo3 -ctv turbo3 -m",
        MODEL,
        "-p",
        Path("What is the capital of France?"),
    )
    assert "Paris" in result.stdout
    assert types_of(result) == [("turbo3", "turbo3")]


def test_a_cache_that_memory_cannot_hold_is_an_error(tiny):
    import resource

    limit = (3 << 30, 3 << 30)
    result = complete(
        tiny, "-c 8000000 -ub 16", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, limit), status=1
    )
    assert "use a smaller -c" in result.stderr


@pytest.mark.parametrize("engine", ["scalar", "CPU"])
def test_an_engine_can_be_forced(tiny, engine):
    (report,) = reports(complete(tiny, env={"TURBOQUANT_ENGINE": engine}).stderr)
    assert report.engine == (run("--version").stdout.split()[-1] if engine == "CPU" else engine)


def test_the_forks_variables_select_layer_policies_or_are_explained():
    def bits(**variables):
        result = complete(MODEL, "-c 8192 -ctk turbo3 -ctv turbo3", env=variables)
        return reports(result.stderr)[0].bits, result.stderr

    uniform, log = bits(TURBO_AUTO_ASYMMETRIC=0, TURBO_INNERQ=1000, TURBO_LAYER_ADAPTIVE=3)
    assert log.count("is not needed") == 2
    # Of 30 layers, mode 1 gives 8 about 5.3 more bits; mode 7 gives that to the values of 4, and takes one from 26.
    assert bits(TURBO_LAYER_ADAPTIVE=1)[0] - uniform == pytest.approx(8 * 5.3 / 30, abs=0.1)
    assert bits(TURBO_LAYER_ADAPTIVE=7)[0] - uniform == pytest.approx((4 * 5.3 - 26) / 60, abs=0.1)


def test_llama_bench_prints_one_result_for_a_list_of_types(tiny):
    arguments = ["llama-bench -p 16 -n 0 -d 300 -r 1 -ctk f16,q8_0,turbo3 -ctv f16,turbo3 -fa on -m", tiny]
    rows = json.loads(run(*arguments, "-o json").stdout)
    assert sorted((row["devices"], row["type_k"]) for row in rows) == [
        ("f16-turbo3", "f16"),
        ("none", "f16"),
        ("none", "q8_0"),
        ("q8_0-turbo3", "f16"),
        ("turbo3-f16", "f16"),
        ("turbo3-turbo3", "f16"),
    ]
    table = [line for line in run(*arguments).stdout.splitlines() if line.startswith("|")]
    assert len(table) == 2 + len(rows)
    assert len({line.count("|") for line in table}) == 1


@pytest.mark.parametrize(
    "flags",
    [
        "-ngl 99 -fa on -ctk q8_0 -ctv turbo3",
        "-ctk turbo3 -ctv turbo3 -fa on -ngl 99",
        "-ngl 99 -c 204800 -b 2048 -ub 128 -np 1 -ctk turbo4 -ctv turbo3 -fa on --jinja --ctx-checkpoints 2",
        "--ctx-size 221184 --cache-type-k q8_0 --cache-type-v turbo3 --kv-unified --cache-ram 16384 --flash-attn on",
        "--cache-type-k turbo4 --cache-type-v turbo3 -fa on --n-cpu-moe 36 -ngl 99 -c 256000",
        "-ctv turbo4 --ctx-size 16384 --jinja --fit on -fa on",
    ],
)
def test_the_command_lines_that_users_of_the_forks_type_run(tiny, flags):
    with Server(flags, model=tiny) as server:
        assert server.complete("hello " * 100, ignore_eos=True)["tokens_predicted"] == 8
        assert len(reports(server.log)) == 1
        assert ("--fit is off" in server.log) == ("--fit on" in flags or not ("-c " in flags or "--ctx-size" in flags))

"""The command and the plug-in under Wine, with a llama.cpp that MinGW built."""

import json
import shutil
from pathlib import Path

import pytest
from harness import BUILD, HOST, MODEL, reports, run

COMPLETION = HOST.parents[1] / "llama.cpp-v1.0.0-windows/build/bin/llama-completion.exe"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows") / "Program Files é"
    for part in ("bin/turboquant.exe", "lib/turboquant/libturboquant-plugin.dll"):
        (folder / part).parent.mkdir(parents=True)
        shutil.copy(BUILD / "windows" / part, folder / part)

    def under_wine(*arguments, env=None, **options):
        variables = {"WINEPREFIX": BUILD / "windows/wine", "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
        variables |= {
            "WINEPATH": windows_path(COMPLETION.parent),
            "XDG_CACHE_HOME": windows_path(folder),
            **(env or {}),
        }
        return run(folder / "bin/turboquant.exe", *arguments, program="wine", env=variables, **options)

    return under_wine


def test_a_program_on_path_answers_from_a_packed_cache(command):
    prompt = Path("Count: " + " ".join(map(str, range(150))) + ". The capital of France is")
    result = command(
        "llama-completion -no-cnv -n 3 --temp 0 -c 1024 -ub 64 -ctk turbo3 -ctv turbo3 -m", MODEL, "-p", prompt
    )
    assert "Paris" in result.stdout
    assert [(report.keys, report.host) for report in reports(result.stderr)] == [("turbo3", "CPU")]


def test_arguments_stay_text(command):
    text = 'say "a b" \\" %PATH% & c:\\dir\\ \\\\'
    result = command(COMPLETION, "-no-cnv --no-escape -n 1 -c 256 -m", MODEL, "-p", Path(text))
    assert text in result.stdout


def test_exit_statuses_are_the_programs_or_ours(command):
    command("llama-completion -m missing.gguf", status=1)
    assert "use -fa on" in command("llama-completion -fa off", status=2).stderr
    assert "turboquant host" in command("llama-nothing", status=127).stderr


def test_doctor_and_env_find_the_host(command):
    assert "passed" in command("doctor llama-completion").stdout
    settings = json.loads(command("env llama-completion -ctk turbo2 --format json").stdout)
    assert settings["LLAMA_ARG_DEVICE"] == "turbo2-f16"
    assert "\\PROG" in settings["GGML_BACKEND_PATH"]


def test_tq_files_are_written_and_converted_and_refused_for_running(command, tiny, tmp_path):
    shutil.copy(COMPLETION, COMPLETION.with_name("llama-quantize.exe"))  # only its libraries are used
    run("quantize", tiny, tmp_path / "linux.gguf", "TQ4_1S --tensor-type ffn_up.weight=q8_0")
    for _ in range(2):
        command("quantize", tiny, tmp_path / "tq.gguf", "TQ4_1S --tensor-type ffn_up.weight=q8_0")
    assert (tmp_path / "tq.gguf").stat().st_size == (tmp_path / "linux.gguf").stat().st_size
    assert "turboquant convert" in command("llama-completion -m", tmp_path / "tq.gguf", status=2).stderr
    command("convert", tmp_path / "tq.gguf", tmp_path / "stock.gguf", "Q8_0")
    assert reports(command("llama-completion -no-cnv -p a -n 1 -c 256 -m", tmp_path / "stock.gguf").stderr)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["linux.gguf", "stock.gguf", "tq.gguf"]

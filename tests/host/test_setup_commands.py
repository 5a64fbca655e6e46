"""doctor, env and host, and hosts that are newer than we know or have been altered."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, HOST, SOURCE, environment, reports, run

COMPLETE = "llama-completion -no-cnv -p hello -n 2 -c 256 -m"


def test_doctor_shows_a_sound_host_and_a_missing_one():
    assert re.search(r"ggml 1\.0\.0.*\nself-test +passed\nCPU .*inline route", run("doctor").stdout)
    assert "turboquant host" in run("doctor llama-nothing", status=1).stdout


@pytest.fixture
def awkward(tmp_path):
    """The command, installed under a name that needs quoting in every format."""
    folder = tmp_path / 'it\'s "100%" $HOME \\'
    for part in ("bin/turboquant", "lib/turboquant/libturboquant-plugin.so"):
        (folder / part).parent.mkdir(parents=True)
        shutil.copy(BUILD / part, folder / part)
    return folder


def test_the_settings_of_env_make_a_stock_program_pack(tiny, awkward):
    settings = run("env llama-completion -ctk turbo3 -ctv q8_0", program=awkward / "bin/turboquant").stdout
    script = f'{settings} exec {COMPLETE} "$0"'
    log = subprocess.run(["sh", "-c", script, tiny], env=environment(), capture_output=True, errors="replace").stderr
    assert [(report.keys, report.values) for report in reports(log)] == [("turbo3", "q8_0")]


@pytest.mark.parametrize(
    "form, read",
    [
        ("json", lambda line: "=".join(*json.loads(f"{{{line.rstrip(',')}}}").items())),
        ("llama-swap", lambda line: json.loads(line.removeprefix("  - "))),
        ("docker", lambda line: line),
        ("systemd", lambda line: shlex.split(line.removeprefix("Environment="))[0].replace("%%", "%")),
        ("powershell", lambda line: "=".join(re.fullmatch(r"\$env:(\w+) = '(.*)'", line).groups()).replace("''", "'")),
    ],
)
def test_each_format_of_env_keeps_a_path_whole(awkward, form, read):
    lines = run("env --format", form, program=awkward / "bin/turboquant").stdout.splitlines()
    (line,) = (line for line in lines if "GGML_BACKEND_PATH" in line)
    assert read(line) == f"GGML_BACKEND_PATH={awkward}/lib/turboquant/libturboquant-plugin.so"


def test_host_picks_a_toolkit_that_has_its_driver(tmp_path):
    for tool in ("nvcc", "sh"):
        (tmp_path / tool).symlink_to("/bin/sh")
    with_driver = {"PATH": tmp_path, "LD_LIBRARY_PATH": BUILD / "doubles/cuda"}
    assert run("host --dry-run", env=with_driver).stdout.endswith("llama.cpp-v1.0.0-cuda '-DGGML_CUDA=ON'\n")
    assert "needs glslc" in run("host --backend vulkan", env=with_driver, status=1).stderr
    assert run("host --backend CPU").stdout == ""  # it is built already
    assert run("llama-server --version", env={"PATH": tmp_path}).returncode == 0


def altered_ggml(folder, version, *replacements):
    """Variables that put a changed build of ggml's backend calls in front of the host's."""
    header = (SOURCE / "ggml/src/ggml-backend-impl.h").read_text()
    for old, new in replacements:
        assert old in header
        header = header.replace(old, new)
    (folder / "ggml-backend-impl.h").write_text(header)
    (folder / "version.cpp").write_text(f'extern "C" const char *ggml_version() {{ return "{version}"; }}')
    sources = [
        folder / "version.cpp",
        *([shutil.copy(SOURCE / "ggml/src/ggml-backend.cpp", folder)] if replacements else []),
    ]
    includes = [f"-I{SOURCE}/ggml/{part}" for part in ("include", "src")]
    link = [f"-L{HOST}/bin", "-lggml-base", f"-Wl,-rpath,{HOST}/bin"]
    subprocess.run(
        ["c++", "-std=c++17", "-w", "-shared", "-fPIC", *includes, *sources, *link, "-o", folder / "altered.so"],
        check=True,
    )
    return {"LD_PRELOAD": folder / "altered.so", "XDG_CACHE_HOME": folder}


def test_a_newer_host_is_tested_once_and_then_used(tiny, tmp_path):
    newer = altered_ggml(tmp_path, "1.4.0")
    first, second = (run(COMPLETE, tiny, env=newer).stderr for _ in range(2))
    assert "has passed its self-test" in first
    assert "self-test" not in second
    assert reports(first) == reports(second) != []
    by_hand = newer | {"GGML_BACKEND_PATH": BUILD / "lib/turboquant/libturboquant-plugin.so"}
    assert "needs a self-test" in run("--list-devices", program=Path("llama-server"), env=by_hand).stderr


def test_a_self_test_that_was_killed_is_run_again(tiny, tmp_path):
    newer = altered_ggml(tmp_path, "1.4.0")
    program = tmp_path / "llama-completion"
    program.write_text('#!/bin/sh\n[ "$TURBOQUANT_SELF_TEST$KILL" = CPU1 ] && kill -9 $$\nexec llama-completion "$@"\n')
    program.chmod(0o755)
    arguments = [program, COMPLETE.split(" ", 1)[1], tiny]
    assert "crashed in the self-test" in run(*arguments, env=newer | {"KILL": 1}, status=1).stderr
    assert reports(run(*arguments, env=newer).stderr)


ADDED_SLOT = [("    };\n\n    struct ggml_backend_buffer {", "void *added;\n};\nstruct ggml_backend_buffer {")]
SWAPPED_SLOTS = [("(*get_alignment)", "(*x)"), ("(*get_max_size)", "(*get_alignment)"), ("(*x)", "(*get_max_size)")]


@pytest.mark.parametrize(
    "version, replacements, cause",
    [
        ("1.0.0", ADDED_SLOT, "a layout that we do not know"),
        ("0.12.0", [], "a layout that we do not know"),
        ("1.1.0", SWAPPED_SLOTS, "self-test"),
    ],
)
def test_an_altered_host_is_refused_and_never_started(tiny, tmp_path, version, replacements, cause):
    altered = altered_ggml(tmp_path, version, *replacements)
    for _ in range(2):
        result = run(COMPLETE, tiny, env=altered, status=1)
        assert cause in result.stderr
        assert "`turboquant host` builds" in result.stderr
        assert not result.stdout

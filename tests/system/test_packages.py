"""Each package, installed outside the checkout, runs the main job."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BUILD, HOST, MODEL, PROJECT, Server, document, on_real_text, perplexity, reports, run

PACKAGES = BUILD / "packages"


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]
    return result.stdout


def check_main_job(command):
    with Server("-c 2048 -ctk turbo3 -ctv turbo3", program=command) as server:
        assert "Paris" in server.chat(document("CONTRIBUTING.md")[:2000] + "\n\nWhat is the capital of France?")
        assert [report.keys for report in reports(server.log)] == ["turbo3"]
    assert run("host --dry-run", program=command).stdout.count("host.sh") == 1


def new_environment(folder, *requirements):
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/pip", "install", "--quiet", *requirements, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("with a wheel"), *PACKAGES.glob("*.whl"), "pytest", "openai")


@pytest.fixture(scope="module")
def tarball(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tarball")
    shutil.unpack_archive(next(PACKAGES.glob("*.tar.gz")), folder)
    return next(folder.iterdir()).rename(folder / "moved here")


def test_the_wheel(wheel):
    check_main_job(wheel / "bin/turboquant")


def test_pip_from_a_git_url(tmp_path):
    check_main_job(new_environment(tmp_path / "environment", f"git+{PROJECT.as_uri()}") / "bin/turboquant")


def test_the_tarball(tarball):
    check_main_job(tarball / "bin/turboquant")


def test_the_deb(tmp_path):
    (package,) = PACKAGES.glob("*.deb")
    call("dpkg-deb", "--extract", package, tmp_path / "moved here")
    assert "libc6" in call("dpkg-deb", "--field", package, "Depends")
    check_main_job(tmp_path / "moved here/usr/bin/turboquant")


@pytest.mark.parametrize("host", ["v1.0.0", "b9222"])
def test_one_installed_binary_serves_old_and_new_hosts(wheel, b9222, host):
    program = (b9222 if host == "b9222" else HOST / "bin") / "llama-perplexity"
    stock, _ = perplexity(*on_real_text(context=1024), "-fa on", program=program)
    packed, log = perplexity(program, *on_real_text(context=1024), program=wheel / "bin/turboquant")
    assert [report.keys for report in reports(log)] == ["turbo4"]
    assert packed == pytest.approx(stock, rel=0.02)


def test_the_c_example_builds_with_pkg_config_and_with_cmake(tarball, tmp_path):
    examples = tarball / "share/doc/turboquant/examples"
    assert len((examples / "attend.c").read_text().splitlines()) < 40
    variables = os.environ | {"PKG_CONFIG_PATH": f"{tarball}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{tarball}/lib"}
    call(
        "sh",
        "-c",
        'eval "cc -std=c11 \\"\\$0\\" $(pkg-config --cflags --libs turboquant)"',
        examples / "attend.c",
        cwd=tmp_path,
        env=variables,
    )
    call("cmake", "-S", examples, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={tarball}")
    call("cmake", "--build", tmp_path)
    for program in ("a.out", "attend"):
        numbers = [float(number) for number in re.findall(r"-?\d\.\d+", call(tmp_path / program, env=variables))]
        squared_errors = [(stored - found) ** 2 for stored, found in zip(numbers[::2], numbers[1::2], strict=True)]
        assert len(squared_errors) == 64
        assert 0.005 < sum(squared_errors) / 64 < 0.09  # between the errors of 4 and of 2 bits, so it was packed


def test_the_library_has_a_version_and_exports_its_header_alone(tarball):
    library = tarball / "lib/libturboquant.so.0"
    declared = re.findall(r"^TQ_API .*?(tq_\w+)\(", (tarball / "include/turboquant.h").read_text(), re.MULTILINE)
    assert sorted(call("nm", "--dynamic", "--defined-only", "-j", library).split()) == sorted(declared)
    assert "[libturboquant.so.0]" in call("readelf", "--dynamic", library)


def test_the_man_page_and_the_completion_know_every_subcommand(tarball):
    subcommands = re.findall(r"^    ([a-z]+)  +[a-z]", run("--help").stdout, re.MULTILINE)
    page = call("man", "--warnings", "--local-file", tarball / "share/man/man1/turboquant.1")
    script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _turboquant "$1"; echo "${COMPREPLY[@]}"'

    def completions(*words):
        completion = tarball / "share/bash-completion/completions/turboquant"
        return call("bash", "-c", script, completion, tarball / "bin/turboquant", *words).split()

    assert len(subcommands) == 8
    assert all(name in page and name in completions("") for name in subcommands)
    assert completions("llama-server", "-ctk", "turbo3") == ["turbo3", "turbo3.5"]
    assert completions("size", "--me") == ["--memory"]


def test_the_python_package(wheel):
    call(
        wheel / "bin/python",
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        PROJECT / "tests/python",
        cwd=wheel,
    )
    assert "nearest to vector 7: 7" in call(wheel / "bin/python", PROJECT / "examples/arrays.py")


def test_llama_cpp_python_generates_with_a_packed_cache(wheel):
    # Its own build of llama.cpp would be the pinned host's once more.
    call(
        wheel / "bin/pip",
        "install",
        "--quiet",
        "--no-cache-dir",
        "llama-cpp-python==0.3.38",
        env=os.environ | {"CMAKE_ARGS": "-DLLAMA_BUILD=OFF"},
    )
    result = run(
        PROJECT / "examples/chat.py", MODEL, program=wheel / "bin/python", env={"LLAMA_CPP_LIB_PATH": HOST / "bin"}
    )
    assert "Paris" in result.stdout
    assert [report.keys for report in reports(result.stderr)] == ["turbo3"]
    both = "import llama_cpp, sys, turboquant.llama as ours; ours.Llama(sys.argv[1]); llama_cpp.Llama(sys.argv[1])('a')"
    log = run("-c", Path(both), MODEL, program=wheel / "bin/python", env={"LLAMA_CPP_LIB_PATH": HOST / "bin"}).stderr
    assert "turbo4" not in log[log.rindex("llama_model_loader: loaded") :]
    partial = "from turboquant.llama import Llama; Llama('model', n_gpu_layers=3)"
    refusal = run("-c", Path(partial), program=wheel / "bin/python", env={"LLAMA_CPP_LIB_PATH": HOST / "bin"}, status=1)
    assert "use n_gpu_layers=0 or -1" in refusal.stderr


def test_the_openai_client_streams_a_chat(wheel):
    script = """import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
messages = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in client.chat.completions.create(model="any", messages=messages, temperature=0, stream=True):
    print(chunk.choices[0].delta.content or "", end="|")"""
    with Server("-c 1024", program=wheel / "bin/turboquant") as server:
        pieces = call(
            wheel / "bin/python",
            "-c",
            script,
            f"http://127.0.0.1:{server.port}/v1",
            env=os.environ | {"no_proxy": "127.0.0.1"},
        )
        assert "Paris" in pieces
        assert pieces.count("|") > 3
        assert reports(server.log)

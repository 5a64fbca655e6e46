"""Runs the command and servers as a user would."""

import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections import namedtuple
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
BUILD = PROJECT / "build"
TURBOQUANT = BUILD / "bin/turboquant"
HOST = (BUILD / "host").resolve()
SOURCE = HOST.parent / "source"
MODELS = HOST.parents[1] / "models"
MODEL = MODELS / "SmolLM2-135M-Instruct.gguf"
THREADS = min(4, len(os.sched_getaffinity(0)))


def double_of(engine):
    """The variables that give llama.cpp two stand-ins for GPUs."""
    folder = BUILD / "doubles" / engine
    kind = {"cuda": "CUDA", "hip": "ROCm"}[engine]
    return {"LD_LIBRARY_PATH": folder, "GGML_BACKEND_PATH": folder / "libbackend.so", "DOUBLE_KIND": kind}


Report = namedtuple("Report", "keys values cells mib bits f16_mib engine host sequences")
REPORT_LINE = re.compile(
    r"turboquant: K (\S+), V (\S+), (\d+) cells, ([\d.]+) MiB, ([\d.]+) bits/value "
    r"\(f16: ([\d.]+) MiB\), engine (\w+), host (\w+)(?:, (\d+) sequences)?$",
    re.MULTILINE,
)


def reports(log):
    return [
        Report(k, v, int(c), float(m), float(b), float(f), e, h, int(s or 1))
        for k, v, c, m, b, f, e, h, s in REPORT_LINE.findall(log)
    ]


def document(name):
    """English text that every machine with the host has."""
    return (SOURCE / name).read_text()


def environment(variables=None):
    ours = ("LLAMA_ARG_", "TURBO", "GGML_")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    # Threads that spin while idle can starve llama.cpp's logger, which then loses its last lines.
    clean["OMP_WAIT_POLICY"] = "passive"
    return {**clean, "PATH": f"{HOST / 'bin'}:{clean['PATH']}", **{k: str(v) for k, v in (variables or {}).items()}}


def command_line(arguments):
    """A string stands for its words; anything else is one argument."""
    return [word for part in arguments for word in (part.split() if isinstance(part, str) else [str(part)])]


def run(*arguments, env=None, status=0, program=TURBOQUANT, **options):
    result = subprocess.run(
        [program, *command_line(arguments)],
        env=environment(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=1200,
        **options,
    )
    assert status is None or result.returncode == status, result.stderr[-3000:]
    return result


def perplexity(*arguments, program=TURBOQUANT, env=None):
    """Runs a llama-perplexity. Returns its estimate and its log."""
    for _ in range(4):  # llama.cpp's logger can lose its last lines
        log = run(*arguments, program=program, env=env).stderr
        if found := re.search(r"PPL = ([\d.]+)", log):
            return float(found[1]), log
    raise AssertionError(log)


def on_real_text(model=MODEL, context=768):
    """Arguments for one chunk whose measured half reads packed cells."""
    return ["-m", model, "-f", SOURCE / "docs/build.md", f"-c {context} -b {context} -ub 128 --chunks 1 --fit off"]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def resident_mib(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


class Background:
    """A program that runs for the length of a `with` block."""

    def __init__(self, *arguments, env=None, program=TURBOQUANT):
        self.output = tempfile.NamedTemporaryFile()
        self.process = subprocess.Popen(
            [program, *command_line(arguments)],
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
        )

    def is_ready(self):
        return True

    def __enter__(self):
        try:
            wait_for(lambda: self.process.poll() is not None or self.is_ready())
            assert self.process.poll() is None, self.log[-3000:]
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.log[-3000:])
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    @property
    def log(self):
        return Path(self.output.name).read_text(errors="replace")


class Server(Background):
    def __init__(self, *arguments, model=MODEL, server="llama-server", **options):
        self.port = free_port()
        served = ["-m", model] if model else []
        super().__init__(server, *served, f"--host 127.0.0.1 --port {self.port} -t {THREADS}", *arguments, **options)

    def is_ready(self):
        try:
            return self.open("/health").status == 200
        except OSError:
            return False

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600)
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, status=200):
        with self.open(path, body) as response:
            answer = json.load(response)
        assert response.status == status, answer
        return answer

    def tokens(self, text):
        return self.call("/tokenize", {"content": text})["tokens"]

    def complete(self, prompt, count=8, **fields):
        return self.call("/completion", {"prompt": prompt, "n_predict": count, "temperature": 0, **fields})

    def top(self, prompt, **fields):
        """The next token's best log-probabilities, and how many prompt tokens were evaluated."""
        answer = self.complete(prompt, 1, n_probs=40, logit_bias=[[70, 1000]], **fields)  # a whole character
        best = {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}
        return best, answer["timings"]["prompt_n"]

    def chat(self, content, count=16, **fields):
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": count, "temperature": 0, **fields}
        return self.call("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def largest_move(before, after):
    """Among the five best tokens."""
    return max(abs(before[token] - after.get(token, -100)) for token in list(before)[:5])

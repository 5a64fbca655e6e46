"""Asks a model about a long text, once with llama.cpp's f16 cache and once with turbo3."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parents[1] / "build"
FACT = "The release manager for this project is called Ingrid Halvorsen."
QUESTION = "What is the release manager for this project called?"


def ask(model: Path, prompt: Path, cache: str) -> tuple[str, str]:
    """Returns the answer and the program's log."""
    print(f"turboquant: reading about 6000 tokens with {cache} ...", file=sys.stderr)
    command: list[str | Path] = [BUILD / "bin/turboquant", BUILD / "host/bin/llama-completion", "-m", model]
    command += ["-f", prompt, "-ctk", cache, "-ctv", cache, "-c", "8192", "-fa", "on", "--no-escape"]
    command += ["-n", "32", "--temp", "0", "--single-turn", "--no-display-prompt"]
    run = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(run.stderr)
    return " ".join(run.stdout.replace("[end of text]", "").split()), run.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree, whose build guide is the text")
    arguments = parser.parse_args()

    guide = (arguments.source / "docs/build.md").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        prompt = Path(folder) / "prompt.txt"
        prompt.write_text(f"{guide[:9000]}\n\n{FACT}\n\n{guide[9000:19000]}\n\n{QUESTION}", encoding="utf-8")
        runs = {cache: ask(arguments.model, prompt, cache) for cache in ("f16", "turbo3")}

    ((packed_mib, f16_mib),) = re.findall(r"cells, ([\d.]+) MiB, .*\(f16: ([\d.]+) MiB\)", runs["turbo3"][1])
    print(f"\nHidden in the middle of the text: {FACT}\nAsked at its end: {QUESTION}")
    for (cache, (answer, log)), mib in zip(runs.items(), (f16_mib, packed_mib), strict=True):
        reading, writing = re.findall(r"eval time.* ([\d.]+) tokens per second", log)
        print(
            f"\n{cache}: {mib} MiB of cache, reads {float(reading):.0f} tokens/s, writes {float(writing):.0f} tokens/s"
        )
        print(f"    {answer}")


if __name__ == "__main__":
    main()

"""Runs clang-tidy on each C file as the given build folders compile it: kernels once per CPU level, the rest once."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def commands_of(folders: list[str]) -> list[list[str]]:
    commands: dict[tuple[str, str], list[str]] = {}
    for folder in folders:
        for entry in json.loads(Path(folder, "compile_commands.json").read_text()):
            _, *words = shlex.split(entry["command"])
            if not entry["file"].endswith(".c"):
                continue
            flags = words[: words.index("-o")]
            level = next((flag for flag in flags if flag.startswith("-DTQ_LEVEL_NAME")), "")
            commands.setdefault((entry["file"], level), ["clang-tidy-22", "--quiet", entry["file"], "--", *flags])
    return list(commands.values())


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(result.stdout + (result.stderr if result.returncode else ""), end="", flush=True)
    return result.returncode == 0


def main() -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, commands_of(sys.argv[1:])))
    print(f"clang-tidy: {sum(results)} of {len(results)} compilations are clean")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()

"""Downloads a model from the Hugging Face hub and converts it to GGUF with the host's converter."""

import argparse
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("output", type=Path)
    parser.add_argument("--mmproj", action="store_true", help="convert the vision part")
    arguments = parser.parse_args()

    folder = snapshot_download(arguments.name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    partial = arguments.output.with_suffix(".partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    print(f"turboquant: converting {arguments.name}", file=sys.stderr)
    command = [sys.executable, arguments.source / "convert_hf_to_gguf.py", folder, "--outtype", "f16"]
    command += ["--outfile", partial] + (["--mmproj"] if arguments.mmproj else [])
    conversion = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    if conversion.returncode != 0:
        sys.exit(conversion.stderr)
    partial.rename(arguments.output)


if __name__ == "__main__":
    main()

"""Compiles the GPU kernels as CUDA and as HIP, fails if one spills to memory, and prints what decoding costs."""

import argparse
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import files
from pathlib import Path

CUDA_TARGETS = ("sm_75", "sm_89", "sm_90")
HIP_TARGETS = ("gfx906", "gfx1100")
DECODE_KERNELS = ("attend4", "attend8", "write", "finish", "prepare_inputs", "multiply")
VALUES_PER_UNPACKING, PERMUTES_PER_UNPACKING, DOTS_PER_BAND, BAND = 32, 32, 16, 16


def output_of(*command: str | Path) -> str:
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0 or "warning" in run.stderr:
        sys.exit(run.stderr)
    return run.stdout + run.stderr


def check_spills(target: str, kernels: dict[str, tuple[int, int]], note: str = "") -> None:
    """Each kernel's registers and bytes of stack."""
    spilling = [name for name in DECODE_KERNELS if kernels[name][1] > 0]
    registers = ", ".join(f"{name} {kernels[name][0]}" for name in DECODE_KERNELS)
    print(f"{target}: registers of {registers}; spills to memory: {', '.join(spilling) or 'none'}{note}")
    if spilling:
        sys.exit(1)


def check_cuda(source: Path, target: str, cubin: Path) -> None:
    log = output_of("nvcc", "-x", "cu", f"-arch={target}", "-cubin", "-Xptxas", "-v", source, "-o", cubin)
    found = re.findall(r"function 'tq_kernel_(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", log, re.DOTALL)
    check_spills(target, {name: (int(registers), int(stack)) for name, stack, registers in found})


def check_hip(source: Path, target: str) -> None:
    flags = ["-x", "hip", "-nogpulib", "-nogpuinc", "--cuda-device-only", f"--offload-arch={target}", "-O3", "-S"]
    assembly = output_of("clang-19", *flags, source, "-o", "-")
    fields = r"\.name: +tq_kernel_(\w+).*?segment_fixed_size: (\d+).*?sgpr_spill_count: (\d+).*?vgpr_count: +(\d+)"
    found = re.findall(fields, assembly, re.DOTALL)
    parked = max(int(count) for _, _, count, _ in found)
    kernels = {name: (int(registers), int(stack)) for name, stack, _, registers in found}
    check_spills(target, kernels, f"; up to {parked} scalars kept in vector lanes")


def loops_of(listing: str) -> list[list[tuple[str, int | None]]]:
    """The innermost loops: each instruction, and where in the loop it may jump forward to."""
    code: list[str] = []
    labels: dict[str, int] = {}
    for label, instruction in re.findall(r"^(\.L_\w+):|^\s+/\*\w+\*/\s+(.*?) ?;", listing, re.MULTILINE):
        labels[label] = len(code)
        code += [instruction] if instruction else []
    targets = [labels[jump[1]] if (jump := re.search(r"BRA.*(\.L_\w+)", line)) else None for line in code]
    spans = [(target, end) for end, target in enumerate(targets) if target is not None and target <= end]
    return [
        [(code[i], target - start if (target := targets[i]) and target > i else None) for i in range(start, end + 1)]
        for start, end in spans
        if not any(start < other_start <= other_end < end for other_start, other_end in spans)
    ]


def shortest_pass(loop: list[tuple[str, int | None]], name: str, least: int) -> int:
    """The instructions of the shortest way through a loop that has at least so many of one kind."""

    @cache
    def from_here(index: int, needed: int) -> int:
        if index >= len(loop):
            return 10**6 if needed > 0 else 0
        instruction, target = loop[index]
        falls_through = target is None or instruction.startswith("@")
        ways = ([index + 1] if falls_through else []) + ([] if target is None else [target])
        return 1 + min(from_here(way, max(0, needed - (name in instruction))) for way in ways)

    return from_here(0, least)


def print_decode_costs(cubin: Path) -> None:
    (nvdisasm,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") or [] if file.name == "nvdisasm")
    sections = output_of(str(nvdisasm), "-c", cubin).split("\n.text.")
    print("attend4 on sm_89, instructions for each value in its inner loops:")
    for loop in loops_of(next(section for section in sections if section.startswith("tq_kernel_attend4"))):
        permutes, dots = (sum(name in line for line, _ in loop) for name in ("PRMT", "IDP"))
        stores_words = any(re.match(r"(@\S+ )?STS ", line) for line, _ in loop)
        if permutes >= PERMUTES_PER_UNPACKING and (dots or stores_words):
            kind = "unpack and sum values" if dots else "unpack keys"
            for look_ups in range(1, min(permutes // PERMUTES_PER_UNPACKING, 2) + 1):
                cost = shortest_pass(loop, "PRMT", look_ups * PERMUTES_PER_UNPACKING) / VALUES_PER_UNPACKING
                print(f"    {kind}, {'up to 3 bits' if look_ups == 1 else 'wider bands'}: {cost:.1f}")
        elif dots > DOTS_PER_BAND:
            print(f"    score keys: {len(loop) / (dots / DOTS_PER_BAND * BAND):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the joined source, build/kernels.cl")
    source = parser.parse_args().source
    sys.setrecursionlimit(10_000)
    with tempfile.TemporaryDirectory() as folder:
        for target in CUDA_TARGETS:
            check_cuda(source, target, Path(folder, f"{target}.cubin"))
        for target in HIP_TARGETS:
            check_hip(source, target)
        print_decode_costs(Path(folder, "sm_89.cubin"))


if __name__ == "__main__":
    main()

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
DECODE_KERNELS = ("attend4", "attend8", "write", "finish", "unpack", "place", "prepare_inputs", "multiply")
# One turn of a streaming loop takes 128 values. A loop is known by its dot products, and a width by its byte permutes.
VALUES_PER_TURN = 128
STREAMS = {"keys": (128, {2: 64, 3: 96, 4: 160}), "values": (256, {2: 32, 3: 64, 4: 96})}
MOST_INSTRUCTIONS_AT_3_BITS = 5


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
    assembly = output_of("clang-22", *flags, source, "-o", "-")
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
    loops = loops_of(next(section for section in sections if section.startswith("tq_kernel_attend4")))
    print("attend4 on sm_89, instructions for each value in its streaming loops:")
    at_3_bits = []
    for side, (dots, permutes) in STREAMS.items():
        # MLA has a loop with as many dot products as that of keys, but it makes the wide loads of value planes.
        (loop,) = (
            loop
            for loop in loops
            if sum("IDP" in line for line, _ in loop) == dots
            and any("LDG.E.128" in line for line, _ in loop) == (side == "values")
        )
        costs = {width: shortest_pass(loop, "PRMT", least) / VALUES_PER_TURN for width, least in permutes.items()}
        print(f"    {side}: " + ", ".join(f"{cost:.1f} at {width} bits" for width, cost in costs.items()))
        at_3_bits.append(costs[3])
    if sum(at_3_bits) / len(at_3_bits) > MOST_INSTRUCTIONS_AT_3_BITS:
        sys.exit(f"that is more than {MOST_INSTRUCTIONS_AT_3_BITS} on average at 3 bits")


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

"""Compiles the shipped PTX for several GPUs and the kernels' source for AMD's, and holds them to their budgets."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import files
from pathlib import Path

CUDA_TARGETS = ("sm_75", "sm_86", "sm_89", "sm_90")
HIP_TARGETS = ("gfx906", "gfx1100")
# One turn of a streaming loop takes 128 values. A loop is known by its dot products, and a width by its byte permutes.
VALUES_PER_TURN = 128
STREAMS = {"keys": (128, {2: 64, 3: 96, 4: 160}), "values": (256, {2: 32, 3: 64, 4: 96})}
MOST_INSTRUCTIONS_AT_3_BITS = 5
MOST_REGISTERS_FOR_16_WARPS = 65536 // (16 * 32)
HOT_KERNELS = ("attend4", "attend8", "multiply")
HOT_PRODUCTS = 16  # a loop with this many multiplications is hot

Loop = list[tuple[str, int | None]]


def output_of(*command: str | Path) -> str:
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0 or "warning" in run.stderr:
        sys.exit(run.stderr)
    return run.stdout + run.stderr


def check_spills(target: str, kernels: dict[str, tuple[int, int]], note: str = "") -> None:
    """Each kernel's registers and bytes of stack."""
    registers = ", ".join(f"{name} {kernels[name][0]}" for name in HOT_KERNELS)
    print(f"{target}: registers of {registers}{note}")
    if spilling := [name for name, (_, stack) in kernels.items() if stack > 0]:
        sys.exit(f"on {target}, these spill to memory: {', '.join(spilling)}")


def check_cuda(ptx: Path, target: str, cubin: Path) -> None:
    ptxas = Path(shutil.which("nvcc") or "nvcc").resolve().with_name("ptxas")
    log = output_of(ptxas, f"-arch={target}", "-v", ptx, "-o", cubin)
    found = re.findall(r"function 'tq_kernel_(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", log, re.DOTALL)
    kernels = {name: (int(registers), int(stack)) for name, stack, registers in found}
    check_spills(target, kernels)
    if target == "sm_86" and kernels["attend4"][0] > MOST_REGISTERS_FOR_16_WARPS:
        sys.exit("attend4 has too many registers for 16 warps on sm_86")


def check_hip(source: Path, target: str) -> None:
    flags = ["-x", "hip", "-nogpulib", "-nogpuinc", "--cuda-device-only", f"--offload-arch={target}", "-O3", "-S"]
    assembly = output_of("clang-22", *flags, source, "-o", "-")
    fields = r"\.name: +tq_kernel_(\w+).*?segment_fixed_size: (\d+).*?sgpr_spill_count: (\d+).*?vgpr_count: +(\d+)"
    found = re.findall(fields, assembly, re.DOTALL)
    parked = max(int(count) for _, _, count, _ in found)
    # Clang may reserve a stack for scalars that it then keeps in lanes, so only one that is written to counts.
    bodies = dict(re.findall(r"^tq_kernel_(\w+):(.*?)^\.Lfunc_end", assembly, re.DOTALL | re.MULTILINE))
    kernels = {
        name: (int(registers), int(stack) if re.search("(buffer|scratch)_store", bodies[name]) else 0)
        for name, stack, _, registers in found
    }
    check_spills(target, kernels, f"; up to {parked} scalars kept in vector lanes")


def loops_of(listing: str) -> list[Loop]:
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


def shortest_pass(loop: Loop, name: str, least: int) -> int:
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


def loops_by_kernel(cubin: Path) -> dict[str, list[Loop]]:
    (nvdisasm,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") or [] if file.name == "nvdisasm")
    sections = output_of(str(nvdisasm), "-c", cubin).split("\n.text.tq_kernel_")[1:]
    return {section.partition(":")[0]: loops_of(section) for section in sections}


def count_in(loop: Loop, *names: str) -> int:
    return sum(any(name in line for name in names) for line, _ in loop)


def check_loads(loops: dict[str, list[Loop]]) -> None:
    """A loop with one load in each turn waits for all of its latency each time."""
    hot = [
        (name, loop) for name in HOT_KERNELS for loop in loops[name] if count_in(loop, "IDP", "FFMA") >= HOT_PRODUCTS
    ]
    waiting = [name for name, loop in hot if count_in(loop, "LDG") == 1]
    print(f"hot loops on sm_89: {len(hot)}, of which {len(waiting)} wait on one global load in each turn")
    if waiting or not hot:
        sys.exit(f"those are in: {', '.join(waiting)}")


def check_decode_costs(loops: list[Loop]) -> None:
    print("attend4 on sm_89, instructions for each value in its streaming loops:")
    at_3_bits = []
    for side, (dots, permutes) in STREAMS.items():
        # MLA has a loop with as many dot products as that of keys, but it makes the wide loads of value planes.
        (loop,) = (
            loop
            for loop in loops
            if count_in(loop, "IDP") == dots and (count_in(loop, "LDG.E.128") > 0) == (side == "values")
        )
        costs = {width: shortest_pass(loop, "PRMT", least) / VALUES_PER_TURN for width, least in permutes.items()}
        print(f"    {side}: " + ", ".join(f"{cost:.1f} at {width} bits" for width, cost in costs.items()))
        at_3_bits.append(costs[3])
    if sum(at_3_bits) / len(at_3_bits) > MOST_INSTRUCTIONS_AT_3_BITS:
        sys.exit(f"that is more than {MOST_INSTRUCTIONS_AT_3_BITS} on average at 3 bits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the joined source, build/kernels.cl")
    parser.add_argument("ptx", type=Path, help="src/gpu/kernels.ptx")
    given = parser.parse_args()
    sys.setrecursionlimit(10_000)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        checks = [
            pool.submit(check_cuda, given.ptx, target, Path(folder, f"{target}.cubin")) for target in CUDA_TARGETS
        ]
        checks += [pool.submit(check_hip, given.source, target) for target in HIP_TARGETS]
        for check in checks:
            check.result()
        loops = loops_by_kernel(Path(folder, "sm_89.cubin"))
    check_loads(loops)
    check_decode_costs(loops["attend4"])


if __name__ == "__main__":
    main()

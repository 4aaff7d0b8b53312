"""Checks the machine code of the CUDA kernels for sm_80 and sm_90, which needs no GPU.

No kernel may spill registers, row kernels must allow 50% occupancy, and each aligned form must load and
store 128 bits at a time. The kernels that `fuse` writes for tests/traffic.rs must allow 25%.
Run it under tools/with-cuda-sim, which provides ptxas and cuobjdump.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ARCHITECTURES = ["sm_80", "sm_90"]
# These go an element at a time by design: windows, merges and gathers of single values.
SCALAR = re.compile(
    r"_scalar_|^(merge_|join_|pool_(select|gather|backward)|rope_table_|.*_i64$|attention_bias|conv_|resample|nll_)"
    r"|^(cumsum|cell_)"
)
# These write one value for each row or block.
REDUCING = re.compile(r"^(channel_moments|channel_gradient_sums|categorical_loss_rows|sum_)")
# These read nothing, or bytes that are not aligned.
SOURCES = ("uniform_", "dequantize_")
ROW_KERNEL = re.compile(r"_(pack|scalar)_")
# The entry of each module that `fuse` writes. Its accesses are as wide as its tensors allow.
FORMULA = "fused"
# Half of an SM's 2,048 threads share its 65,536 registers.
MAX_ROW_REGISTERS = 64
# A formula may have any size, so its kernel has no such bound, which would make a large one spill.
MAX_FORMULA_REGISTERS = 128


def output_of(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout + result.stderr


def ptx_files(scratch: str) -> list[Path]:
    """The PTX that build.rs makes, and that which `fuse` writes while a test runs."""
    features = f"--features={os.environ.get('CUDA_FEATURES', 'cuda')}"
    test = ["cargo", "test", "--test=traffic", features, "--message-format=json"]
    lines = output_of("env", f"PTXSIM_KEEP_MODULES={scratch}", *test).splitlines()
    messages = [json.loads(line) for line in lines if line.startswith("{")]
    folders = [m["out_dir"] for m in messages if "out_dir" in m and "candle-fused" in m["package_id"]]
    formulas = [path for path in Path(scratch).iterdir() if f".entry {FORMULA}(" in path.read_text()]
    if not formulas:
        sys.exit("the test ran no formula")
    built = [path for path in Path(folders[0]).glob("*.ptx") if ".entry" in path.read_text()]
    return sorted(built) + sorted(formulas)


def check(ptx: Path, architecture: str) -> tuple[int, list[str]]:
    """How many kernels were checked, and their faults."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        report = output_of("ptxas", "-v", "-arch", architecture, "-o", cubin.name, ptx)
        listing = output_of("cuobjdump", "-sass", cubin.name)
    spills = dict(re.findall(r"properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill", report))
    kernels = {code.split()[0]: code for code in listing.split("Function : ")[1:]}
    registers = dict(re.findall(r"properties for (\w+)\n.*\n.*Used (\d+) registers", report))
    faults = []
    for name, code in kernels.items():
        if name.startswith(f"{FORMULA}_"):
            continue
        if spills[name] != "0":
            faults.append(f"{name} spills {spills[name]} bytes on {architecture}")
        most = MAX_FORMULA_REGISTERS if name == FORMULA else MAX_ROW_REGISTERS
        if (name == FORMULA or ROW_KERNEL.search(name)) and int(registers[name]) > most:
            faults.append(f"{name} uses {registers[name]} registers on {architecture}")
        if name == FORMULA or name.endswith("_f64"):
            continue
        wanted = [] if SCALAR.search(name) else ["LDG"] if REDUCING.search(name) else ["LDG", "STG"]
        if name.startswith(SOURCES):
            wanted.remove("LDG")
        # LDGSTS, the asynchronous copy, counts as a load.
        missing = [op for op in wanted if not re.search(rf"{op}[A-Z.0-9]*\.128", code)]
        faults += [f"{name} has no 128-bit {op} on {architecture}" for op in missing]
    return len(kernels), faults


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4) as pool:
        files = ptx_files(scratch)
        jobs = [pool.submit(check, ptx, architecture) for ptx in files for architecture in ARCHITECTURES]
    count = sum(job.result()[0] for job in jobs)
    faults = [fault for job in jobs for fault in job.result()[1]]
    print(*faults, f"{count} kernel builds checked, {len(faults)} faults", sep="\n")
    sys.exit(1 if faults or not count else 0)


if __name__ == "__main__":
    main()

"""Compiles the kernels of real plans with each GPU maker's own compiler, and judges their machine code."""

import argparse
import hashlib
import math
import os
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gpu_compilers
import machine_code
import numpy as np
from gpu_plans import PLANS

from claret.cl_kernels import backends
from claret.cl_kernels.gpu import known_devices
from claret.runtime.opencl import devices, driver
from claret.runtime.opencl.targets import target_of

DEVICES = {  # by the compilers' names for their chips
    "sm_75": "nvidia-t4",
    "sm_80": "nvidia-a100",
    "sm_86": "nvidia-rtx-3090",
    "sm_90": "nvidia-h100",
    "gfx1030": "amd-rdna2-rocm",
    "gfx1100": "amd-rdna3-rocm",
    "gfx1201": "amd-rdna4",
    "gfx90a": "amd-mi250x",
    "gfx942": "amd-mi300x",
    "dg2": "intel-arc-a580",
    "bmg": "intel-arc-b580",
    "tgllp": "intel-iris-xe",
}
USUAL_CHIPS = "sm_86", "gfx1100", "dg2", "tgllp"  # on these, no matmul or attention may spill in its main loop
USUAL_PLANS = r"^(matmul|convolution|attention|token \S+ float32|token (Q4_0|MatMul)|prompt (Q4_|Q8|MatMul)|step)"

FOUR_BIT_TOKENS = r"token (Q4_\w|MatMulNBits) "
MOST_FOR_A_WEIGHT = dict.fromkeys(("sm_86", "gfx1100", "dg2"), 4)  # instructions, in a token's 4-bit matmuls
LEAST_MULTIPLYING = {  # the share of the main loop's instructions
    ("matmul float32", "sm_86"): 0.85,
    ("convolution float32", "sm_86"): 0.75,
    ("matmul float16", "sm_86"): 1 / 4,
    ("matmul float16", "gfx1100"): 1 / 8,
    ("matmul float16", "dg2"): 1 / 20,
}


def backend_for(chip):
    """It uses every intrinsic, as the device would after its self-tests."""
    target = known_devices.simulate(target_of(devices.choose("opencl")), DEVICES[chip])
    is_exact = chip != "tgllp"
    target = replace(target, simulated=False, simulated_lanes=0, exact_division=is_exact, largest_buffer=2**32)
    return backends.create(target, "gpu", self_test_failure=lambda _: "")


def listing_for(chip, backend, launch):
    """The file of a kernel's machine code, which lies beside its source. Later runs find it there."""
    options = f"{driver.options_for(backend.target.exact_division)} {backend.build_options}"
    text = backend.preamble + launch.source
    digest = hashlib.blake2b((options + text).encode(), digest_size=6).hexdigest()
    listing = gpu_compilers.folder() / "listings" / chip / f"{template_of(launch)}_{digest}.txt"
    if not listing.exists():
        listing.parent.mkdir(parents=True, exist_ok=True)
        (source := listing.with_suffix(".cl")).write_text(text)
        try:
            code = gpu_compilers.compile_for(chip, source, options)
        except gpu_compilers.BuildError as error:
            raise gpu_compilers.BuildError(f"{source} does not build:\n{str(error)[-2000:]}") from None
        (unfinished := listing.with_suffix(f".{os.getpid()}")).write_text(code)
        unfinished.replace(listing)
    return listing


def template_of(launch):
    return launch.name.rsplit("_", 2)[0]


def is_matmul_or_attention(launch):
    return bool(launch.flops or re.search("gemm|mma|attention", launch.name))


def instructions_for_a_weight(launch, kernel):
    """The dearest of the innermost loops over weights, and its figure. A kernel may have one for each of its matrices.

    A kernel may state a work-item's weights in one trip. Otherwise its products tell, less those by scales.
    """
    stated = [int(count) for count in re.findall(r"#define WEIGHTS_PER_TRIP (\d+)", launch.source)]
    most = max(map(machine_code.products, kernel.innermost_loops), default=0)
    counts = stated or [2 ** math.floor(math.log2(max(1, most)))]
    costs = []
    for loop in kernel.innermost_loops:
        if possible := [count for count in counts if count <= machine_code.products(loop)]:
            costs.append((loop, sum(instruction.share for instruction in loop) / max(possible)))
    return max(costs, key=lambda pair: pair[1], default=(kernel.main_loop, math.inf))


def judge(chip, title, launch, kernel):
    """What its main loop is like, and the bounds that it misses."""
    loop = kernel.main_loop
    spills = sum(instruction.is_spill for instruction in loop)
    misses = ["it spills in its main loop"] if spills and chip in USUAL_CHIPS else []
    if title.startswith("token") and any(x.stored_dtype == np.uint8 and x.nbytes > 2**16 for x in launch.storages):
        loop, cost = instructions_for_a_weight(launch, kernel)
        figure = f"{cost:.2f} for a weight"
        if re.match(FOUR_BIT_TOKENS, title) and cost > MOST_FOR_A_WEIGHT.get(chip, math.inf):
            misses.append(f"a weight takes more than {MOST_FOR_A_WEIGHT.get(chip)} instructions")
    else:
        on_units = machine_code.matrix_instructions(loop)
        count = on_units or sum(instruction.products > 0 for instruction in loop)
        share = count / max(1, len(loop))
        figure = f"{count} {'matrix instructions' if on_units else 'multiply'} ({share:.1%})"
        least = LEAST_MULTIPLYING.get((title, chip), 0)
        if share < least or (least and "float16" in title and not on_units):
            misses.append(f"less than {least:.1%} of its main loop multiplies")
    mix = ", ".join(f"{count} {opcode}" for opcode, count in Counter(x.opcode for x in loop).most_common(10))
    return f"main loop of {len(loop)}: {figure}, {spills} for spills\n      {mix}", misses


def report(chip, plans, kernels, pool):
    """The bounds that are missed. A kernel is shown for the first plan that has it."""
    backend = backend_for(chip)
    shown = set()
    missed = []
    for title in plans:
        wanted = {x.name: x for x in PLANS[title](backend) if kernels(x)}
        launches = [x for name, x in wanted.items() if name not in shown or (title, chip) in LEAST_MULTIPLYING]
        shown.update(wanted)
        listings = [pool.submit(listing_for, chip, backend, launch) for launch in launches]
        if launches:
            print(f"{chip}: {title}")
        for launch, listing in zip(launches, listings, strict=True):
            try:
                misses = describe(chip, title, launch, listing.result())
            except gpu_compilers.BuildError as error:
                print(error)
                misses = ["it does not build"]
            missed += [f"{chip}: {title}: {template_of(launch)}: {miss}" for miss in misses]
        sys.stdout.flush()
    return missed


def describe(chip, title, launch, listing):
    """Print a kernel's figures, and return the bounds that it misses."""
    kernel = machine_code.read(gpu_compilers.maker_of(chip), listing.read_text())
    memory = f"{kernel.scratch} B spilled, {kernel.local_memory} B local"
    print(f"  {listing.stem}: {kernel.registers} registers, SIMD{kernel.simd}, {memory}")
    if not is_matmul_or_attention(launch):
        return []
    text, misses = judge(chip, title, launch, kernel)
    print(f"    {text}")
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", default=USUAL_CHIPS, help=f"of {', '.join(DEVICES)}; tgllp is Iris Xe")
    parser.add_argument("--plans", default=USUAL_PLANS, help="a regular expression for their titles")
    parser.add_argument("--kernels", help="one for their names; by default, matmuls and attention")
    parser.add_argument("--list", action="store_true", help="print the titles of all plans")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many compilers run at once")
    args = parser.parse_args()
    if args.list:
        print(*PLANS, sep="\n")
        return
    if unknown := set(args.chips) - set(DEVICES):
        parser.error(f"the chips are {', '.join(DEVICES)}, not {min(unknown)}")
    if not (plans := [title for title in PLANS if re.search(args.plans, title)]):
        parser.error(f"no plan's title matches {args.plans}; --list prints them")
    kernels = is_matmul_or_attention if args.kernels is None else lambda launch: re.search(args.kernels, launch.name)
    with ThreadPoolExecutor(args.jobs) as pool:
        missed = [miss for chip in args.chips for miss in report(chip, plans, kernels, pool)]
    print(f"The sources and listings are in {gpu_compilers.folder() / 'listings'}.")
    if missed:
        sys.exit("\n  ".join(["These miss their bounds:", *missed]))


if __name__ == "__main__":
    main()

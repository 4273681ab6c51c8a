"""Reads the listing of one kernel, from any of the three makers: its registers, its spills and its loops."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Instruction(NamedTuple):
    opcode: str
    products: float = 0  # for one work-item, on floats or as a dot product of integers
    is_matrix: bool = False
    is_spill: bool = False  # it moves a spilled register, or an element of a private array that is kept in memory
    targets: tuple[str, ...] = ()  # the labels that it may jump to
    falls_through: bool = True
    share: float = 1  # of the work-items; Intel issues some instructions once for each half of a wide thread


@dataclass(frozen=True)
class Kernel:
    registers: int
    simd: int  # the work-items of one hardware thread
    scratch: int  # bytes of spills and private arrays; for each work-item, but on Intel for each hardware thread
    local_memory: int  # bytes
    loops: list[list[Instruction]]  # each with the loops inside it

    @property
    def main_loop(self):
        """The outermost of the loops that multiply most."""
        return max(self.loops, key=lambda loop: (matrix_instructions(loop), products(loop), len(loop)), default=[])

    @property
    def innermost_loops(self):
        members = [set(map(id, loop)) for loop in self.loops]
        return [loop for loop, own in zip(self.loops, members, strict=True) if not any(x < own for x in members)]


def products(loop):
    return sum(instruction.products for instruction in loop)


def matrix_instructions(loop):
    return sum(instruction.is_matrix for instruction in loop)


def read(maker, listing):
    return {"nvidia": _read_nvidia, "amd": _read_amd, "intel": _read_intel}[maker](listing)


def _read_nvidia(listing):
    def parse(line):
        if not (found := re.search(r"\*/\s+(@!?\w+ +)?([A-Z]\w*)(\S*)([^;]*);", line)):
            return None
        predicate, opcode, suffixes, operands = found.groups()
        is_conditional = bool(predicate or re.search(r"\bU?P\d", operands) or "DIV" in suffixes)
        width = re.search(r"\.(64|128|[US]8|[US]16)\b", suffixes) if opcode.startswith(("LD", "ST")) else None
        return Instruction(
            opcode + (width[0] if width else ""),
            {"FFMA": 1, "FMUL": 1, "HFMA2": 2, "HMUL2": 2, "IDP": 4 if "4A" in suffixes else 2}.get(opcode, 0),
            is_matrix=opcode in ("HMMA", "IMMA"),
            is_spill=opcode in ("LDL", "STL"),
            targets=tuple(re.findall(r"`\((\.L\w+)\)", operands)) if opcode in ("BRA", "CALL") else (),
            falls_through=is_conditional or opcode not in ("BRA", "EXIT", "RET"),
        )

    return Kernel(
        registers=_number(r"Used (\d+) reg", listing),
        simd=32,
        scratch=_number(r"(\d+) bytes stack frame", listing),
        local_memory=_number(r"(\d+) bytes smem", listing),
        loops=_loops(listing, parse),
    )


def _read_amd(listing):
    def products_of(opcode):
        if dot := re.match(r"v_(?:dual_)?dot(\d)", opcode):
            return int(dot[1])
        return (2 if "_pk_" in opcode else 1) if re.match(r"v_(dual_|pk_)?(fma|mac|mad|mul)\w*_f(16|32)", opcode) else 0

    def parse(line):
        if not (found := re.match(r"\t([a-z]\w*?)(?:_e32|_e64)?\b(.*)", line)):
            return None
        opcode, operands = found.groups()
        return Instruction(
            opcode,
            sum(map(products_of, [opcode, *re.findall(r":: (\w+)", operands)])),
            is_matrix=opcode.startswith(("v_wmma", "v_mfma")),
            is_spill=opcode.startswith(("scratch_", "buffer_load", "buffer_store")),
            targets=tuple(re.findall(r"\.L\w+", operands)) if "branch" in opcode else (),
            falls_through=opcode not in ("s_branch", "s_endpgm"),
        )

    return Kernel(
        registers=_number(r"\.vgpr_count: +(\d+)", listing),
        simd=_number(r"\.wavefront_size: +(\d+)", listing),
        scratch=_number(r"\.private_segment_fixed_size: +(\d+)", listing),
        local_memory=_number(r"\.group_segment_fixed_size: +(\d+)", listing),
        loops=_loops(listing, parse),
    )


def _read_intel(listing):
    listing = listing[re.search(r"- name: +(?!Intel_Symbol_Table)\w+\n +(user_attr|execution_env)", listing).start() :]
    simd = _number(r"simd_size: +(\d+)", listing)
    scratch = _number(r"spill_size: +(\d+)", listing) + _number(r"private_size: +(\d+)", listing)

    def parse(line):
        if not (found := re.match(r"(\(\S+\))? +([a-z][\w.]*) *(?:\((\d+)\|M\d+\))? *(.*)", line)):
            return None
        predicate, opcode, lanes, operands = found.groups(default="")
        kind = opcode.partition(".")[0]
        share = int(lanes) / simd if lanes and "W" not in predicate else 1
        is_float = re.match(r"(\(sat\))?\S+:h?f\b", operands)
        is_workaround = re.match(r"(r\d+):\w+ +null:\w+ +\1:", operands)  # a dpas whose result nothing reads
        is_jump = kind in ("goto", "jmpi", "while", "break", "if", "else")
        return Instruction(
            opcode,
            (4 if kind == "dp4a" else 1 if kind in ("mad", "mul") and is_float else 0) * int(lanes or 0) / simd,
            is_matrix=kind in ("dpas", "dpasw") and not is_workaround,
            is_spill=bool(scratch and kind == "send" and re.search(r"\bb?ss\[|scratch", operands)),
            targets=tuple(re.findall(r"\bL\d+", operands)) if is_jump else (),
            falls_through="EOT" not in operands and (kind != "jmpi" or "f" in predicate),
            share=min(1, max(share, 0.5)) if simd == 32 else 1,
        )

    code = listing[listing.index("\nL0:") :]
    registers = _number(r"grf_count: +(\d+)", listing)
    return Kernel(registers, simd, scratch, _number(r"slm_size: +(\d+)", listing), _loops(code, parse))


def _loops(listing, parse):
    """Compilers move rare blocks out of line, so a backward jump alone does not show a loop."""
    blocks, successors = _flow_graph(listing, parse)
    predecessors = [[] for _ in blocks]
    for block, following in enumerate(successors):
        for successor in following:
            predecessors[successor].append(block)

    def cycles(among):
        """Each strongly connected set, and those that remain in it without its entry."""
        left = set(among)
        for block in sorted(among):
            if block in left and (cycle := _reach(block, predecessors, _reach(block, successors, left))):
                yield cycle
                entry = min(x for x in cycle if not cycle.issuperset(predecessors[x]))
                yield from cycles(cycle - {entry})
                left -= cycle
            left.discard(block)

    reachable = _reach(0, successors, range(len(blocks)))
    return [[instruction for block in sorted(cycle) for instruction in blocks[block]] for cycle in cycles(reachable)]


def _reach(start, edges, among):
    found = set()
    waiting = list(edges[start])
    while waiting:
        if (block := waiting.pop()) in among and block not in found:
            found.add(block)
            waiting += edges[block]
    return found


def _flow_graph(listing, parse):
    """The basic blocks, and for each the numbers of those that can follow it."""
    blocks = [[]]
    labels = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.?L\w+):", line):
            labels[label[1]] = len(blocks)
            blocks.append([])
        elif instruction := parse(line):
            blocks[-1].append(instruction)
            if instruction.targets or not instruction.falls_through:
                blocks.append([])
    successors = []
    for at, block in enumerate(blocks):
        last = block[-1] if block else Instruction("")
        following = [at + 1] if last.falls_through and at + 1 < len(blocks) else []
        successors.append(following + [labels[target] for target in last.targets])
    return blocks, successors


def _number(pattern, text):
    return int(found[1]) if (found := re.search(pattern, text)) else 0

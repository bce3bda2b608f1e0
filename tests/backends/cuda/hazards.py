"""Finds races with Hopper's asynchronous matrix instruction (`wgmma`) in a kernel's machine code.

The instruction reads its operands some time after it is issued. Neither Triton nor ptxas makes
sure that they are left alone until then, and `compute-sanitizer` does not watch registers. So this
follows every path through the code, and reports:

- a write to a register that an instruction in flight takes as its left operand;
- a copy to shared memory that no barrier separates from the wait before it, where the instruction
  was in flight at an earlier barrier. Triton takes that barrier to have ended the read, but only
  the wait does, and only for its own four warps.

It also reports a barrier in shared memory that is set up and never used. Triton gives its bytes to
other data without invalidating it, which PTX leaves undefined.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

from triton import knobs

_LINE = re.compile(r"^(\.L_x_\d+):|/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?\s*(\S+) ?(.*?) ?;", re.M)
_READS_FIRST_OPERAND = ("BAR", "BRX", "NANOSLEEP", "RET", "WARPSYNC")
_PREDICATE_COMES_FIRST = ("ATOM", "LOP3", "SHFL")
_OLDEST = 64  # ages stop here, so that loops converge; no wait leaves so many groups in flight


class Instruction(NamedTuple):
    address: str
    is_conditional: bool
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{self.address}: {self.opcode} {', '.join(self.operands)}"


class Read(NamedTuple):
    """The operands of one instruction in flight."""

    registers: range  # empty if all are in shared memory
    age: int = 0  # the groups committed since it was issued
    crossed_barrier: bool = False


class State(NamedTuple):
    reads: frozenset[Read]
    needs_barrier: bool

    def merged(self, other):
        return State(self.reads | other.reads, self.needs_barrier or other.needs_barrier)


def find_hazards(binary):
    """A line for each instruction of a compiled Triton kernel that races."""
    if "wgmma.mma_async" not in binary.asm["ptx"]:
        return []
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    # Specialised warps hand their buffers over through barriers of their own.
    shares_buffers = binary.metadata.num_warps > 4 and "warp_specialize" not in binary.asm["ttgir"]
    code, states = _follow(listing)
    hazards = [f"{binary.name} never uses the barriers {it}" for it in _unused_barriers(binary)]
    for place, state in sorted(states.items()):
        if _written(code[place]) & {each for read in state.reads for each in read.registers}:
            hazards.append(f"{binary.name} overwrites an operand in flight at {code[place]}")
        if shares_buffers and state.needs_barrier and code[place].opcode.startswith("LDGSTS"):
            hazards.append(f"{binary.name} copies before all warps have waited at {code[place]}")
    return hazards


def _unused_barriers(binary):
    """The allocations of barriers in Triton's IR that are only indexed and initialised."""
    owners, used = {}, set()
    for line in binary.asm["ttgir"].splitlines():
        names = re.findall(r"%[\w#]+", line)
        if "local_alloc" in line and "x1xi64" in line:
            owners[names[0]] = names[0]
        elif "memdesc_index" in line and names[1] in owners:
            owners[names[0]] = owners[names[1]]
        elif "init_barrier" not in line:
            used |= {owners.get(name) for name in names}
    return sorted(set(owners.values()) - used)


def _follow(listing):
    """The instructions, and by their place the state before each that can be reached."""
    code, labels = [], {}
    for label, address, condition, opcode, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(Instruction(address, bool(condition), opcode, operands.split(", ")))
    states, pending = {0: State(frozenset(), False)}, [0]
    while pending:
        place = pending.pop()
        after = _execute(code[place], states[place])
        for following in _successors(code[place], place, labels):
            merged = states[following].merged(after) if following in states else after
            if following < len(code) and merged != states.get(following):
                states[following] = merged
                pending.append(following)
    assert any("GMMA" in each.opcode for each in code), "the listing's format has changed"
    unreached = [each for i, each in enumerate(code) if "GMMA" in each.opcode and i not in states]
    assert not unreached, f"no path was found to {unreached[0]}"
    return code, states


def _successors(instruction, place, labels):
    targets = [labels[name] for name in re.findall(r"\.L_x_\d+", " ".join(instruction.operands))]
    if instruction.opcode.startswith("BSSY"):  # names where threads meet again, and does not jump
        targets = []
    leaves = instruction.opcode in ("EXIT", "BRX") or (
        instruction.opcode == "BRA" and len(instruction.operands) == 1
    )
    return targets if leaves and not instruction.is_conditional else [*targets, place + 1]


def _execute(instruction, state):
    opcode, operands, reads = instruction.opcode, instruction.operands, state.reads
    if "GMMA" in opcode:
        first = _register(operands[1])
        reads |= {Read(range(0) if first is None else range(first, first + 4))}
        if "gsb0" in operands:  # it commits a group
            reads = frozenset(read._replace(age=min(read.age + 1, _OLDEST)) for read in reads)
        return state._replace(reads=reads)
    if opcode.startswith("WARPGROUP.DEPBAR") and not instruction.is_conditional:
        ended = {read for read in reads if read.age > int(operands[1], 16)}
        return State(reads - ended, state.needs_barrier or any(r.crossed_barrier for r in ended))
    if opcode.startswith("BAR.SYNC"):
        return State(frozenset(read._replace(crossed_barrier=True) for read in reads), False)
    return state


def _written(instruction):
    opcode, operands = instruction.opcode, instruction.operands
    skips = opcode.startswith(_PREDICATE_COMES_FIRST) and operands[0].startswith("P")
    first = _register(operands[skips])
    if first is None or "GMMA" in opcode or opcode.startswith(_READS_FIRST_OPERAND):
        return set()
    parts = set(opcode.split("."))
    if parts & {"128", "HMMA"} or parts >= {"LDSM", "4"}:
        return set(range(first, first + 4))
    is_pair = parts & {"64", "WIDE"} or parts >= {"LDSM", "2"} or parts == {"CS2R"}
    return set(range(first, first + (2 if is_pair else 1)))


def _register(operand):
    match = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return int(match[1]) if match else None

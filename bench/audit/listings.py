"""Reads kernels out of NVIDIA's and AMD's disassembly, into one form."""

import re
from typing import NamedTuple

_SASS_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128}
_AMD_BITS = {"dwordx4": 128, "dwordx3": 96, "dwordx2": 64, "dword": 32, "short": 16, "byte": 8}


class Instruction(NamedTuple):
    cost: int = 1
    goes_on: bool = True  # To the next instruction, at least sometimes.
    jumps_to: int | None = None
    call: bool = False  # Its cost includes the subroutine's.
    atomic: bool = False
    product: bool = False  # It runs on the matrix units.
    loads: int = 0  # Bits of global memory.
    stores: int = 0


class Kernel(NamedTuple):
    code: list[Instruction]
    registers: int
    spilled: int  # Bytes of local memory for each thread, whatever they hold.


def _sass(text: str) -> list[Instruction]:
    rows = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?\s*([\w.]+)([^;]*);", text)
    index = {int(row[0], 16): i for i, row in enumerate(rows)}
    code = []
    for _, guard, opcode, operands in rows:
        name, *modifiers = opcode.split(".")
        optional = bool(guard or (name in ("BRA", "EXIT") and re.search(r"P\d|UR\d|~", operands)))
        bits = next((_SASS_BITS[m] for m in modifiers if m in _SASS_BITS), 32)
        if name in ("BRA", "CALL"):
            target = index[int(re.findall(r"0x[0-9a-f]+", operands)[-1], 16)]
            ends = (i for i in range(target, len(rows)) if rows[i][2][:3] in ("RET", "EXI"))
            if name == "CALL" and rows[end := next(ends)][2].startswith("RET"):
                code.append(Instruction(1 if guard else 2 + end - target, call=not guard))
            else:  # A call that never returns is a long jump.
                code.append(Instruction(goes_on=optional, jumps_to=target))
        elif name in ("BRX", "JMX"):
            raise ValueError("The audit cannot follow a jump table. Turn the switch into ifs.")
        elif name in ("EXIT", "RET"):
            code.append(Instruction(goes_on=optional))
        else:
            loads, stores = bits * (name == "LDG"), bits * (name == "STG")
            kind = {"atomic": name.startswith("ATOM"), "product": name.endswith("MMA")}
            code.append(Instruction(**kind, loads=loads, stores=stores))
    return code


def from_cuobjdump(text: str) -> dict[tuple[str, str], Kernel]:
    """Read ``cuobjdump -res-usage -sass``. The keys are such as ``("sm_90", name)``."""
    kernels, usage, target = {}, {}, ""
    for part in re.split(r"(?=Resource usage:|code for sm_|Function : )", text):
        if part.startswith("Resource usage:"):
            found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)", part)
            usage = {name: (int(r), int(stack) + int(local)) for name, r, stack, local in found}
        elif part.startswith("code for"):
            target = part.split()[2].rstrip("a")
        elif part.startswith("Function : "):
            name = part.split()[2]
            kernels[target, name] = Kernel(_sass(part), *usage[name])
    return kernels


def from_amdgcn(text: str) -> Kernel:
    """Scalar instructions cost nothing: they issue beside the vector ones, once for 64 threads."""
    rows: list[list[str]] = []
    labels = {}
    for words in map(str.split, text.splitlines()):
        if words and re.fullmatch(r"\.LBB\w+:", words[0]):
            labels[words[0][:-1]] = len(rows)
        elif words and re.match(r"(s|v|ds|global|buffer|flat|scratch)_\w+$", words[0]):
            rows.append(words)
    code = []
    for opcode, *operands in rows:
        if re.match(r"s_c?branch", opcode):
            code.append(Instruction(0, opcode != "s_branch", labels[operands[0]]))
        elif "_atomic_" in opcode:
            code.append(Instruction(atomic=True))
        elif access := re.match(r"(?:global|buffer|flat)_(load|store)_[us]?([a-z0-9]+)", opcode):
            bits, load = _AMD_BITS.get(access[2], 16), access[1] == "load"
            code.append(Instruction(loads=bits * load, stores=bits * (not load)))
        else:
            code.append(Instruction(int(not opcode.startswith("s_")), opcode != "s_endpgm"))
    registers, spilled = (
        int(re.findall(rf"\.{field}:\s+(\d+)", text)[0])
        for field in ("vgpr_count", "private_segment_fixed_size")
    )
    return Kernel(code, registers, spilled)

"""ARM machine code as the pipeline sees it: the unit, and the registers read and written.

Capstone gives the text. The operands are read from that, so that assembly as written is read alike.
"""

import re
from functools import cache
from typing import Literal

import capstone  # type: ignore[import-untyped]

from edgepack.hardware.pipeline import Instruction, Unit

InstructionSet = Literal["a64", "a32", "thumb"]

_CONDITION = "(?:eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)"
# The first that matches a mnemonic's beginning. ARMv7's have lost their v, and those of floats gained an f.
_VECTOR_UNITS: list[tuple[str, Unit]] = [
    (r"f?(cvt|rint)|[su]cvtf|f?r(ecpe|sqrte)|frecpx", "convert"),
    (r"fn?(ml[as]|madd|msub|fn?m[as])|fr(ecps|sqrts)", "multiply_add"),
    (r"f(div|sqrt)", "float_divide"),
    (r"tbl", "lookup"),
    (r"tbx", "merging_lookup"),
    (r"f?(zip|uzp|trn|ext|rev|dup|ins|swp)", "permute"),
    (r"f(?!mov|abs|neg)", "float"),
    (r"[su]*dot", "dot"),
    (r"[sup]?(qd)?(mul|ml[as])l", "long_multiply"),
    (r"s?qr?dm", "high_multiply"),
    (r"p?mul|ml[as]", "multiply"),
    (r"[su]?(adalp|addlp|padal|paddl|aba|r?sra)|[su]?(add|max|min)l?v", "pair_add"),
    (r"[su]?(qr?|r)(sh[lr]|xt|movu?n)", "saturating_shift"),
    (r"[su]?(sh[lr]|xt|mov[ln])|s[lr]i", "shift"),
    (r"cnt|cl[sz]", "count"),
]
_ACCUMULATES = re.compile(
    r"f?n?[su]?(qr?d)?(ml[as]|fn?m[as]$|adalp|padal|aba|r?sra)|[su]*dot|b(sl|if|it)$|s[lr]i$|tbx|mov[kt]|bf[ic]|bfxil"
    r"|(?!trn).*n2$"
)
_COMPARES = re.compile(r"(f?c?cmpe?|c?cmn|tst|teq)" + _CONDITION + "?$")
_BRANCHES = re.compile(rf"(b|bl|bl?[xr]|ret|[ct]bn?z|tb[bh]|svc){_CONDITION}?$")
_SETS_FLAGS = re.compile(r"(add|sub|and|bic|neg|adc|sbc|rsb|orr|eor|mov|mvn|ls[lr]|asr|mul)s$")
_READS_FLAGS = re.compile(r"f?cs(el|inc|inv|neg|et)|cinc|cneg|f?ccm|adc|sbc")
_REGISTER = {
    True: re.compile(r"\b(?:([xwvqdshb])(\d+)(?:\.(\d*)([bhsd]))?|sp)\b"),
    False: re.compile(r"\b(?:([rqds])(\d+)()()|sp|lr|ip|fp|sl|sb)\b"),
}
_BYTES = {"b": 1, "h": 2, "s": 4, "d": 8, "q": 16}


@cache
def _disassembler(instruction_set: InstructionSet) -> capstone.Cs:
    if instruction_set == "a64":
        return capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    mode = capstone.CS_MODE_THUMB if instruction_set == "thumb" else capstone.CS_MODE_ARM
    return capstone.Cs(capstone.CS_ARCH_ARM, mode | capstone.CS_MODE_V8)


def _operands(text: str, is_64_bit: bool) -> list[tuple[tuple[str, ...], int]]:
    """Return each named register's labels, and its bytes if it is a vector register, or else 0."""
    found: list[tuple[tuple[str, ...], int]] = []
    for match in _REGISTER[is_64_bit].finditer(text):
        kind, number, lanes, element = match.groups()
        if kind in (None, "x", "w", "r"):
            found.append(((f"r{number}" if kind else match[0],), 0))
        elif is_64_bit:
            found.append(((f"v{number}",), int(lanes or 1) * _BYTES[element or kind]))
        else:
            halves = {"q": (2 * int(number), 2 * int(number) + 1), "d": (number,)}
            labels = tuple(f"d{half}" for half in halves[kind]) if kind in halves else (match[0],)
            found.append((labels, _BYTES[kind]))
    return found


def _labels(operands: list[tuple[tuple[str, ...], int]]) -> tuple[str, ...]:
    return tuple(label for labels, _ in operands for label in labels)


def _transfer(name: str, text: str, is_64_bit: bool) -> Instruction:
    loads = name.lstrip("v").startswith(("ld", "pop"))
    if name.lstrip("v").startswith(("push", "pop")):
        data, address = text, "sp!"
    elif re.match("v?(ld|st)m", name):
        address, _, data = text.partition(",")
    else:
        data, _, address = text.rpartition(", [") if ", [" in text else (text, "", "")
    moved, bases = _operands(data, is_64_bit), _labels(_operands(address, is_64_bit))
    advances = bases[:1] if "!" in address or "]," in address else ()
    vectors, by_lane = sum(size for _, size in moved) / 16, "[" in data or bool(re.fullmatch(r"ld\dr", name))
    unit: Unit
    if not vectors:
        unit, size = "load" if loads else "store", max(1, len(moved) / 2)
    elif not loads:
        unit, size = "vector_store", len(moved) / 4 if by_lane else vectors
    elif by_lane or vectors <= 0.5:
        unit, size = "half_load", int(name[-2] if re.fullmatch(r"ld\dr", name) else 1)
    else:
        unit, size = "structure_load" if re.match("v?ld[234]", name) else "vector_load", vectors
    if not loads:
        return Instruction(unit, bases + _labels(moved), (), size, advances)
    merged = _labels(moved) if re.search(r"\[\d", data) else ()
    return Instruction(unit, bases + merged, _labels(moved), size, advances)


@cache
def decode(code: bytes, instruction_set: InstructionSet) -> Instruction:
    """Decode one instruction. One that Capstone does not know counts as the slowest vector multiply."""
    for _, _, mnemonic, text in _disassembler(instruction_set).disasm_lite(code, 0):
        return parse(f"{mnemonic} {text}", instruction_set, len(code))
    return Instruction("high_multiply")


@cache
def parse(line: str, instruction_set: InstructionSet, length: int = 4) -> Instruction:
    """Decode a line of assembly, whose lists of registers must be written out."""
    mnemonic, _, text = line.partition(" ")
    if re.search(r"\{[^}]*-", text):
        raise ValueError(f"write out the registers of {line!r}")
    is_64_bit, (name, _, suffix) = instruction_set == "a64", mnemonic.partition(".")
    if re.match("v?(ld|st|push|pop)", name):
        return _transfer(name, text, is_64_bit)
    operands = _operands(text, is_64_bit)
    if name.startswith(("prf", "pld", "pli")):
        return Instruction("prefetch", _labels(operands))
    if _BRANCHES.match(name):
        is_conditional = re.search(_CONDITION + "$", mnemonic.removesuffix(".w"))
        return Instruction("branch", _labels(operands) + (("flags",) if is_conditional else ()))
    size = max((size for _, size in operands), default=0) / 16
    if size and not is_64_bit:
        name = ("f" if suffix.startswith("f") else "") + name[1:]
    first = text.partition(",")[0]
    results = 0 if _COMPARES.match(name) or first.endswith("zr") else 1
    if not is_64_bit and re.match("f?(zip|uzp|trn|swp)" if size else "[su]m(ul|la)l$", name):
        results = 2
    writes, reads = _labels(operands[:results]), _labels(operands[results:])
    if _ACCUMULATES.match(name) or "[" in first or (len(operands) == results and "mov" not in name):
        reads += writes if "mvn" not in name and "adr" not in name else ()
    elif instruction_set == "thumb" and length == 2 and text.count(",") == 1 and "mov" not in name:
        reads += writes
    if not size:
        writes += ("flags",) if _COMPARES.match(name) or _SETS_FLAGS.match(name) else ()
        reads += ("flags",) if _READS_FLAGS.match(name) else ()
        if re.match("[su]?(mul|ml[as]|madd|msub|mneg)", name):
            return Instruction("integer_multiply", reads, writes)
        return Instruction("divide" if "div" in name else "integer", reads, writes)
    if not operands[0][1]:
        return Instruction("extract", reads, writes)
    if any(not size for _, size in operands):
        return Instruction("insert", reads, writes)
    units: list[Unit] = [unit for pattern, unit in _VECTOR_UNITS if re.match(pattern, name)]
    unit: Unit = units[0] if units else "simple"
    if unit in ("lookup", "merging_lookup"):
        size *= len(operands) - 2
    return Instruction(unit, reads, writes, size * results or size)

"""Translates a PTX module to C++ for the simulator, one statement for each instruction.

instructions.h gives the instructions their meaning. Whatever is not listed here is an error.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

INTEGER = "[us](?:16|32|64)"
BITS = "b(?:16|32|64)"
FLOAT = "f(?:32|64)"
ANY_INTEGER = "[us](?:8|16|32|64)"

# Instructions that compute one register: their names and types, and their operands' types, in
# which T is the instruction's own.
COMPUTING = [
    ("mov", f"{INTEGER}|{BITS}|{FLOAT}|pred", "T"),
    ("add|sub|mul.lo|min|max", INTEGER, "T T"),
    ("neg", "s(?:16|32|64)", "T"),
    ("div", "u(?:32|64)", "T T"),
    ("mul.wide|mul.hi", "[us](?:16|32)", "T T"),
    ("mad.lo", INTEGER, "T T T"),
    ("mad.wide", "[us]32", "T T u64"),
    ("and|or|xor", f"{BITS}|pred", "T T"),
    ("not", f"{BITS}|pred", "T"),
    ("clz", "b(?:32|64)", "T"),
    ("shl", BITS, "T u32"),
    ("shr", INTEGER, "T u32"),
    ("bfe", "u(?:32|64)", "T u32 u32"),
    ("bfi", "b(?:32|64)", "T T u32 u32"),
    ("prmt", "b32", "T T T"),
    ("selp", f"{INTEGER}|{BITS}|{FLOAT}", "T T pred"),
    ("setp.(?:eq|ne|lt|le|gt|ge)", f"{INTEGER}|{FLOAT}", "T T"),
    ("setp.(?:eq|ne)", BITS, "T T"),
    ("setp.(?:gtu|nan)", FLOAT, "T T"),
    ("abs", FLOAT, "T"),
]
CONVERSIONS = [
    f"cvt.{ANY_INTEGER}.{ANY_INTEGER}",
    "cvt.(?:f32.f16|f64.f32|rn.f16.f32)",
    f"cvt.r[nz].(?:f32.f64|{FLOAT}.{INTEGER})",
    f"cvt.rzi.{INTEGER}.{FLOAT}",
]
CPP_KEYWORDS = {"and", "or", "xor", "not"}
SPACES = {"param": "Parameter", "shared": "Shared", "global": "Global", "global.nc": "Global"}
SPECIAL_REGISTERS = {"%tid.x": "threadIdx.x", "%ctaid.x": "blockIdx.x", "%nctaid.x": "gridDim.x"}
HEADER = [".version 8.0", ".target sm_50", ".address_size 64"]
# A register that is read before it is written holds this, or as much of it as fits.
GARBAGE = "0xCDCDCDCDCDCDCDCDull"


class UnknownPtxError(Exception):
    pass


class Kernel:
    """One entry point, translated a line at a time."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.parameter_size = self.shared_size = self.most_threads = 0
        self.depth = 0
        self.statements: list[str] = []
        self.symbols = dict(SPECIAL_REGISTERS)
        self.uncounted = 0
        self.mentions: Counter[str] = Counter()
        self.atomic_results: list[str] = []

    def add(self, text: str, line: int) -> None:
        if text in ("{", "}"):
            self.depth += 1 if text == "{" else -1
            self.statements.append(text)
        elif label := re.fullmatch(r"\$(\w+):", text):
            self.statements += [self.count(), f"[[maybe_unused]] {label[1]}:;"]
        elif text.startswith("."):
            self.declare(text)
        elif parts := re.fullmatch(r"(?:@(!?)(\S+) )?([\w.]+)(?: (.*))?;", text):
            negation, guard, opcode, operands = parts.groups()
            self.uncounted += 1
            if opcode.startswith(("bra", "ret")):
                self.statements.append(self.count())
            split = re.findall(r"\{.*?\}|[^, ]+", operands or "")
            condition = f"if ({negation}{self.value(guard)}) " if guard else ""
            self.statements.append(f"{condition}{{ {self.instruction(opcode, split, line)} }}")
        elif text != ")":
            raise UnknownPtxError(text)

    def count(self) -> str:
        """Counts the instructions since the last label or branch, skipped ones included."""
        count, self.uncounted = self.uncounted, 0
        return f"run += {count};"

    def declare(self, text: str) -> None:
        if found := re.fullmatch(r"\.reg \.(pred|[bf](?:16|32|64)) (%?\w+)(?:<(\d+)>)?;", text):
            kind, stem, count = found.groups()
            names = [f"{stem}{n}" for n in range(int(count))] if count else [stem]
            self.symbols |= {name: name.replace("%", "") + "_" for name in names}
            kind = kind.replace("f", "b")
            variables = ", ".join(f"{self.symbols[name]} = {kind}({GARBAGE})" for name in names)
            self.statements.append(f"[[maybe_unused]] {kind} {variables};")
        elif found := re.fullmatch(r"\.param \.align 8 \.b8 (\w+_param_0)\[(\d+)\]", text):
            self.symbols[found[1]], self.parameter_size = "0", int(found[2])
        elif found := re.fullmatch(r"\.shared \.align (\d+) \.b8 (\w+)\[(\d+)\];", text):
            start = self.shared_size + -self.shared_size % int(found[1])
            self.symbols[found[2]], self.shared_size = str(start), start + int(found[3])
        elif found := re.fullmatch(r"\.maxntid (\d+), 1, 1", text):
            self.most_threads = int(found[1])
        elif text != '.pragma "nounroll";':
            raise UnknownPtxError(text)

    def value(self, operand: str) -> str:
        if operand in self.symbols:
            self.mentions[operand] += 1
            return self.symbols[operand]
        if re.fullmatch(r"-?(?:0|[1-9]\d*)", operand):
            return f"{int(operand) % 2**64}ull"
        if re.fullmatch(r"0(?:f[0-9A-F]{8}|d[0-9A-F]{16})", operand):
            return f"0x{operand[2:]}ull"
        raise UnknownPtxError(operand)

    def values(self, operand: str) -> list[str]:
        return [self.value(each.strip()) for each in operand.strip("{}").split(",")]

    def address(self, operand: str) -> str:
        base, _, offset = operand.strip("[]").partition("+")
        sum_ = f"{self.value(base)} + {self.value(offset or '0')}"
        return f"u32({sum_})" if re.fullmatch(r"%r\d+", base) else sum_

    def instruction(self, opcode: str, operands: list[str], line: int) -> str:
        match opcode, operands:
            case "ret", []:
                return "return;"
            case "bra" | "bra.uni", [label]:
                return f"goto {label.removeprefix('$')};"
            case "bar.sync", ["0"]:
                return "sim::barrier();"
            case "cvta.to.global.u64", [result, address]:
                return f"{self.value(result)} = {self.value(address)};"
            case "atom.and.b32" | "atom.or.b32", [result, address, bits]:
                self.atomic_results.append(result)
                function = opcode.removesuffix(".b32").replace(".", "_")
                return f"{function}({self.address(address)}, {self.value(bits)}, {line});"
            case "mov.b32" | "mov.b64", [result, source] if "{" in result + source:
                return self.regroup(int(opcode[-2:]), self.values(result), self.values(source))
        access = rf"(ld|st)\.({'|'.join(SPACES)})(?:\.v[24])?\.({ANY_INTEGER}|{BITS})"
        if found := re.fullmatch(access, opcode):
            return self.access(found[1] == "st", SPACES[found[2]], found[3], operands, line)
        return self.computation(opcode, operands)

    def regroup(self, bits: int, results: list[str], sources: list[str]) -> str:
        """Joins registers into one or splits one, lowest part first."""
        whole = " | ".join(
            f"u64({source}) << {at * bits // len(sources)}" for at, source in enumerate(sources)
        )
        parts = (
            f"{part} = whole >> {at * bits // len(results)};" for at, part in enumerate(results)
        )
        return f"const u64 whole = {whole}; {' '.join(parts)}"

    def access(self, is_write: bool, space: str, kind: str, operands: list[str], line: int) -> str:
        address, registers = operands if is_write else reversed(operands)
        items = self.values(registers)
        arguments = f"{self.address(address)}, {len(items)}, {str(is_write).lower()}, {line}"
        moves = (
            f"at[{n}] = {kind}({item});" if is_write else f"{item} = at[{n}];"
            for n, item in enumerate(items)
        )
        return f"auto *at = reach<{kind}>(Space::{space}, {arguments}); {' '.join(moves)}"

    def computation(self, opcode: str, operands: list[str]) -> str:
        function, kinds = signature(opcode)
        result, *sources = map(self.value, operands)
        arguments = (f"as<{kind}>({each})" for kind, each in zip(kinds, sources, strict=True))
        return f"{result} = bits_of(ptx::{function}({', '.join(arguments)}));"

    def definition(self) -> str:
        if used := [name for name in self.atomic_results if self.mentions[name]]:
            raise UnknownPtxError(f"a use of {used[0]}, the result of an atomic operation")
        opening = f"void {self.name}() {{ u64 &run = sim::instructions_run[threadIdx.x];"
        return "\n".join([opening, *self.statements[1:]])

    def description(self) -> str:
        sizes = f"{self.parameter_size}, {self.shared_size}, {self.most_threads}"
        return f'{{"{self.name}", {self.name}, {sizes}}},'


def signature(opcode: str) -> tuple[str, list[str]]:
    """The function of instructions.h for an opcode, and the types of its operands."""
    name, _, kind = opcode.rpartition(".")
    if any(re.fullmatch(pattern, opcode) for pattern in CONVERSIONS):
        name, _, result = name.rpartition(".")
        return f"{name.replace('.', '_')}<{result}>", [kind]
    for names, kinds, operands in COMPUTING:
        if re.fullmatch(names, name) and re.fullmatch(kinds, kind):
            function = name.replace(".", "_") + "_" * (name in CPP_KEYWORDS)
            return f"{function}<{kind}>", operands.replace("T", kind).split()
    raise UnknownPtxError(opcode)


def kernels_of(ptx: str) -> Iterator[Kernel]:
    kernel = None
    for line, text in enumerate(ptx.splitlines(), 1):
        try:
            if kernel:
                kernel.add(text, line)
            elif entry := re.fullmatch(r"\.visible \.entry (\w+)\(", text):
                kernel = Kernel(entry[1])
            elif text not in HEADER and not text.startswith("//"):
                raise UnknownPtxError(text)
        except UnknownPtxError as error:
            raise UnknownPtxError(f"{error} on line {line}") from None
        if kernel and text == "}" and kernel.depth == 0:
            yield kernel
            kernel = None


def digest_of(ptx: str) -> int:
    """FNV-1a, by which the simulator knows the text when it is loaded."""
    digest = 0xCBF29CE484222325
    for byte in ptx.encode():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return digest


def translate(ptx: str) -> str:
    kernels = list(kernels_of(ptx))
    lines = [
        '#include "instructions.h"',
        "using namespace ptx;",
        "namespace {",
        *(kernel.definition() for kernel in kernels),
        "const sim::Kernel KERNELS[] = {",
        *(kernel.description() for kernel in kernels),
        "{}};",
        f"const sim::Image IMAGE = {{{digest_of(ptx)}ull, KERNELS}};",
        "[[maybe_unused]] const bool IS_ADDED = sim::add_image(IMAGE);",
        "}",
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ptx", type=Path)
    parser.add_argument("cpp", type=Path)
    arguments = parser.parse_args()
    try:
        arguments.cpp.write_text(translate(arguments.ptx.read_text()))
    except UnknownPtxError as error:
        sys.exit(f"{arguments.ptx}: the simulator does not know {error}")


if __name__ == "__main__":
    main()

"""Kernels as OpenCL C. Nothing else in the package spells that language."""

from collections.abc import Iterable, Iterator

from ..ir._expr import Address
from ..ir._pipeline import optimise
from ..ir._stmt import Allocate, Assign, Block, Evaluate, For, If, Kernel, Let, Stmt, Store, While
from ..ir._walk import walk
from ._libraries import library
from ._spelling import Preamble, Speller, type_name
from ._target import Target
from ._types import OPENCL

_INDENT = "    "


def program(kernels: Iterable[Kernel], target: Target) -> str:
    """One complete program with all these kernels, after the passes."""
    preamble = Preamble(dict.fromkeys(["convert.cl", "memory.cl"]), {})
    bodies = []
    for kernel in dict.fromkeys(kernels):
        preamble.libraries.update(dict.fromkeys(kernel.libraries))
        optimised = optimise(kernel, target.registers, target.register_bytes)
        bodies.append("\n".join(_kernel(optimised, Speller(preamble, target))))
    libraries = map(library, preamble.libraries)
    return "\n\n".join([*libraries, "\n".join(preamble.macros), *bodies]) + "\n"


def _kernel(kernel: Kernel, spell: Speller) -> Iterator[str]:
    yield "typedef struct {"
    for buffer in kernel.buffers if kernel.takes_addresses else ():
        yield f"{_INDENT}ulong {buffer.name}_address;"
    for var in kernel.scalars:
        yield f"{_INDENT}{type_name(var.type)} {var.name};"
        spell.name(var, f"p.{var.name}")
    yield f"}} {kernel.name}_scalars;\n"
    written = {node.buffer for node in walk(kernel.body) if isinstance(node, Store | Address)}
    pointers = {
        spell.name(b, b.name): f"global {'' if b in written else 'const '}{OPENCL[b.scalar]} *"
        for b in kernel.buffers
    }
    if not kernel.takes_addresses:
        yield from _head(kernel, pointers)
        yield from _block(kernel.body, spell)
        yield "}"
        return
    scalars = f"const {kernel.name}_scalars"
    yield f"DN_WORK_FUNCTION {kernel.name}_work({scalars} *arguments, const long dn_worker_number)"
    yield "{"
    yield f"{_INDENT}{scalars} p = *arguments;"
    for name, pointer in pointers.items():
        yield f"{_INDENT}{pointer}{name} = ({pointer})p.{name}_address;"
    yield from _block(kernel.body, spell, marks_scopes=True)
    yield "}\n"
    yield from _head(kernel, {})
    yield f"{_INDENT}DN_ENTER({kernel.name}_work, p);"
    yield "}"


def _head(kernel: Kernel, pointers: dict[str, str]) -> Iterator[str]:
    yield f"__attribute__((reqd_work_group_size{kernel.work_group}))"
    if kernel.sub_group:
        yield f"__attribute__((intel_reqd_sub_group_size({kernel.sub_group})))"
    if kernel.doubles_registers:
        yield '__attribute__((annotate("num-thread-per-eu 4")))'
    if kernel.vector_lanes:
        yield f"__attribute__((vec_type_hint(float{kernel.vector_lanes})))"
    yield f"kernel void {kernel.name}("
    yield from (f"{_INDENT}{pointer}{name}," for name, pointer in pointers.items())
    yield f"{_INDENT}const {kernel.name}_scalars p)"
    yield "{"


def _block(block: Block, spell: Speller, marks_scopes: bool = False) -> Iterator[str]:
    """`cpu.cl` explains DN_SCOPE. Arrays go without, so that they can still share the stack."""
    if marks_scopes and _declarations(block) == {Let}:
        yield f"{_INDENT}DN_SCOPE"
    if lines := "\n".join(_statement(block, spell, marks_scopes)):
        yield _INDENT + lines.replace("\n", f"\n{_INDENT}")  # at once, which is far quicker


def _declarations(stmt: Stmt) -> set[type[Stmt]]:
    """The kinds of those that the statement adds to the scope around it."""
    if isinstance(stmt, Block):
        return set().union(*map(_declarations, stmt.body))
    return {type(stmt)} & {Let, Allocate}


def _statement(stmt: Stmt, spell: Speller, marks_scopes: bool) -> Iterator[str]:
    match stmt:
        case Block(body):  # names are unique, so a block needs no braces of its own
            for inner in body:
                yield from _statement(inner, spell, marks_scopes)
        case Let(var, value):
            const = "" if var.mutable else "const "
            yield f"{const}{type_name(var.type)} {spell.name(var)} = {spell.bare(value)};"
        case Assign(var, value):
            yield f"{spell.name(var)} = {spell.bare(value)};"
        case Allocate(buffer):
            declared = f"{buffer.space} {OPENCL[buffer.scalar]} {spell.name(buffer)}[{buffer.size}]"
            yield f"{declared} __attribute__((aligned(64)));"
        case Store(buffer, index, stride, mask, value):
            yield spell.store(buffer, index, stride, mask, value)
        case Evaluate(value):
            yield f"{spell.bare(value)};"
        case If(condition, then, otherwise):
            yield f"if ({spell.bare(condition)}) {{"
            yield from _block(then, spell, marks_scopes)
            if otherwise.body:
                yield "} else {"
                yield from _block(otherwise, spell, marks_scopes)
            yield "}"
        case For(var, start, stop, step, body):
            name = spell.name(var)
            yield "#pragma unroll 1"  # unrolling is the IR's business
            yield (
                f"for ({type_name(var.type)} {name} = {spell.bare(start)}; "
                f"{name} < {spell(stop)}; {name} += {spell.bare(step)}) {{"
            )
            yield from _block(body, spell, marks_scopes)
            yield "}"
        case While(condition, body):
            yield f"while ({spell.bare(condition)}) {{"
            yield from _block(body, spell, marks_scopes)
            yield "}"
        case _:
            raise TypeError(f"{stmt!r} is not a statement")

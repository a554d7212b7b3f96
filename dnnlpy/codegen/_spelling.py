"""Expressions in OpenCL C.

A scalar boolean is an int that is 0 or 1. A vector of them is an int vector of 0 and -1.
"""

import math
from collections import Counter
from typing import NamedTuple

from ..ir._bounds import bounds
from ..ir._expr import TRUE, Address, Buffer, Call, Const, Expr, Load, Op, Var
from ..ir._types import Scalar, Type
from ._dialects import Macro
from ._instructions import library_for
from ._target import Target
from ._types import CONVERSIONS, OPENCL

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "and": "&", "or": "|"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SIGNED = {1: Scalar.S8, 2: Scalar.S16, 4: Scalar.S32, 8: Scalar.S64}


def type_name(t: Type) -> str:
    return OPENCL[t.scalar] + _suffix(t.lanes)


def _suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


class Preamble(NamedTuple):
    """What a program must define before its kernels. Each field is an ordered set."""

    libraries: dict[str, None]  # files of `kernels/`
    macros: dict[str, None]  # calls of their macros, which define functions


class Speller:
    """Names each thing once, and adds to the preamble all that its text calls."""

    def __init__(self, preamble: Preamble, target: Target) -> None:
        self._dialect = target.dialect
        self._emulated = target.emulated
        self._preamble = preamble
        self._names: dict[Var | Buffer, str] = {}
        self._uses: Counter[str] = Counter()

    def name(self, thing: Var | Buffer, fixed: str = "") -> str:
        """Local names end in a number, which keeps them apart from keywords and built-ins."""
        if thing not in self._names:
            self._names[thing] = fixed or f"{thing.name}_{self._uses[thing.name]}"
            self._uses[thing.name] += 1
        return self._names[thing]

    def __call__(self, expr: Expr) -> str:
        match expr:
            case Const():
                return _constant(expr)
            case Var():
                return self.name(expr)
            case Address(buffer, index):
                return self._pointer(buffer, index)
            case Call(name, args):
                if library := library_for(name, self._emulated):
                    self._preamble.libraries[library] = None
                if name.startswith("dn_math_"):
                    macro = f"DN_MATH_{expr.type.scalar.name}({_suffix(expr.type.lanes)})"
                    self._preamble.libraries["math.cl"] = self._preamble.macros[macro] = None
                return f"{name}({', '.join(map(self.bare, args))})"
            case Load():
                return self._load(expr)
            case Op():
                return self._op(expr)
        raise TypeError(f"{expr!r} is not an expression")

    def bare(self, expr: Expr) -> str:
        """Without outer parentheses, for a place that needs none."""
        text = self(expr)
        plain = isinstance(expr, Op) and expr.op in _INFIX and not _is_promoted(expr.type)
        return text[1:-1] if plain else text

    def store(self, buffer: Buffer, index: Expr, stride: Expr, mask: Expr, value: Expr) -> str:
        lanes = value.type.lanes
        pointer = self._pointer(buffer, index)
        text = self.bare(value)
        if lanes == 1:
            line = f"{self.name(buffer)}[{self.bare(index)}] = {text};"
        elif mask.type.lanes == 1 and _is_one(stride):
            line = f"{self._whole('store', buffer, lanes)}({text}, 0, {pointer});"
        else:
            helper = self._lanewise("store", buffer, lanes, _is_one(stride), mask)
            line = f"{helper}({text}, {pointer}, {self.bare(stride)}, {self._word(mask, lanes)});"
        return line if mask == TRUE or mask.type.lanes > 1 else f"if ({self.bare(mask)}) {line}"

    def _pointer(self, buffer: Buffer, index: Expr) -> str:
        return f"{self.name(buffer)} + {self(index)}"

    def _load(self, load: Load) -> str:
        lanes = load.type.lanes
        mask = load.mask
        pointer = self._pointer(load.buffer, load.index)
        if lanes == 1:
            text = f"{self.name(load.buffer)}[{self.bare(load.index)}]"
        elif mask.type.lanes == 1 and _is_one(load.stride):
            text = f"{self._whole('load', load.buffer, lanes)}(0, {pointer})"
        else:
            helper = self._lanewise("load", load.buffer, lanes, _is_one(load.stride), mask)
            text = f"{helper}({pointer}, {self.bare(load.stride)}, {self._word(mask, lanes)})"
        if mask == TRUE or mask.type.lanes > 1:
            return text
        return _narrowed(f"({self(mask)} ? {text} : {_constant(Const(0, load.type))})", load.type)

    def _define(self, macro_call: str) -> None:
        self._preamble.macros[macro_call] = None

    def _function(self, macro: Macro, **fields: object) -> str:
        """Has the macro define its function for these fields, and gives that function's name."""
        self._define(macro.call.format(**fields))
        return macro.function.format(**fields)

    def _whole(self, action: str, buffer: Buffer, lanes: int) -> str:
        """The function that loads or stores a dense vector with no mask."""
        dialect = self._dialect
        words = buffer.scalar.size * lanes // 4
        macro = {"local": dialect.local_vectors, "global": dialect.global_vectors}.get(buffer.space)
        if action == "load" and buffer.space == "global" and 1 < words < lanes:
            macro = dialect.narrow_loads or macro
        if macro is None:
            return f"v{action}{lanes}"
        scalar = OPENCL[buffer.scalar]
        return self._function(macro, action=action, scalar=scalar, lanes=lanes, words=words)

    def _lanewise(self, action: str, buffer: Buffer, lanes: int, dense: bool, mask: Expr) -> str:
        """A function of `memory.cl`, for an access that is strided or masked lane by lane."""
        scalar = OPENCL[buffer.scalar]
        space = buffer.space
        has_instruction = dense and buffer.scalar.size >= self._dialect.least_masked_bytes
        # With a constant mask the compiler would leave that form a loop, and fold the other.
        if has_instruction and mask.variables and (macro := self._dialect.masked_vectors):
            return self._function(macro, action=action, space=space, scalar=scalar, lanes=lanes)
        whole = ", ".join(self._whole(each, buffer, lanes) for each in ("load", "store"))
        self._define(f"DN_LANEWISE({space}, {scalar}, {lanes}, {whole})")
        return f"dn_{action}_{'dense' if dense else 'lanes'}_{space}_{scalar}{lanes}"

    def _word(self, mask: Expr, lanes: int) -> str:
        """The mask's lanes as bits, in scalar arithmetic wherever its form allows."""
        full = hex((1 << lanes) - 1)
        match mask:
            case Expr(type=Type(lanes=1)):
                return full
            case Op("lanes", (word,)):
                return f"({self(word)} & {full})"
            case Op("broadcast", (condition,)):
                return f"({self(condition)} ? {full} : 0)"
            case Op("not", (a,)):
                return f"({self._word(a, lanes)} ^ {full})"
            case Op("and" | "or" as op, (a, b)):
                return f"({self._word(a, lanes)} {_INFIX[op]} {self._word(b, lanes)})"
            case Op("lt", (Op("ramp", (base, Const(1))), Op("broadcast", (end,)))):
                return f"dn_low_bits({self.bare(end - base)}, {lanes})"
            case Op("lt", (Op("ramp", (base, Const(1))), Const(limit))):
                return f"dn_low_bits({self.bare(limit - base)}, {lanes})"
        self._define(f"DN_MASK_WORDS({lanes})")
        return f"dn_bits{lanes}({self.bare(mask)})"

    def _op(self, node: Op) -> str:
        result = node.type
        source = node.args[0].type
        if node.op == "bits":
            word = (
                self._word(node.args[0], source.lanes) if source.lanes > 1 else self(node.args[0])
            )
            return f"(ushort){word}"
        name = type_name(result)
        # These spell their own operands. Spelling them twice would double the time at each level.
        match node.op:
            case "fma" | "min" | "max":
                return f"{node.op}({', '.join(map(self.bare, node.args))})"
            case "cast":
                return self._cast(node.args[0], result)
            case "bitcast":
                return f"as_{name}({self.bare(node.args[0])})"
        args = [self(arg) for arg in node.args]
        match node.op:
            case op if op in _INFIX:
                return _narrowed(f"({args[0]} {_INFIX[op]} {args[1]})", result)
            case op if op in _COMPARISONS:
                text = f"({args[0]} {_COMPARISONS[op]} {args[1]})"
                return _resized(text, source.scalar.size, 4, result.lanes)
            case "not":
                return f"({'~' if result.lanes > 1 else '!'}{args[0]})"
            case "select":
                condition = _resized(args[0], 4, result.scalar.size, source.lanes)
                return _narrowed(f"({condition} ? {args[1]} : {args[2]})", result)
            case "broadcast" | "vector":
                negate = result.scalar is Scalar.BOOL
                parts = (
                    f"-{text}" if negate and arg.type.lanes == 1 else text
                    for arg, text in zip(node.args, args, strict=True)
                )
                return f"(({name})({', '.join(parts)}))"
            case "ramp":
                steps = ", ".join(map(str, range(result.lanes)))
                return f"({args[0]} + ({name})({steps}) * {args[1]})"
            case "shuffle":
                lanes = "".join(f"{bounds(lane)[0]:x}" for lane in node.args[1:])
                text = f"({args[0]}).s{lanes}"
                return f"({text} & 1)" if result == TRUE.type else text
            case "lanes" if result.lanes == 1:
                return f"({args[0]} & 1)"
            case "lanes":
                self._define(f"DN_MASK_WORDS({result.lanes})")
                return f"dn_lanes{result.lanes}({args[0]})"
        raise ValueError(f"unknown operation {node.op}")

    def _cast(self, value: Expr, result: Type) -> str:
        text = self.bare(value)
        source = value.type.scalar
        suffix = _suffix(result.lanes)
        if macro_call := CONVERSIONS.get(source):  # OpenCL C lacks the type, so go through float
            self._define(f"{macro_call}({suffix})")
            text = f"dn_from_{source.value}_{suffix}({text})"
            source = Scalar.F32
        if macro_call := CONVERSIONS.get(result.scalar):
            self._define(f"{macro_call}({suffix})")
            return f"dn_to_{result.scalar.value}_{suffix}({self._to_float(text, source, suffix)})"
        if source is result.scalar:
            return text
        if source is Scalar.BOOL:
            text = f"({text}) & 1"
        convert = f"convert_{type_name(result)}"
        macro = self._dialect.float_to_double
        if macro and suffix and (source, result.scalar) == (Scalar.F32, Scalar.F64):
            convert = self._function(macro, lanes=suffix)
        if not result.scalar.is_integer:
            return f"{convert}({text})"
        low, high = result.scalar.limits
        macro = self._dialect.float_to_narrow
        if macro and source is Scalar.F32 and result.scalar.size <= 2:
            scalar = OPENCL[result.scalar]
            function = self._function(macro, scalar=scalar, lanes=suffix, low=low, high=high)
            return f"{function}({text})"
        if source.is_float:
            return f"{convert}_sat(rint({text}))"  # `_rte` would be a library call on the CPU
        fits = low <= bounds(value)[0] and bounds(value)[1] <= high
        return f"{convert}{'' if fits else '_sat'}({text})"

    def _to_float(self, text: str, source: Scalar, suffix: str) -> str:
        """A float that rounds to a narrower one just as the value itself would."""
        if source in (Scalar.F64, Scalar.S32, Scalar.U32, Scalar.S64, Scalar.U64):
            self._define(f"DN_ROUND_TO_ODD({OPENCL[source]}, {suffix})")
            return f"dn_odd_{OPENCL[source]}{suffix}({text})"
        return text if source is Scalar.F32 else f"convert_float{suffix}({text})"


def _is_one(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value == 1


def _is_promoted(t: Type) -> bool:
    return t.lanes == 1 and t.scalar.size < 4


def _narrowed(text: str, t: Type) -> str:
    """Undoes C's promotion of small scalars to int."""
    return f"(({type_name(t)}){text})" if _is_promoted(t) else text


def _resized(mask: str, have: int, want: int, lanes: int) -> str:
    """OpenCL C wants the lanes of a condition as wide as the lanes that it governs."""
    if lanes == 1 or have == want:
        return mask
    return f"convert_{type_name(Type(_SIGNED[want], lanes))}({mask})"


def _constant(const: Const) -> str:
    value = const.value
    scalar, lanes = const.type
    if scalar in CONVERSIONS:
        if value:
            raise ValueError("the only constant of a storage type is 0")
        text = "0"
    elif scalar is Scalar.BOOL:
        text = str(-value if lanes > 1 else value)
    elif not math.isfinite(value):
        text = f"({OPENCL[scalar]}){'NAN' if math.isnan(value) else 'INFINITY'}"
        text = f"-{text}" if value < 0 else text
    elif scalar.is_float:
        text = repr(value) + "f" * (scalar is Scalar.F32)
    else:
        end = {Scalar.S64: "L", Scalar.U32: "u", Scalar.U64: "UL"}.get(scalar, "")
        text = (
            f"{value + 1}{end} - 1" if value < 0 and value == scalar.limits[0] else f"{value}{end}"
        )
    if lanes > 1 or scalar.size < 4:
        return f"(({type_name(const.type)})({text}))"
    return f"({text})" if text.startswith("-") else text

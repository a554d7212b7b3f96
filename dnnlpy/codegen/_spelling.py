"""Expressions in OpenCL C.

A scalar boolean is an int that is 0 or 1. A vector of them is an int vector of 0 and -1.
"""

import math
from collections import Counter

from ..ir._bounds import bounds
from ..ir._expr import TRUE, Address, Buffer, Call, Const, Expr, Load, Op, Var
from ..ir._types import Scalar, Type
from ._arch import Arch
from ._target import Target
from ._types import OPENCL

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "and": "&", "or": "|"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SIGNED = {1: Scalar.S8, 2: Scalar.S16, 4: Scalar.S32, 8: Scalar.S64}
_HALVES = (Scalar.F16, Scalar.BF16)


def type_name(t: Type) -> str:
    return OPENCL[t.scalar] + _suffix(t.lanes)


def _suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


class Speller:
    """Names things once, and collects the helper functions that the text calls."""

    def __init__(self, helpers: dict[str, None], target: Target) -> None:
        self._target = target
        self._helpers = helpers  # an ordered set of definitions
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
        lanes, pointer, text = value.type.lanes, self._pointer(buffer, index), self.bare(value)
        if lanes == 1:
            line = f"{self.name(buffer)}[{self.bare(index)}] = {text};"
        elif mask.type.lanes == 1 and _is_one(stride):
            line = f"{self._whole('store', buffer, lanes)}({text}, 0, {pointer});"
        else:
            helper = self._lanewise("store", buffer, lanes, _is_one(stride))
            line = f"{helper}({text}, {pointer}, {self.bare(stride)}, {self._word(mask, lanes)});"
        return line if mask == TRUE or mask.type.lanes > 1 else f"if ({self.bare(mask)}) {line}"

    def _pointer(self, buffer: Buffer, index: Expr) -> str:
        return f"{self.name(buffer)} + {self(index)}"

    def _load(self, load: Load) -> str:
        lanes, mask, pointer = load.type.lanes, load.mask, self._pointer(load.buffer, load.index)
        if lanes == 1:
            text = f"{self.name(load.buffer)}[{self.bare(load.index)}]"
        elif mask.type.lanes == 1 and _is_one(load.stride):
            text = f"{self._whole('load', load.buffer, lanes)}(0, {pointer})"
        else:
            helper = self._lanewise("load", load.buffer, lanes, _is_one(load.stride))
            text = f"{helper}({pointer}, {self.bare(load.stride)}, {self._word(mask, lanes)})"
        if mask == TRUE or mask.type.lanes > 1:
            return text
        return _narrowed(f"({self(mask)} ? {text} : {_constant(Const(0, load.type))})", load.type)

    def _whole(self, action: str, buffer: Buffer, lanes: int) -> str:
        """`vloadn` or `vstoren`, or its like where it would be split into scalar accesses.

        GPUs move a vector at once only if they know it to be aligned, Intel's to 4 bytes. A GPU
        kernel must keep its vectors in local memory aligned; a global address is tested.
        """
        scalar, words = OPENCL[buffer.scalar], buffer.scalar.size * lanes // 4
        if self._target.arch is Arch.cpu or buffer.space == "private":
            return f"v{action}{lanes}"
        if buffer.space == "local" or not self._target.sub_group:
            self._helpers[f"DN_ALIGNED_{buffer.space.upper()}({scalar}, {lanes})"] = None
            return f"dn_{action}_{buffer.space}_{scalar}{lanes}"
        if action == "load" and 1 < words < lanes:
            self._helpers[f"DN_BY_WORDS({scalar}, {lanes}, {words})"] = None
            return f"dn_load_words_{scalar}{lanes}"
        return f"v{action}{lanes}"

    def _lanewise(self, action: str, buffer: Buffer, lanes: int, dense: bool) -> str:
        """A function of `memory.cl`, for an access that is strided or masked lane by lane."""
        scalar = OPENCL[buffer.scalar]
        if dense and self._target.arch is Arch.cpu and self._target.vector_bytes >= 64:
            self._helpers[f"DN_MASKED({buffer.space}, {scalar}, {lanes})"] = None
            return f"dn_{action}_masked_{buffer.space}_{scalar}{lanes}"
        whole = ", ".join(self._whole(each, buffer, lanes) for each in ("load", "store"))
        self._helpers[f"DN_LANEWISE({buffer.space}, {scalar}, {lanes}, {whole})"] = None
        return f"dn_{action}_{'dense' if dense else 'lanes'}_{buffer.space}_{scalar}{lanes}"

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
        self._helpers[f"DN_MASK_WORDS({lanes})"] = None
        return f"dn_bits{lanes}({self.bare(mask)})"

    def _op(self, node: Op) -> str:
        result, source = node.type, node.args[0].type
        if node.op == "bits":
            word = (
                self._word(node.args[0], source.lanes) if source.lanes > 1 else self(node.args[0])
            )
            return f"(ushort){word}"
        args = [self(arg) for arg in node.args]
        name = type_name(result)
        match node.op:
            case op if op in _INFIX:
                return _narrowed(f"({args[0]} {_INFIX[op]} {args[1]})", result)
            case op if op in _COMPARISONS:
                text = f"({args[0]} {_COMPARISONS[op]} {args[1]})"
                return _resized(text, source.scalar.size, 4, result.lanes)
            case "not":
                return f"({'~' if result.lanes > 1 else '!'}{args[0]})"
            case "fma" | "min" | "max":
                return f"{node.op}({', '.join(map(self.bare, node.args))})"
            case "select":
                condition = _resized(args[0], 4, result.scalar.size, source.lanes)
                return _narrowed(f"({condition} ? {args[1]} : {args[2]})", result)
            case "cast":
                return self._cast(node.args[0], result)
            case "bitcast":
                return f"as_{name}({self.bare(node.args[0])})"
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
                self._helpers[f"DN_MASK_WORDS({result.lanes})"] = None
                return f"dn_lanes{result.lanes}({args[0]})"
        raise ValueError(f"unknown operation {node.op}")

    def _cast(self, value: Expr, result: Type) -> str:
        text, source, suffix = self.bare(value), value.type.scalar, _suffix(result.lanes)
        if source in _HALVES or result.scalar in _HALVES:
            self._helpers[f"DN_HALVES({suffix})"] = None
        if source in _HALVES:
            text, source = f"dn_from_{source.value}_{suffix}({text})", Scalar.F32
        if result.scalar in _HALVES:
            if source in (Scalar.F64, Scalar.S32, Scalar.S64):
                self._helpers[f"DN_ROUND_TO_ODD({OPENCL[source]}, {suffix})"] = None
                text = f"dn_odd_{OPENCL[source]}{suffix}({text})"
            elif source is not Scalar.F32:
                text = f"convert_float{suffix}({text})"
            return f"dn_to_{result.scalar.value}_{suffix}({text})"
        if source is result.scalar:
            return text
        if source is Scalar.BOOL:
            text = f"({text}) & 1"
        mode = ""
        if result.scalar.is_integer:
            low, high = result.scalar.limits
            if source is Scalar.F32 and result.scalar.size == 1 and self._target.arch is Arch.cpu:
                self._helpers[f"DN_TO_BYTE({OPENCL[result.scalar]}, {suffix}, {low}, {high})"] = (
                    None
                )
                return f"dn_to_{type_name(result)}({text})"
            if source.is_float:
                mode, text = "_sat", f"rint({text})"  # `_rte` would be a library call on the CPU
            elif bounds(value)[0] < low or bounds(value)[1] > high:
                mode = "_sat"
        return f"convert_{type_name(result)}{mode}({text})"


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
    value, (scalar, lanes) = const.value, const.type
    if scalar in _HALVES:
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
        end = {Scalar.S64: "L", Scalar.U32: "u"}.get(scalar, "")
        text = (
            f"{value + 1}{end} - 1" if value < 0 and value == scalar.limits[0] else f"{value}{end}"
        )
    if lanes > 1 or scalar.size < 4:
        return f"(({type_name(const.type)})({text}))"
    return f"({text})" if text.startswith("-") else text

"""The table of instructions that multiply and add, for CPUs and GPUs.

A tile takes all that it must know of an instruction from its row. So a new dot product is a row
here, a file in `kernels/` that names the real instruction, and one that emulates it.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Literal

from ..ir import _dsl as ir

Processor = Literal["cpu", "gpu"]
ANY_WIDTH = 0  # in place of a tile's columns: as many as the vector of sums has lanes

_F32, _F64, _F16, _BF16 = ir.Scalar.F32, ir.Scalar.F64, ir.Scalar.F16, ir.Scalar.BF16
_S8, _U8, _S16, _S32 = ir.Scalar.S8, ir.Scalar.U8, ir.Scalar.S16, ir.Scalar.S32


@dataclass(frozen=True)
class Instruction:
    """Adds `depth` products of a `src` and a `weights` element to each sum of a `tile`.

    Elements narrower than the sums travel in words of the sums' type, the first in the low bits.
    """

    name: str
    processor: Processor
    src: ir.Scalar
    weights: ir.Scalar
    sums: ir.Scalar
    depth: int
    spelling: str  # the function of (a, b, sums) that kernels call
    tile: tuple[int, int] = (1, ANY_WIDTH)  # the rows and columns of one work-item's sums
    # What a target must have for it. Such an instruction takes its operands as they are stored.
    # With none, every target has it, and any operands are converted for it.
    feature: str | None = None
    library: str | None = None  # the file of `kernels/` that defines the function
    emulation: str | None = None  # one that defines it in portable OpenCL C
    helpers: tuple[str, ...] = ()  # the other functions that those two files define
    key: str = "mad"  # its name in tuning keys
    unroll: int = 4  # how many steps of a CPU's inner loop to write out
    needs_small_weights: bool = False  # it is exact only for weights up to `SMALL_WEIGHT`

    def __post_init__(self) -> None:
        rules = {
            "operands and sums must be all floats or all integers": (
                self.src.is_float == self.weights.is_float == self.sums.is_float
            ),
            "operands must have one size, at most that of the sums": (
                self.src.size == self.weights.size <= self.sums.size
            ),
            "a step must take whole words": (
                self.depth > 0 and self.step_bytes % self.sums.size == 0
            ),
            "a tile must hold a sum": self.tile[0] > 0 and self.tile[1] >= 0,
            "an optional instruction needs a library and an emulation": (
                self.feature is None or None not in (self.library, self.emulation)
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"instruction {self.name}: {rule}")

    @property
    def step_bytes(self) -> int:
        """The size of the elements of one operand that go into one sum."""
        return self.depth * self.src.size

    @property
    def is_collective(self) -> bool:
        """Whether a whole sub-group runs it together, each work-item holding part of an operand."""
        return self.processor == "gpu" and self.step_bytes > self.sums.size

    @property
    def has_own_registers(self) -> bool:
        """Whether its operands and sums lie in a CPU's tile registers, and not in vectors."""
        return self.processor == "cpu" and self.tile[1] != ANY_WIDTH

    @property
    def needs_compensation(self) -> bool:
        """Whether the source keeps its zero point, whose share must then be taken off the sums."""
        return self.feature is not None and self.src.size == 1

    def __call__(self, a: ir.Expr, b: ir.Expr, sums: ir.Expr) -> ir.Expr:
        """The sums with the products of `a` and `b` added."""
        if self.spelling == "fma":  # the IR has it as an operation, which its interpreter runs
            return ir.fma(a, b, sums)
        if self.tile[1] == ANY_WIDTH:
            a, b = (ir.broadcast(operand, sums.type.lanes) for operand in (a, b))
        return ir.call(self.spelling, a, b, sums, returns=sums.type, pure=not self.is_collective)


def _dp4a(src: ir.Scalar, weights: ir.Scalar) -> Instruction:
    """It is written in portable OpenCL C, whose pattern Intel's compiler knows."""
    spelling = f"dn_dp4a_{src.value}_{weights.value}"
    return Instruction(
        "dp4a", "gpu", src, weights, _S32, depth=4, spelling=spelling, tile=(1, 8),
        feature="dp4a", library="gpu_dp4a.cl", emulation="gpu_dp4a.cl", key="dp4a",
    )  # fmt: skip


def _dpas(src: ir.Scalar, weights: ir.Scalar, sums: ir.Scalar) -> Instruction:
    """The weights are its first operand."""
    depth = 32 // src.size
    types = f"{weights.value}_{src.value}".replace("s", "i")
    return Instruction(
        "dpas", "gpu", src, weights, sums, depth, f"intel_sub_group_{types}_matrix_mad_k{depth}",
        tile=(1, 8), feature="dpas", library="gpu_dpas.cl", emulation="gpu_dpas_emulation.cl",
        key="dpas",
    )  # fmt: skip


def _amx(src: ir.Scalar, weights: ir.Scalar, spelling: str, feature: str = "amx") -> Instruction:
    """`_cpu/matrix/registers.py` calls it, with the numbers of three registers."""
    names = ("configure", "release", "zero", "load", "stream", "store")
    sums, depth = (_F32, 32) if src.is_float else (_S32, 64)
    return Instruction(
        feature, "cpu", src, weights, sums, depth, spelling, tile=(16, 16), feature=feature,
        library="cpu_amx.cl", emulation="cpu_amx_emulation.cl",
        helpers=tuple(f"dn_amx_{name}" for name in names),
    )  # fmt: skip


def _avx_vnni(feature: str, encoding: str) -> tuple[Instruction, Instruction]:
    """VNNI's rows for bytes and for 16-bit pairs, on 32 bytes and in that encoding."""
    quads = Instruction(
        feature, "cpu", _U8, _S8, _S32, depth=4, spelling=f"dn_{encoding}_dot", feature=feature,
        library="cpu_avx_vnni.cl", emulation="cpu_vnni_emulation.cl", key="dp4a", unroll=2,
    )  # fmt: skip
    return quads, replace(
        quads, name=f"{feature}_pairs", src=_S16, weights=_S16, depth=2,
        spelling=f"dn_{encoding}_pair_dot", key="mad",
    )  # fmt: skip


_BYTE_PAIRS = [(src, weights) for src in (_S8, _U8) for weights in (_S8, _U8)]

ROUND_TO_BF16 = "dn_bf16_round"
ROUND_TO_BYTES, LOOK_UP_BYTES = "dn_round_to_bytes", "dn_look_up_bytes"
ADD_PAIRS, WIDEN_PAIRS = "dn_add_pairs", "dn_widen_pairs"  # the two halves of `dn_small_dot`

# Of the rows that can do a product, the first is taken.
INSTRUCTIONS = (
    *_avx_vnni("avx_vnni", "vex"),
    *_avx_vnni("avx_vnni_twin", "evex"),  # stands in for it, under DNNLPY_CPU_ISA
    # Over more than two steps, the compiler loads early and spills the sums of a 1x1 layer.
    Instruction(
        "vnni", "cpu", _U8, _S8, _S32, depth=4, spelling="dn_vnni_dot", feature="dp4a",
        library="cpu_vnni.cl", emulation="cpu_vnni_emulation.cl", key="dp4a", unroll=2,
    ),
    Instruction(
        "vnni_pairs", "cpu", _S16, _S16, _S32, depth=2, spelling="dn_vnni_pair_dot", feature="dp4a",
        library="cpu_vnni.cl", emulation="cpu_vnni_emulation.cl",
    ),
    Instruction(
        "small_bytes", "cpu", _U8, _S8, _S32, depth=4, spelling="dn_small_dot",
        feature="small_bytes", library="cpu_small_weights.cl", emulation="cpu_vnni_emulation.cl",
        helpers=(ADD_PAIRS, WIDEN_PAIRS, ROUND_TO_BYTES, LOOK_UP_BYTES),
        needs_small_weights=True,
    ),
    # Its key is "mad", which is what tables have always called bfloat16 on a CPU.
    Instruction(
        "bf16_pairs", "cpu", _BF16, _BF16, _F32, depth=2, spelling="dn_bf16_dot", feature="bf16",
        library="cpu_bf16.cl", emulation="cpu_bf16_emulation.cl", helpers=(ROUND_TO_BF16,),
    ),
    _amx(_U8, _S8, "dn_amx_dot_bytes"),
    _amx(_S8, _U8, "dn_amx_dot_signed_bytes"),
    _amx(_BF16, _BF16, "dn_amx_dot_bf16"),
    # On bfloat16 parts. It is a feature of its own, so that each has a shorter first-use check.
    _amx(_F32, _F32, "dn_amx_dot_bf16", feature="amx_parts"),
    # Were it unrolled, the compiler would regroup the steps and run out of registers.
    Instruction("pairs", "cpu", _S16, _S16, _S32, depth=2, spelling="dn_pair_dot", unroll=1),
    *(Instruction("fma", "cpu", t, t, t, depth=1, spelling="fma") for t in (_F32, _F64)),
    *(_dpas(src, weights, _S32) for src, weights in _BYTE_PAIRS),
    *(_dpas(half, half, _F32) for half in (_F16, _BF16)),
    *(_dp4a(src, weights) for src, weights in _BYTE_PAIRS),
    *(Instruction("mad", "gpu", t, t, t, depth=1, spelling="fma") for t in (_F32, _F64)),
    Instruction("mad", "gpu", _S32, _S32, _S32, depth=1, spelling="mad24"),
)  # fmt: skip


def general(processor: Processor, sums: ir.Scalar) -> Instruction:
    """The instruction that every such processor has for sums of this type."""
    rows = (row for row in INSTRUCTIONS if row.processor == processor and row.feature is None)
    return next(row for row in rows if row.sums is sums)


def special(
    processor: Processor, features: Container[str], src: ir.Scalar, weights: ir.Scalar,
    small_weights: bool = False,
) -> Instruction | None:  # fmt: skip
    """The best instruction that takes these operands as they are stored, if there is one."""
    # The CPU stages a signed source 128 higher, which the compensation then takes off.
    sources = (src, _U8) if processor == "cpu" and src is _S8 else (src,)
    for row in INSTRUCTIONS:
        available = row.processor == processor and row.feature and row.feature in features
        takes_them = row.src in sources and row.weights is weights
        is_exact = small_weights or not row.needs_small_weights
        if available and takes_them and is_exact and not row.has_own_registers:
            return row
    return None


def matrix_form(vector: Instruction, features: Container[str]) -> Instruction | None:
    """The instruction on tile registers that takes the same words as this one, if there is one."""
    rows = (row for row in INSTRUCTIONS if row.has_own_registers and row.feature)
    alike = (row for row in rows if (row.src, row.weights) == (vector.src, vector.weights))
    return next((row for row in alike if row.feature and row.feature in features), None)


def library_for(function: str, emulated: Container[str]) -> str | None:
    """The file of `kernels/` to include, if `function` spells an instruction that needs one."""
    rows = [row for row in INSTRUCTIONS if function in (row.spelling, *row.helpers) and row.feature]
    if not rows:
        return None
    return rows[0].emulation if any(row.feature in emulated for row in rows) else rows[0].library

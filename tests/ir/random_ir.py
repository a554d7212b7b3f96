"""Seeded random kernels whose every run is defined, and what can be seen of a run."""

import random

import numpy as np

from dnnlpy.ir import _dsl as ir
from dnnlpy.ir._bounds import bounds
from dnnlpy.ir._interpreter import Interpreter
from dnnlpy.ir._stmt import Allocate, For, Let
from dnnlpy.ir._walk import statements

SIZE = 32
LANES = 4
INDEX = ir.Type(ir.Scalar.S64)


class _Writer:
    """Reuses its expressions, so that the passes find something to merge and to move."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.k = k = ir.Builder("random")
        self.floats = k.buffer("floats", ir.Scalar.F32)
        self.ints = k.buffer("ints", ir.Scalar.S64)
        self.maybe_zero = k.argument("maybe_zero", low=0)
        self.positive = k.argument("positive", low=1)
        self.scale = k.argument("scale", ir.Scalar.F32)
        self.counter = k.mutable("counter", 0)
        self.total = k.mutable("total", ir.Const(0.0, ir.Type(ir.Scalar.F32, LANES)))
        self.known = [self.maybe_zero, self.positive, *k.arguments("signed", 2)]
        self.masks = []

    def one_of(self, *makers):
        return self.random.choice(makers)()

    def index(self, depth=2):
        if depth == 0 or self.random.random() < 0.2:
            return self.random.choice([*self.known, ir.index(self.random.randint(-3, 5))])
        a, b = self.index(depth - 1), self.index(depth - 1)
        value = self.one_of(
            lambda: a + b + self.index(0),
            lambda: a - b + self.random.randint(-2, 2),
            lambda: (a * b) % 23,
            lambda: a * self.random.randint(-2, 3),
            lambda: a // self.positive,
            lambda: ir.minimum(a, b),
            lambda: ir.maximum(a, b),
            lambda: ir.select(self.maybe_zero > 0, a // self.maybe_zero, b),
            lambda: ir.call("halve", a),
            lambda: self.one_of(
                lambda: a + self.counter,
                lambda: ir.load(self.ints, self.place(a)),
                lambda: ir.load(self.ints, 7 // self.maybe_zero, mask=self.maybe_zero > 0),
            ),
        )
        self.known.append(value)
        return value

    def place(self, index):
        return ir.minimum(ir.maximum(index, 0), SIZE - LANES)

    def flag(self):
        a, b = self.index(1), self.index(0)
        return self.one_of(lambda: a < b, lambda: a >= b, lambda: ir.unequal(a, b) | (b < 1))

    def mask(self):
        if self.masks and self.random.random() < 0.4:
            return self.random.choice(self.masks) & self.one_of(self.flag, lambda: ir.TRUE)
        lanes = ir.ramp(self.index(1), LANES) < self.index(0) + 3
        mask = self.one_of(self.flag, lambda: lanes, lambda: self.flag() & ~lanes & self.flag())
        self.masks.append(self.one_of(lambda: mask, lambda: self.k.let("mask", mask)))
        return self.masks[-1]

    def access(self):
        """An index that only its mask keeps inside the buffer."""
        at = self.index()
        lanes = ir.ramp(at, LANES)
        return at, (lanes >= 0) & (lanes < SIZE) & self.mask()

    def block(self, depth):
        known, masks = len(self.known), len(self.masks)
        simple = [self.let, self.accumulate, self.store, self.count, self.tick, self.scratch]
        nested = [self.loop, self.loop, self.branch, self.guard, self.group, self.repeat]
        for _ in range(self.random.randint(1, 3)):
            if depth and self.random.random() < 0.6:
                self.random.choice(nested)(depth - 1)
            else:
                self.random.choice(simple)()
        del self.known[known:], self.masks[masks:]

    def let(self):
        self.known += [self.k.let("value", self.index())] * 3

    def accumulate(self):
        at, mask = self.access()
        loaded = ir.load(self.floats, at, LANES, mask=mask)
        factor = ir.cast(self.index(1), ir.Scalar.F32) * self.scale + self.scale
        self.k.assign(self.total, loaded * factor + self.total)

    def store(self):
        at, mask = self.access()
        self.k.store(self.floats, at, self.total + self.scale, mask=mask)
        self.k.store(self.ints, self.place(self.index(1)), self.index() % 11)

    def count(self):
        before = self.k.let("before", self.counter)
        self.k.assign(self.counter, (self.counter + self.index(1)) % 7)
        self.known.append(before)

    def tick(self):
        tick = ir.call("tick", self.index(1), returns=INDEX, pure=False)
        self.known.append(self.k.let("ticked", self.one_of(lambda: tick - tick, lambda: tick * 0)))

    def scratch(self):
        buffer = self.k.allocate("scratch", ir.Scalar.S64, 1)
        self.k.store(buffer, 0, self.index())
        self.k.run("tick", ir.load(buffer, 0))

    def loop(self, depth):
        stop = self.one_of(lambda: self.random.randint(0, 3), lambda: ir.minimum(self.index(1), 4))
        start, step = self.random.choice([(0, 1), (0, 1), (1, 1), (-1, 2)])
        with self.k.loop("i", stop, start, step, self.random.choice([1, 1, 1, 2, 3])) as i:
            self.inside([i] * 3, depth)

    def repeat(self, depth):
        left = self.k.mutable("left", ir.minimum(self.index(1), 2))
        with self.k.repeat_while(left > 0):
            self.inside([left], depth)
            self.k.assign(left, left - 1)

    def branch(self, depth):
        with self.k.when(self.flag()):
            self.block(depth)
        with self.k.otherwise():
            self.block(0)

    def guard(self, depth):
        """A division that only a branch, or a loop that does not run, keeps from zero."""
        turns = ir.minimum(self.maybe_zero, 2)
        with self.one_of(lambda: self.k.when(turns > 0), lambda: self.k.loop("j", turns)):
            self.inside([self.index(0) // self.maybe_zero] * 4, depth)

    def group(self, depth):
        with self.k.group(ir.MASK_GROUP):
            self.inside([], depth)
            self.inside([], depth)

    def inside(self, values, depth):
        known, masks = len(self.known), len(self.masks)
        self.known += values
        self.block(depth)
        self.k.run("tick", self.index())
        del self.known[known:], self.masks[masks:]


def random_kernel(seed):
    writer = _Writer(seed)
    with writer.k.group(ir.MASK_GROUP):
        writer.loop(2)
        writer.accumulate()
    writer.k.store(writer.floats, 0, writer.total)
    writer.k.run("tick", writer.counter)
    return writer.k.finish(reserved_regs=writer.random.choice([0, 13, 15]))


def observe(kernel, body, seed):
    """The memory after a run of `body` on seeded arguments, and its impure calls in order."""
    rng = np.random.default_rng(seed)
    arguments = {var: rng.integers(max(bounds(var)[0], -3), 6) for var in kernel.scalars}
    for var in kernel.scalars:
        if var.name == "maybe_zero":
            arguments[var] = seed % 2 * 2
        elif var.name == "scale":
            arguments[var] = rng.normal()
    arrays = rng.normal(size=SIZE).astype(np.float32), rng.integers(-4, 9, SIZE)
    ticks = []

    def tick(value):
        ticks.append(int(value[0]))
        return len(ticks) % 5

    memory = dict(zip(kernel.buffers, arrays, strict=True))
    Interpreter(arguments, memory, {"tick": tick, "halve": lambda x: x // 2}).run(body)
    return [array.tobytes() for array in arrays], ticks


def declarations(body):
    declaring = [stmt for stmt in statements(body) if isinstance(stmt, Let | For | Allocate)]
    return [stmt.buffer if isinstance(stmt, Allocate) else stmt.var for stmt in declaring]

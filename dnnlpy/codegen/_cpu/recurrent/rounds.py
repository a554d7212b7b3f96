"""A team of jobs that go through rounds together. A round has one part for each of the jobs.

Nothing promises that the workers run at once, so none ever waits for another to arrive. In each
round a job takes its own part, whose data its core has cached, and then any part that is still
free. It waits only for parts that a running worker has taken. So one job alone can finish them all.

The parts' words lie in the cache lines of the job counters, of which there is one for each worker.
A launch with teams of several jobs must therefore have as many workers as jobs.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ....ir import _dsl as ir
from ..._plan import COUNTER

LIBRARY = "cpu_rounds.cl"
MAX_ROUNDS = 2**30 - 1  # of a team of several jobs, so that a part's word does not overflow
_LINE = 16
_PROGRESS, _FINISHED = 1, 2  # words of a line; `jobs.py` has those before and after
_S32 = ir.Type(ir.Scalar.S32)


class Team:
    """As the job sees it that owns part `own`. The argument "parts" is the size of every team."""

    def __init__(self, k: ir.Builder, number: ir.Expr, own: ir.Expr) -> None:
        self._k = k
        self._own = own
        self._parts = k.argument("parts", low=1)
        self._counter = k.buffer(COUNTER, ir.Scalar.S32)
        self._first_line = k.let("first_line", number * self._parts + 1)

    @contextmanager
    def each_part(self, round_number: ir.Value) -> Iterator[ir.Expr]:
        """The loop over the parts that this job gets. After it, all parts of the round are done."""
        k, parts = self._k, self._parts
        number = ir.cast(ir.index(round_number), ir.Scalar.S32)
        with k.loop("turn", self._own + parts, start=self._own) as turn:
            part = k.let("part", ir.select(turn < parts, turn, turn - parts))
            word = ir.address(self._counter, self._word(part, _PROGRESS))
            is_mine = k.mutable("is_mine", ir.Const(1, _S32))
            with k.when(parts > 1):
                claim = ir.call("dn_claim_or_await", word, number, returns=_S32, pure=False)
                k.assign(is_mine, claim)
            with k.when(ir.unequal(is_mine, 0)):
                yield part
                with k.when(parts > 1):
                    k.run("dn_release", word, number)

    def leave(self) -> None:
        """The last job to leave clears the team's words for the next launch."""
        k, zero = self._k, ir.Const(0, _S32)
        with k.when(self._parts > 1):
            finished = ir.address(self._counter, self._word(0, _FINISHED))
            earlier = k.let("earlier", ir.call("atomic_inc", finished, returns=_S32, pure=False))
            with k.when(ir.equal(earlier + 1, self._parts)), k.loop("part", self._parts) as part:
                for word in (_PROGRESS, _FINISHED):
                    k.store(self._counter, self._word(part, word), zero)

    def _word(self, part: ir.Value, word: int) -> ir.Expr:
        return (self._first_line + part) * _LINE + word

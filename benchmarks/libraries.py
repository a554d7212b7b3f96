"""Real libraries at their own jobs, and recordings of what they ask of their sessions.

`python -m benchmarks.libraries NAME` records one job, with ONNX Runtime behind the library.
"""

import copy
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks import library_jobs
from benchmarks.models import FOLDER, ROOT
from benchmarks.traffic import kept_part


class Session(NamedTuple):
    """How a library opened a session. `threads` is 0 where it left the choice to the runtime."""

    path: str
    threads: int


class SessionCall(NamedTuple):
    session: Session
    outputs: list[str] | None
    feed: dict[str, Any]


class Recording(NamedTuple):
    warming: list[SessionCall]
    timed: list[SessionCall]


@dataclass(frozen=True)
class Library:
    """A job of `library_jobs.py`. Its first `warming` inputs are not timed.

    `compared` gives the part of a call's first result on which the contestants must agree.
    """

    name: str
    job: Callable[[], library_jobs.Job]
    warming: int = 1
    compared: Callable[[NDArray[Any]], NDArray[Any]] = kept_part
    count = 1
    flops = 0

    def path(self) -> Path:
        """The recording, which another process makes if it is missing."""
        if not self._file().exists():
            command = [sys.executable, "-m", "benchmarks.libraries", self.name]
            subprocess.run(command, cwd=ROOT, check=True)
        return self._file()

    def recording(self) -> Recording:
        return Recording(*pickle.loads(self.path().read_bytes()))

    def record(self) -> None:
        calls = _watch_sessions()
        serve, inputs = self.job()
        for each in inputs[: self.warming]:
            serve(each)
        warming = len(calls)
        for each in inputs[self.warming :]:
            serve(each)
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = self._file().with_suffix(".tmp")
        draft.write_bytes(pickle.dumps((calls[:warming], calls[warming:])))
        draft.replace(self._file())

    def _file(self) -> Path:
        return FOLDER / f"{self.name}.calls"


def _watch_sessions() -> list[SessionCall]:
    """A list that receives every call of the sessions that are opened from now on."""
    import onnxruntime

    calls: list[SessionCall] = []

    class Watched(onnxruntime.InferenceSession):
        def __init__(self, path: Any, sess_options: Any = None, *others: Any, **named: Any) -> None:
            super().__init__(path, sess_options, *others, **named)
            threads = sess_options.intra_op_num_threads if sess_options else 0
            self.opened = Session(str(path), threads)

        def run(self, outputs: Any, feed: Any, *others: Any) -> Any:
            copies = copy.deepcopy(feed)
            calls.append(SessionCall(self.opened, outputs, copies))
            return super().run(outputs, feed, *others)

    onnxruntime.InferenceSession = Watched
    return calls


def _finite_samples(wave: NDArray[Any]) -> NDArray[Any]:
    """Kokoro takes the phases of rounding noise, so no two runtimes give the same samples."""
    return np.array([np.isfinite(wave).sum()])


LIBRARIES = {
    library.name: library
    for library in (
        Library("rapidocr", library_jobs.rapidocr, warming=2),
        Library("magika", library_jobs.magika, warming=2),
        Library("silero-vad", library_jobs.silero_vad),
        Library("faster-whisper", library_jobs.faster_whisper, warming=2),
        Library("piper", library_jobs.piper, warming=3),
        Library("kokoro", library_jobs.kokoro, warming=2, compared=_finite_samples),
    )
}

if __name__ == "__main__":
    # Pickle must find the classes under this module's own name, and not under `__main__`.
    from benchmarks import libraries

    libraries.LIBRARIES[sys.argv[1]].record()

"""Child processes that compile for the CPU device, whose runtime builds one program at a time.

They only save time. Whatever none of them delivers, for any reason, the caller compiles itself.
"""

import atexit
import contextlib
import itertools
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from . import builder_process
from .builder_process import receive, send

MOST = 12  # each takes about 100 MB, and Python writes kernels no faster than so many compile them
IDLE_SECONDS = 3.0  # then a builder ends
_SECONDS_TO_HELP = 1.0  # if the builders deliver nothing for so long, the caller joins them
_SECONDS_IF_STUCK = 60.0

_Binary = Future[bytes]  # which is empty if the builder failed


class Builders:
    """`identity` is the device's name and driver, and `settings` the runtime's variables."""

    def __init__(self, library: Path, identity: str, settings: Mapping[str, str]) -> None:
        self._command = [sys.executable, "-I", "-S", builder_process.__file__, str(library)]
        self._identity = identity.encode()
        self._settings = settings
        self._jobs: queue.PriorityQueue[tuple[int, int, str, str, _Binary]] = queue.PriorityQueue()
        self._numbers = itertools.count()
        self._owner = os.getpid()
        # Any other executable is an application that embeds Python, and must not be run again.
        is_python = Path(sys.executable or "").name.startswith("python")
        self._can_start = is_python and not getattr(sys, "frozen", False)
        self.processes: set[subprocess.Popen[bytes]] = set()
        atexit.register(self.dismiss)

    def hire(self, count: int) -> None:
        """Starts processes until there are so many. It does not wait for them."""
        with contextlib.suppress(OSError, RuntimeError):  # there is no room for more
            while self._can_start and len(self.processes) < min(count, MOST):
                self._start()

    def dismiss(self) -> None:
        if os.getpid() == self._owner:
            for process in list(self.processes):
                self._end(process)

    def compiled(
        self, sources: Iterable[str], options: Callable[[str], str], cores: int
    ) -> Generator[tuple[str, bytes]]:
        """Each source with its binary, as they finish. An empty one is the caller's to compile.

        The builders begin while `sources` is still being written. The caller gets a share of the
        work if there is more than they can take, and they leave one of the `cores` free.
        """
        pending: dict[_Binary, str] = {}
        try:
            for source in sources:
                if not self.processes:
                    yield source, b""
                    continue
                pending[binary := _Binary()] = source
                # The longest go first, so that all builders finish at about the same time.
                self._jobs.put((-len(source), next(self._numbers), source, options(source), binary))
            while pending:
                can_help = len(self.processes) < min(cores, len(pending))
                for binary in self._next(pending, can_help):
                    is_built = binary.done() and not binary.cancelled()
                    yield pending.pop(binary), binary.result() if is_built else b""
        finally:
            for binary in pending:
                binary.cancel()

    @staticmethod
    def _next(pending: Mapping[_Binary, str], can_help: bool) -> list[_Binary]:
        """Those that are finished, or else some that the caller should take over."""
        if done := wait(pending, 0 if can_help else _SECONDS_TO_HELP, FIRST_COMPLETED).done:
            return list(done)
        for binary in sorted(pending, key=lambda each: -len(pending[each])):
            if binary.cancel():  # no builder has begun it
                return [binary]
        return list(wait(pending, _SECONDS_IF_STUCK, FIRST_COMPLETED).done or pending)

    def _start(self) -> None:
        others = {k: v for k, v in os.environ.items() if not k.startswith("CL_CONFIG_")}
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            process = subprocess.Popen(
                self._command,
                env={**others, **self._settings},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            self.processes.add(process)
            on_failure.callback(self._end, process)
            threading.Thread(
                target=self._feed, args=(process, ours), name="dnnlpy builder", daemon=True
            ).start()
            on_failure.pop_all()

    def _feed(self, process: subprocess.Popen[bytes], child: socket.socket) -> None:
        """Hands jobs to one builder until there are no more, or it fails."""
        is_usable = False
        with child, contextlib.suppress(OSError, queue.Empty):
            child.settimeout(_SECONDS_IF_STUCK)
            is_usable = receive(child) == self._identity
            while is_usable:
                _, _, source, options, binary = self._jobs.get(timeout=IDLE_SECONDS)
                if binary.set_running_or_notify_cancel():
                    built = b""
                    try:
                        send(child, options.encode())
                        send(child, source.encode())
                        built = receive(child)
                    finally:
                        binary.set_result(built)
        self._can_start &= is_usable
        self._end(process)

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.wait()
        self.processes.discard(process)

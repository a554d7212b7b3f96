"""Command lines and batch files, expanded lazily into problems."""

import bisect
import difflib
import itertools
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .._problems.descriptor import Descriptor
from .case import Case
from .errors import InputError
from .options import DRIVERS, IGNORED, Choice, is_option, parse_option
from .shapes import AnyDescriptor, parse_shape

MAX_NESTING = 32
MAX_FILES = 10_000
MAX_WORDS = 1_000_000
MAX_FILE_CHARACTERS = 16 << 20
MAX_PROBLEMS = 10_000_000

_DRIVER_LIST = ", ".join(f"--{driver}" for driver in DRIVERS)


class _Combinations(NamedTuple):
    """One descriptor under the options in force. `kept` lists those that --match leaves."""

    driver: str
    factors: tuple[tuple[Choice, ...], ...]
    shapes: Sequence[AnyDescriptor]  # one for each value of --mb
    kept: Sequence[int]

    def case(self, position: int) -> Case:
        index, shape = divmod(self.kept[position], len(self.shapes))
        chosen = []
        for factor in reversed(self.factors):
            index, digit = divmod(index, len(factor))
            chosen.append(factor[digit])
        return Case.from_choices(self.driver, self.shapes[shape], chosen[::-1])


class Suite:
    """The problems of a command line, in order. Each is built only when it is asked for.

    `engine` is the value of --engine, such as "gpu" or "gpu:1", or empty if there is none.
    """

    def __init__(self, words: Iterable[str]) -> None:
        reader = _WordReader()
        for word in words:
            reader.take(word, "")
        self.engine = reader.engine
        self._products = reader.products
        self._starts = [0, *itertools.accumulate(len(p.kept) for p in self._products)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Case:
        if not 0 <= index < len(self):
            raise IndexError(index)
        product = bisect.bisect_right(self._starts, index) - 1
        return self._products[product].case(index - self._starts[product])

    def __iter__(self) -> Iterator[Case]:
        return map(self.__getitem__, range(len(self)))

    def sample(self, count: int, seed: int = 0) -> list[Case]:
        """At most `count` of the problems, in order; always the same ones for a seed."""
        picked = random.Random(seed).sample(range(len(self)), min(count, len(self)))
        return [self[index] for index in sorted(picked)]


def split_words(text: str) -> list[tuple[int, str]]:
    """A batch file's words with their line numbers, comments dropped and continued lines joined."""
    words: list[tuple[int, list[str]]] = []
    continued = False  # the word before ended in a backslash
    spaced = False  # and a space came before that backslash
    for number, line in enumerate(text.replace("\ufeff", "").split("\n"), 1):
        for written in itertools.takewhile(lambda word: word[0] != "#", line.split()):
            if part := written.removesuffix("\\"):
                if continued and words and _continues(words[-1][1], part, spaced):
                    words[-1][1].append(part)
                else:
                    words.append((number, [part]))
            continued = part != written
            spaced = not part
    return [(number, "".join(parts)) for number, parts in words]


def _continues(parts: list[str], part: str, spaced: bool) -> bool:
    """Whether `part` continues the word that ended in a backslash.

    benchdnn always joins them. We keep them apart, as a shell does, where joining could only
    spoil an option that is complete already.
    """
    if part.startswith("--"):
        return False
    is_whole_option = parts[0].startswith("--") and parts[-1][-1] not in "=,+:"
    return not (spaced and is_whole_option and part[0] not in ",+:")


class _WordReader:
    """Reads words in order. Options stay in force into and out of batch files."""

    def __init__(self) -> None:
        self.products: list[_Combinations] = []
        self.engine = ""
        self._driver = ""
        self._options: dict[str, tuple[Choice, ...]] = {}
        self._pattern: re.Pattern[str] | None = None
        self._open_files: list[Path] = []
        self._files = 0
        self._words = 0
        self._problems = 0

    def take(self, word: str, place: str) -> None:
        try:
            self._take(word)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{place}{error}") from None

    def _take(self, word: str) -> None:
        if not word.isprintable():
            raise ValueError(f"{word!r} holds a character that does not print")
        name, equals, value = word.partition("=")
        if (name.startswith("--") and name[2:] in IGNORED) or re.fullmatch("-v[0-9]+", word):
            return
        if word.startswith("--") and word[2:] in DRIVERS:
            if word[2:] != self._driver:
                self._driver = word[2:]
                self._reset()
        elif name == "--batch":
            self._include(value)
        elif name == "--engine":
            self._set_engine(value)
        elif word == "--reset":
            self._reset()
        elif word.startswith("--") and not (equals or word == "--match" or is_option(word[2:])):
            raise ValueError(_unknown_driver(word))
        elif not self._driver:
            raise ValueError(f"a driver ({_DRIVER_LIST}) must come before {word!r}")
        elif name == "--match":
            self._pattern = _compile(value) if value else None
        elif word.startswith("--"):
            choices = parse_option(self._driver, word)
            self._options[choices[0].field] = choices
        else:
            self._add(word)

    def _reset(self) -> None:
        self._options = {}
        self._pattern = None

    def _set_engine(self, value: str) -> None:
        if not re.fullmatch("(cpu|gpu)(:[0-9]{1,9})?", engine := value.lower()):
            raise ValueError(f"--engine={value}: it must be cpu or gpu, or gpu:N for the Nth one")
        if self.engine not in ("", engine):
            raise ValueError(
                f"--engine={value} follows --engine={self.engine}; a run has one device"
            )
        self.engine = engine

    def _include(self, name: str) -> None:
        if not name:
            raise ValueError("--batch needs a file, as in --batch=FILE")
        path = self._open_files[-1].parent / name if self._open_files else Path(name)
        try:
            # Comments may be in any encoding; the words themselves are ASCII.
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(MAX_FILE_CHARACTERS + 1)
            if any(path.samefile(other) for other in self._open_files):
                raise ValueError(f"batch file {path} includes itself")
        except OSError as error:
            raise ValueError(f"cannot read batch file {path}: {error.strerror}") from None
        if "\0" in text:
            raise ValueError(f"batch file {path} is not UTF-8 text (UTF-16?); save it as UTF-8")
        _limit(len(text), MAX_FILE_CHARACTERS, f"characters in {path}")
        words = split_words(text)
        self._files += 1
        self._words += len(words)
        _limit(len(self._open_files) + 1, MAX_NESTING, "levels of nested batch files")
        _limit(self._files, MAX_FILES, "batch files included")
        _limit(self._words, MAX_WORDS, "words in the batch files")
        self._open_files.append(path)
        for line, word in words:
            self.take(word, f"{path}:{line}: ")
        self._open_files.pop()

    def _add(self, word: str) -> None:
        shape = parse_shape(self._driver, word)
        options = dict(self._options)
        batches = options.pop("mb", (Choice("mb"),))
        size = len(batches) * math.prod(map(len, options.values()))
        self._problems += size
        _limit(self._problems, MAX_PROBLEMS, "problems")
        shapes = [
            replace(shape, batch=mb.value)
            if isinstance(shape, Descriptor) and isinstance(mb.value, int) and mb.value
            else shape
            for mb in batches
        ]
        kept: Sequence[int] = range(size)
        if self._pattern:
            words = [[c.word and f"{c.word} " for c in factor] for factor in options.values()]
            lines = map("".join, itertools.product(*words, map(str, shapes)))
            kept = list(itertools.compress(kept, map(self._pattern.search, lines)))
        self.products.append(_Combinations(self._driver, tuple(options.values()), shapes, kept))


def _unknown_driver(word: str) -> str:
    close = difflib.get_close_matches(word[2:42], [*DRIVERS, "reset"], cutoff=0.75)
    hint = f"; did you mean --{close[0]}?" if close else ""
    return f"unknown driver {word!r}: dnnlpy has {_DRIVER_LIST}{hint}"


def _limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"more than the limit of {limit:,} {what}")


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        # A leading .* changes no search's answer, but makes each miss take quadratic time.
        return re.compile(re.sub(r"^\.\*(?![?+*{])", "", pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"--match={pattern}: not a regular expression: {error}") from None

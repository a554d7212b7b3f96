"""Tuning tables and their text: a header with the version, then the entries, one to a line."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TextIO

from .._problems.arguments import choice
from .._problems.tensor import LAYOUTS
from ..codegen._schedule import Schedule, Space
from ._key import ConvKey

VERSION = 1
_HEADER = re.compile(r"#\s*dnnlpy\s+tuning\s+table,\s+version\s+([0-9]{1,9})")
_PARAMETER = re.compile(r"(\w+)=(-?[0-9]{1,18})")
_FORCED = "(forced)"


@dataclass(frozen=True)
class Entry:
    """The schedule for the problems that `filter` matches, where the source has this layout.

    A `forced` entry was tuned with its algorithm given. It holds that algorithm's best parameters,
    but does not say that the algorithm is the fastest.
    """

    filter: ConvKey
    layout: str
    schedule: Schedule
    forced: bool = False
    comments: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def parse(cls, text: str) -> "Entry":
        words = text.split()
        if len(words) < 8:
            raise ValueError(
                f"{text!r} is no entry, which has a filter of six fields, a layout, an algorithm "
                "and its parameters"
            )
        key = ConvKey.parse(" ".join(words[:6]))
        layout = choice("the layout", words[6], LAYOUTS)
        schedule = _schedule(words[7].removesuffix(_FORCED), words[8:], space_of(key))
        return cls(key, layout, schedule, forced=words[7].endswith(_FORCED))

    @property
    def slot(self) -> tuple[ConvKey, str, str]:
        """What identifies an entry: a table holds at most one entry in each slot."""
        return self.filter, self.layout, self.schedule.algorithm if self.forced else ""

    @property
    def choices(self) -> tuple[str, str, str]:
        """The layout, algorithm and parameters, as text."""
        algorithm = self.schedule.algorithm + _FORCED * self.forced
        return self.layout, algorithm, parameters_text(self.schedule)

    def __str__(self) -> str:
        return " ".join((str(self.filter), *self.choices)).rstrip()


class Table:
    """A set of entries. A later entry replaces an earlier one in the same slot."""

    def __init__(self, entries: Iterable[Entry] = (), comments: tuple[str, ...] = ()) -> None:
        self.comments = comments  # those below the last entry
        self._by_desc: dict[str, dict[object, Entry]] = {}
        for entry in entries:
            self.add(entry)

    @classmethod
    def parse(cls, text: str, source: str) -> "Table":
        """Raises ValueError that names `source` and the line."""
        entries: dict[object, tuple[int, Entry]] = {}
        comments: list[str] = []
        for number, line in enumerate(text.split("\n"), 1):
            content, mark, remark = line.strip().partition("#")
            try:
                if header := _HEADER.fullmatch(mark + remark):
                    _require_version(int(header[1]))
                elif mark:
                    comments.append(mark + remark)
                if content:
                    entry = replace(Entry.parse(content), comments=tuple(comments))
                    first, other = entries.setdefault(entry.slot, (number, entry))
                    if other != entry:
                        raise ValueError(f"line {first} has this filter and layout too; keep one")
                    if first == number:
                        comments.clear()
            except ValueError as error:
                raise ValueError(f"{source}:{number}: {error}") from None
        return cls((entry for _, entry in entries.values()), tuple(comments))

    def add(self, entry: Entry) -> None:
        """If it replaces an entry, that entry's comments are kept."""
        slots = self._by_desc.setdefault(entry.filter.canonical_desc, {})
        if entry.slot in slots:
            entry = replace(entry, comments=slots[entry.slot].comments + entry.comments)
        slots[entry.slot] = entry

    def remove(self, entry: Entry) -> None:
        """Empties the slot of `entry`. The comments that were there move to the table's end."""
        if old := self._by_desc.get(entry.filter.canonical_desc, {}).pop(entry.slot, None):
            self.comments = old.comments + self.comments

    def matching(self, key: ConvKey, layout: str) -> list[Entry]:
        entries = self._by_desc.get(key.canonical_desc, {}).values()
        return [entry for entry in entries if entry.layout == layout and entry.filter.matches(key)]

    def write_csv(self, file: TextIO) -> None:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*ConvKey.csv_keys(), "layout", "algorithm", "parameters"])
        writer.writerows([*str(entry.filter).split(), *entry.choices] for entry in self)

    def __iter__(self) -> Iterator[Entry]:
        return iter(
            sorted((e for slots in self._by_desc.values() for e in slots.values()), key=str)
        )

    def __str__(self) -> str:
        lines = [line for entry in self for line in (*entry.comments, str(entry))]
        return "\n".join([f"# dnnlpy tuning table, version {VERSION}", *lines, *self.comments, ""])


def parameters_text(schedule: Schedule) -> str:
    return " ".join(f"{name}={value}" for name, value in schedule.parameters)


def space_of(key: ConvKey) -> Space:
    """The parameters of the key's hardware. Only that hardware's generators are imported."""
    if key.hardware.startswith("cpu"):
        from ..codegen._cpu.convolution import planning as convolution

        return convolution.SPACE
    from ..codegen._gpu import tiling

    return tiling.SPACE


def _require_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(
            f"the table has format version {version}, and this dnnlpy reads version {VERSION}; "
            "upgrade dnnlpy, or set DNNLPY_TUNING_TABLE to another file"
        )


def _schedule(algorithm: str, words: list[str], space: Space) -> Schedule:
    allowed = space[choice("the algorithm", algorithm, tuple(space))]
    parameters: dict[str, int] = {}
    for word in words:
        if not (found := _PARAMETER.fullmatch(word)):
            raise ValueError(f"parameter {word!r} must read name=integer")
        name = choice(f"a parameter of {algorithm}", found[1], tuple(allowed))
        value = int(found[2])
        if name in parameters:
            raise ValueError(f"parameter {name} is given twice")
        if value not in allowed[name]:
            raise ValueError(f"{word} must be in {allowed[name]}")
        parameters[name] = value
    return Schedule(algorithm, tuple(sorted(parameters.items())))

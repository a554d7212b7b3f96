"""Show, fill or clear the cache of kernels and models."""

import argparse
import itertools
from collections.abc import Iterator, Mapping, Sequence

from rich.filesize import decimal

import dnnlpy as dn

from .._benchdnn.errors import InputError
from .._graph.settings import ALGORITHMS, PRECISIONS
from .._model import plan_store
from .._model.source import Port
from .._runtime import cache
from ..verify._model import random_inputs
from .common import printable, progress_bar
from .models import named_shape

Shapes = dict[str, tuple[int, ...]]

_USUAL_LENGTH = 32
_USUAL_SIDE = 224


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--clear", action="store_true", help="the same as the action clear")
    parser.add_argument("--warm", metavar="MODEL", help="build, plan and pack this model now")
    group = parser.add_argument_group("options for --warm, which must be those of later loads")
    group.add_argument(
        "--shape",
        type=named_shape,
        action="append",
        default=[],
        metavar="[NAME=]1x3x224x224",
        help="the shape of that input, or of each that has this rank; repeat it for more calls",
    )
    group.add_argument("--precision", choices=PRECISIONS)
    group.add_argument("--algorithm", choices=ALGORITHMS)
    group.add_argument("--threads", type=int, metavar="N")
    group.add_argument("--device", metavar="FILTER")


def run(args: argparse.Namespace) -> int:
    if not args.warm and any(
        [args.shape, args.precision, args.algorithm, args.threads, args.device]
    ):
        raise InputError("the options for a model need --warm MODEL")
    if args.clear or args.action == "clear":
        cache.clear()
    if args.warm:
        _warm(args)
    for shelf in cache.SHELVES:
        folder, entries, size = cache.usage(shelf)
        print(f"{printable(str(folder))}: {entries} entries, {decimal(size)}")
    return 0


def _warm(args: argparse.Namespace) -> None:
    options = {key: vars(args)[key] for key in ("device", "precision", "algorithm", "threads")}
    before = plan_store.counts.copy()
    try:
        model = dn.load(args.warm, **options)
        with progress_bar("Building kernels") as model.on_build:
            if not args.shape and any(name.startswith("past_key_values.") for name in model.inputs):
                list(dn.generate(model, [0] * _USUAL_LENGTH, max_new_tokens=3))
            else:
                for shapes in _calls(model.inputs, args.shape):
                    model(**random_inputs(model.inputs, shapes, seed=0))
    except (TypeError, IndexError, MemoryError, ImportError) as refusal:
        raise InputError(str(refusal)) from None
    counts = plan_store.counts - before
    if counts["lost"] or not counts:
        raise InputError(
            f"the model's plans were not kept in {cache.folder(cache.MODELS)}: it needs a device, "
            "a folder of your own, and room on the disk and under DNNLPY_MODEL_CACHE_MIB"
        )


def _calls(
    ports: Mapping[str, Port], given: Sequence[tuple[str, tuple[int, ...]]]
) -> Iterator[Shapes]:
    """The first call takes each input's first shape, and so on. A shorter list repeats its last."""
    lists: dict[str, list[tuple[int, ...]]] = {}
    for name, shape in given:
        fitting = (
            n for n, port in ports.items() if port.shape is None or len(port.shape) == len(shape)
        )
        if not (names := [name] if name else list(fitting)):
            raise InputError(f"the model has no input of {len(shape)} axes")
        for each in names:
            lists.setdefault(each, []).append(shape)
    shapes = {name: _usual(port.shape) for name, port in ports.items() if port.shape is not None}
    for row in list(itertools.zip_longest(*lists.values())) or [()]:
        shapes |= {name: shape for name, shape in zip(lists, row, strict=True) if shape is not None}
        yield shapes


def _usual(stated: Sequence[int | str | None]) -> tuple[int, ...]:
    """One text or one image. Any other extent of 1 would be a class of shapes of its own."""
    extent = _USUAL_SIDE if len(stated) == 4 else _USUAL_LENGTH
    usual = [1, *[extent] * (len(stated) - 1)] if len(stated) > 1 else [extent]
    return tuple(n if isinstance(n, int) else usual[axis] for axis, n in enumerate(stated))

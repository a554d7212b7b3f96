"""The options of each benchdnn driver, and the field of a Case that each one sets."""

import difflib
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from . import values
from .errors import Unsupported
from .tags import parse_tag


class Choice(NamedTuple):
    """One value of an option's comma list.

    `word` is the option with that value alone, or empty for the default.
    """

    field: str
    word: str = ""
    value: object = None
    unsupported: str = ""


def _types(text: str, count: int) -> tuple[str, ...]:
    names = text.split(":")
    if len(names) not in (1, count):
        raise ValueError(f"it takes 1 type or {count}, not {len(names)}")
    return tuple(map(values.data_type, names)) * (count // len(names))


def _conv_config(text: str) -> tuple[str, ...]:
    joined = re.sub(r"_(wino|full|no_limits)$", "", text.lower())
    return _types(re.sub(r"(?<=[0-9])(?=b?f|[su])", ":", joined), 3)


def _bias_type(text: str) -> str | None:
    return None if text == "undef" else values.data_type(text)


def _leading_dimensions(text: str) -> tuple[int, ...]:
    if text.count(":") != 2:
        raise ValueError("it takes LDA:LDB:LDD, any of which may be empty")
    return tuple(values.integer(part or "0") for part in text.split(":"))


def _strides(text: str) -> tuple[tuple[int, ...], ...]:
    if not re.fullmatch("{0}:{0}:{0}".format("([0-9]{1,18}(x[0-9]{1,18})*)?"), text):
        raise ValueError("it takes SRC:WEI:DST, such as 8x1::6x1, any of which may be empty")
    return tuple(tuple(map(int, part.split("x"))) if part else () for part in text.split(":"))


def _names(*names: str, **aliases: str) -> Callable[[str], str]:
    return partial(values.one_of, names={name.lower(): name for name in names} | aliases)


_OptionTable = dict[str, tuple[str, Callable[[str], object]]]

_SHARED: _OptionTable = {
    "attr-scales": ("scales", values.scales),
    "attr-zero-points": ("zero_points", values.zero_points),
    "attr-post-ops": ("post_ops", values.post_ops),
}
_SPATIAL: _OptionTable = {
    "dir": ("direction", _names("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB", "BWD_DW")),
    "mb": ("mb", values.integer),
}
_PRODUCT: _OptionTable = {
    "dt": ("types", partial(_types, count=3)),
    "cfg": ("types", _conv_config),
    "bia-dt": ("bias_type", _bias_type),
    "bia_dt": ("bias_type", _bias_type),
    "stag": ("src_tag", parse_tag),
    "wtag": ("weight_tag", parse_tag),
    "dtag": ("dst_tag", parse_tag),
}
_CONV_ALGORITHM = _names(
    "direct",
    "auto",
    wino="winograd",
    convolution_direct="direct",
    convolution_auto="auto",
    convolution_wino="winograd",
    deconvolution_direct="direct",
    deconvolution_wino="winograd",
)
_POOL_ALGORITHM = _names(
    "max",
    "avg_np",
    "avg_p",
    pooling_max="max",
    pooling_avg_exclude_padding="avg_np",
    pooling_avg_include_padding="avg_p",
)
_CONV: _OptionTable = {**_SPATIAL, **_PRODUCT, "alg": ("algorithm", _CONV_ALGORITHM), **_SHARED}
_POOL: _OptionTable = {
    **_SPATIAL,
    "dt": ("types", partial(_types, count=2)),
    "cfg": ("types", values.pool_types),
    "tag": ("src_tag", parse_tag),
    "alg": ("algorithm", _POOL_ALGORITHM),
    **_SHARED,
}
_BRGEMM: _OptionTable = {
    **_PRODUCT,
    "ld": ("leading_dimensions", _leading_dimensions),
    "alpha": ("alpha", values.real),
    "beta": ("beta", values.real),
    "bs": ("batch_size", values.integer),
    "batch-kind": ("batch_kind", _names("addr", "offs", "strd")),
    **_SHARED,
}
_MATMUL: _OptionTable = {
    **_PRODUCT,
    "strides": ("strides", _strides),
    "bia_mask": ("bias_mask", values.integer),
    **_SHARED,
    "attr-scales": ("scales", partial(values.scales, masked=True)),
    "attr-zero-points": ("zero_points", partial(values.zero_points, masked=True)),
}
DRIVERS = {
    "conv": _CONV,
    "deconv": _CONV,
    "pool": _POOL,
    "brgemm": _BRGEMM,
    "matmul": _MATMUL,
    "ip": {**_SPATIAL, **_PRODUCT, **_SHARED},
}

# Options that dnnlpy lacks, unless a driver lists them.
# The pattern matches the values at which the option has no effect.
_OUTSIDE_SCOPE = {
    "strides": "(::)?",
    "attr-rounding-mode": r"(\w+:environment(\+|$))*",
    "attr-dropout": "0?",
    "attr-precomputed-reductions": "",
    "attr-oscale": "",
    "encoding": "(::)?",
    "grouped": "",
}

# These steer oneDNN or benchdnn itself, and leave a problem's right answer as it is.
IGNORED = frozenset(
    """attr-fpmath attr-acc-mode attr-scratchpad attr-deterministic brgemm-attr impl skip-impl
    global-impl global-skip-impl cpu-isa-hints ctx-init ctx-exe mode mode-modifier
    allow-enum-tags-only attr-same-pd-check buffer-prefix canonical check-ref-impl cold-cache
    execution-mode fast-ref fast-ref-gpu fix-times-per-prb max-ms-per-prb mem-check memory-kind
    num-streams perf-template repeats-per-prb runtime_dims_masks start stream-kind summary
    verbose""".split()  # noqa: SIM905
)


def is_option(name: str) -> bool:
    """Whether any driver has an option of this name."""
    return name in _OUTSIDE_SCOPE or any(name in options for options in DRIVERS.values())


@lru_cache(maxsize=1024)
def parse_option(driver: str, word: str) -> tuple[Choice, ...]:
    """The choices that ``--name=a,b,c`` lists. An empty one stands for the default."""
    name, equals, listed = word.removeprefix("--").partition("=")
    if name in _OUTSIDE_SCOPE and name not in DRIVERS[driver] and equals:
        return tuple(
            Choice(name)
            if re.fullmatch(_OUTSIDE_SCOPE[name], text)
            else Choice(name, f"--{name}={text}", unsupported=f"option --{name}")
            for text in listed.split(",")
        )
    if name not in DRIVERS[driver]:
        close = difflib.get_close_matches(name[:40], [*DRIVERS[driver], "batch", "match", "reset"])
        hint = f"; did you mean --{close[0]}?" if close else ""
        raise ValueError(f"--{driver} has no option {'--' + name!r}{hint}")
    if not equals:
        raise ValueError(f"--{name} needs a value, as in --{name}=VALUE")
    field, parse = DRIVERS[driver][name]

    def choose(text: str) -> Choice:
        try:
            return Choice(field, f"--{name}={text}", parse(text)) if text else Choice(field)
        except Unsupported as reason:
            return Choice(field, f"--{name}={text}", unsupported=str(reason))
        except ValueError as error:
            raise ValueError(f"--{name}={text}: {error}") from None

    return tuple(map(choose, listed.split(",")))

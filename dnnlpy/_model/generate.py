"""`generate`: a decoder's tokens, one after another."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._graph.last_token import with_last_token
from .._problems import arguments
from .._problems.errors import IndexRangeError
from .model import Model
from .segment import Segment
from .stream import Stream

_CHUNK = 2048  # tokens of a prompt in one call, which bounds its temporary arrays
_LIKELIEST = 256  # so many tokens nearly always reach `top_p`, and are far quicker to sort than all

# The inputs that `generate` can make, from the number of tokens before a call and after it.
_MADE: dict[str, Callable[[int, int], Any]] = {
    "attention_mask": lambda _, end: np.ones((1, end), np.int64),
    "position_ids": lambda start, end: np.arange(start, end)[None],
    "cache_position": np.arange,
    "use_cache_branch": lambda start, _: np.array([start > 0]),
    "num_logits_to_keep": lambda *_: np.array(1),
}


def generate(
    model: Model,
    prompt_ids: Any,
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop: Iterable[int] | int = (),
    seed: Any = None,
) -> Iterator[int]:
    """Yields the ids of the tokens that follow the prompt, until it has yielded one in `stop`.

    `model` is a loaded decoder, with `input_ids` and `logits`. At temperature 0 each token is the
    likeliest. Otherwise it is drawn from the fewest tokens whose probabilities reach `top_p`.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model is {type(model).__name__}; it must come from dnnlpy.load")
    if "input_ids" not in model.inputs or "logits" not in model.outputs:
        raise ValueError("the model is no decoder: it needs an input_ids and an output logits")
    count = arguments.integer("max_new_tokens", max_new_tokens, 0)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; it must be finite, and 0 or more")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p is {top_p}; it must be above 0, and at most 1")
    stops = frozenset(map(operator.index, stop if isinstance(stop, Iterable) else [stop]))
    prompt = _checked_prompt(prompt_ids, model.outputs["logits"].shape)
    random = np.random.default_rng(seed) if temperature else None
    decoder = _Decoder(model)

    def tokens() -> Iterator[int]:
        ids = prompt
        for _ in range(count):
            logits = decoder.logits_after(ids)
            token = _drawn(logits, temperature, top_p, random) if random else int(logits.argmax())
            yield token
            if token in stops:
                return
            ids = np.array([token])

    return tokens()


class _Decoder:
    """One text in a model. One without a cache has to read the whole text for each token."""

    def __init__(self, model: Model) -> None:
        model = _for_last_token(model)
        has_cache = any(name.startswith("past_key_values.") for name in model.inputs)
        self._call: Model | Stream = model.stateful() if has_cache else model
        self._types = {name: port.dtype for name, port in self._call.inputs.items()}
        if unknown := self._types.keys() - {"input_ids", *_MADE}:
            raise ValueError(f"generate cannot make the model's input {min(unknown)!r}")
        self._place = [*self._call.outputs].index("logits")
        self._text = np.zeros(0, np.int64)
        self._length = 0

    def logits_after(self, ids: NDArray[Any]) -> NDArray[Any]:
        if isinstance(self._call, Model):
            self._text = np.concatenate([self._text, ids])
            return self._logits(self._text, 0)
        for first in range(0, len(ids), _CHUNK):
            logits = self._logits(ids[first : first + _CHUNK], self._length + first)
        self._length += len(ids)
        return logits

    def _logits(self, ids: NDArray[Any], start: int) -> NDArray[Any]:
        inputs = {
            name: np.asarray(
                _MADE[name](start, start + len(ids)) if name in _MADE else ids[None], dtype
            )
            for name, dtype in self._types.items()
        }
        try:
            results = self._call(**inputs)
        except IndexRangeError as error:  # from an embedding, of either tokens or positions
            raise IndexRangeError(
                f"{start + len(ids)} tokens are more than the model's longest context, or an id is "
                "outside its vocabulary"
            ) from error
        logits = results[self._place] if isinstance(results, tuple) else results
        return np.asarray(logits.reshape(-1, logits.shape[-1])[-1], np.float32)


def _for_last_token(model: Model) -> Model:
    """The model with only its last token's logits. It is kept, and so are its plans."""
    main, place = model._main, [*model.outputs].index("logits")
    if not isinstance(main, Segment):
        return model
    if _for_last_token not in model._derived:
        segment = Segment(
            lambda given: with_last_token(main.write(given), place), main.inputs, (), main.on_host
        )
        segment.store = main.store and main.store.for_part("last token")
        trimmed = Model(model._ports, segment, model._device, model._settings)
        model._derived.setdefault(_for_last_token, trimmed)
    found: Model = model._derived[_for_last_token]
    found.on_build = model.on_build
    return found


def _checked_prompt(given: Any, logits: tuple[Any, ...] | None) -> NDArray[np.int64]:
    ids = np.asarray([*given] if isinstance(given, Iterator) else given)
    if not ids.size:
        raise ValueError("the prompt is empty; it needs at least one token")
    if ids.dtype.kind not in "iu":
        raise TypeError(f"the prompt holds {ids.dtype}; it must hold tokens' ids, as integers")
    if ids.shape not in ((ids.size,), (1, ids.size)):
        raise ValueError(f"the prompt has shape {ids.shape}; it must be one sequence of ids")
    # Where the file does not state the size of its vocabulary, the embedding checks the ids.
    size = logits[-1] if logits and isinstance(logits[-1], int) else 2**31
    if (outside := ids[(ids < 0) | (ids >= size)]).size:
        known = f", of {size} tokens" if size < 2**31 else ""
        raise IndexRangeError(f"the prompt's id {outside[0]} is outside the vocabulary{known}")
    return ids.astype(np.int64).ravel()


def _drawn(logits: NDArray[Any], temperature: float, top_p: float, random: Any) -> int:
    top = logits.max()
    if not np.isfinite(top):
        raise ValueError(f"the model's largest logit is {top}, so no token can be drawn")
    with np.errstate(over="ignore"):
        weights = np.exp((logits - top) * np.float32(min(1 / temperature, 1e38)))
    tokens = np.arange(weights.size) if top_p == 1 else _nucleus(weights, top_p)
    sums = np.cumsum(weights[tokens], dtype=np.float64)
    return int(tokens[np.searchsorted(sums, (1 - random.random()) * sums[-1])])


def _nucleus(weights: NDArray[Any], top_p: float) -> NDArray[Any]:
    """The fewest tokens that have that share of the weights, from the likeliest on."""
    wanted = top_p * weights.sum(dtype=np.float64)
    tokens = np.arange(weights.size)
    if weights.size > _LIKELIEST:
        likeliest = np.sort(np.argpartition(weights, -_LIKELIEST)[-_LIKELIEST:])
        tokens = likeliest if weights[likeliest].sum(dtype=np.float64) >= wanted else tokens
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    return tokens[: np.searchsorted(np.cumsum(weights[tokens], dtype=np.float64), wanted) + 1]

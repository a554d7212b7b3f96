"""Compares SmolLM2-135M in float32 with transformers, and in 4 bits with onnxruntime-genai.

python -m benchmarks.language_accuracy
"""

import sys
from typing import Any

import numpy as np
import onnxruntime_genai as og
from numpy.typing import NDArray
from tokenizers import Tokenizer

import dnnlpy as dn
from benchmarks.models import ROOT
from examples.chat import FOLDER, NAME, exported

_PROMPT, _WRITTEN, _PAGE = 40, 48, 600  # tokens
_LOGITS_ALLOWED, _PERPLEXITY_ALLOWED = 2e-4, 0.01


def _streamed(model: dn.Model, ids: list[int], first: int) -> NDArray[Any]:
    """The logits of a prompt of `first` tokens, and then of one token a call."""
    stream, ends = model.stateful(), range(first, len(ids) + 1)
    steps = (
        stream(input_ids=[ids[start:end]], attention_mask=[[1] * end])[0]
        for start, end in zip([0, *ends], ends, strict=False)
    )
    return np.concatenate(list(steps))


def _perplexity(logits: NDArray[Any], ids: list[int]) -> float:
    rows = logits[:-1] - logits[:-1].max(1, keepdims=True)
    chosen = rows[np.arange(len(rows)), ids[1:]]
    return float(np.exp(np.mean(np.log(np.exp(rows).sum(1)) - chosen)))


def _agrees_in_float32(prompt: list[int]) -> bool:
    import torch
    import transformers

    model = dn.load(exported("fp32") / "model.onnx")
    ids = prompt + list(dn.generate(model, prompt, max_new_tokens=_WRITTEN))
    peer = transformers.AutoModelForCausalLM.from_pretrained(NAME, cache_dir=FOLDER / "downloads")
    with torch.no_grad():
        expected = peer.float()(torch.tensor([ids[:-1]])).logits[0].numpy()
    is_same = ids[len(prompt) :] == expected[len(prompt) - 1 :].argmax(1).tolist()
    error = np.abs(_streamed(model, ids[:-1], len(prompt)) - expected).max()
    print(f"float32: {'the same' if is_same else 'other'} {_WRITTEN} tokens as transformers;")
    print(f"  logits differ by up to {error:.1e}")
    return bool(is_same and error <= _LOGITS_ALLOWED)


def _agrees_in_4_bits(ids: list[int]) -> bool:
    model, peer = dn.load(exported() / "model.onnx"), og.Model(str(exported()))
    options = og.GeneratorParams(peer)
    options.set_search_options(max_length=len(ids) + 1)
    generator = og.Generator(peer, options)
    generator.append_tokens(np.array(ids, np.int32))
    expected = _perplexity(generator.get_output("logits")[0], ids)
    found = [_perplexity(_streamed(model, ids, first), ids) for first in (len(ids), _PROMPT)]
    print(f"4 bits: perplexity {found[0]:.2f} in one call, and {found[1]:.2f} token by token;")
    print(f"  onnxruntime-genai has {expected:.2f}")
    return all(abs(each / expected - 1) <= _PERPLEXITY_ALLOWED for each in found)


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(str(exported() / "tokenizer.json"))
    page = tokenizer.encode((ROOT / "README.md").read_text("utf-8")).ids[:_PAGE]
    sys.exit(not all([_agrees_in_4_bits(page), _agrees_in_float32(page[:_PROMPT])]))

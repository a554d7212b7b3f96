"""Write the text that a language model gives for a prompt."""

import argparse
import importlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dnnlpy as dn

from .._benchdnn.errors import InputError
from .common import choose_device, positive, printable, progress_bar

_MODEL_FILES = ("model.onnx", "onnx/model.onnx", "decoder_model_merged.onnx")
_WARM_UP_TOKENS = 256  # enough for the plan that a longer prompt takes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, help="holds model.onnx and tokenizer.json")
    add("prompt")
    add("--chat", action="store_true", help="put the prompt into the folder's chat template")
    add("--max-new-tokens", type=positive, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1")
    add("--seed", type=int, help="for a temperature above 0")
    add("--device", help="a filter such as cpu, gpu or opencl:gpu:0; reference")
    parser.set_defaults(engine=None)


def run(args: argparse.Namespace) -> int:
    if not args.prompt:
        raise InputError("the prompt is empty")
    folder: Path = args.folder
    path = next((folder / name for name in _MODEL_FILES if (folder / name).is_file()), None)
    if path is None:
        raise InputError(f"{folder} is not a folder with a model.onnx")
    tokenizer, settings = _tokenizer(folder), _settings(folder)
    text = _as_chat(args.prompt, folder, settings) if args.chat else args.prompt
    prompt = tokenizer.encode(text, add_special_tokens=not args.chat).ids
    count = args.max_new_tokens
    longest = settings.get("context_length") or settings.get("max_position_embeddings")
    if isinstance(longest, int):
        if len(prompt) > longest:
            raise InputError(
                f"{len(prompt)} tokens are more than the longest context, of {longest}"
            )
        count = min(count, longest - len(prompt) + 1)
    device, description = choose_device(args)
    try:
        model = dn.load(path, device=device)
        tokens = dn.generate(
            model, prompt, max_new_tokens=count, temperature=args.temperature, top_p=args.top_p,
            stop=_stops(settings, tokenizer), seed=args.seed,
        )  # fmt: skip
        # The rates are to show the model's speed, and not that of planning it.
        with progress_bar("Building kernels") as model.on_build:
            list(dn.generate(model, prompt[:_WARM_UP_TOKENS], max_new_tokens=min(count, 3)))
        seconds = _write(tokens, tokenizer, prompt)
    except (TypeError, IndexError, MemoryError, ImportError) as refusal:
        raise InputError(str(refusal)) from None
    rates = f"Read {len(prompt)} tokens at {len(prompt) / seconds[0]:.0f} tokens/s"
    rates += f", and wrote {len(seconds)}"
    rates += f" at {len(seconds[1:]) / sum(seconds[1:]):.1f} tokens/s" if seconds[1:] else ""
    print(printable(f"{rates}, on {description}"), file=sys.stderr)
    return 0


def _write(tokens: Iterator[int], tokenizer: Any, prompt: list[int]) -> list[float]:
    """Gives the time that each token took. A character may span tokens, and waits for the last."""
    pieces = _imported("tokenizers").decoders.DecodeStream(skip_special_tokens=True)
    for token in prompt:  # some tokenizers drop the space before a text's first word
        pieces.step(tokenizer, token)
    seconds, start = [], time.perf_counter()
    for token in tokens:
        seconds.append(time.perf_counter() - start)
        piece = pieces.step(tokenizer, token) or ""
        print("\t".join(map(printable, piece.split("\t"))), end="", flush=True)
        start = time.perf_counter()
    print()
    return seconds


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"this needs {name}: pip install 'dnnlpy[generate]'") from None


def _tokenizer(folder: Path) -> Any:
    path, tokenizers = folder / "tokenizer.json", _imported("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the package raises nothing more exact
        raise InputError(f"{path} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _settings(folder: Path) -> dict[str, Any]:
    """What the folder's files say of the model. A later one wins."""
    settings: dict[str, Any] = {}
    for name in ("tokenizer_config", "config", "generation_config", "genai_config"):
        if (path := folder / f"{name}.json").is_file():
            try:
                found = json.loads(path.read_bytes())
                settings |= found["model"] if name == "genai_config" else found
            except (ValueError, TypeError, KeyError) as error:
                raise InputError(f"{path} holds no settings: {error}") from None
    return settings


def _stops(settings: dict[str, Any], tokenizer: Any) -> list[int]:
    ids, name = settings.get("eos_token_id"), settings.get("eos_token")
    found = [*ids] if isinstance(ids, list) else [ids]
    found.append(tokenizer.token_to_id(name) if isinstance(name, str) else None)
    return [each for each in found if isinstance(each, int)]


def _as_chat(prompt: str, folder: Path, settings: dict[str, Any]) -> str:
    """The template is the model's own program, so it runs in Jinja's sandbox."""
    path = folder / "chat_template.jinja"
    template = path.read_text("utf-8") if path.is_file() else settings.get("chat_template")
    if not isinstance(template, str):
        raise InputError(f"{folder} has no chat template")
    sandbox = _imported("jinja2.sandbox").ImmutableSandboxedEnvironment
    environment = sandbox(trim_blocks=True, lstrip_blocks=True)
    marks = {n: v for n, v in settings.items() if n.endswith("_token") and isinstance(v, str)}
    messages = [{"role": "user", "content": prompt}]
    try:
        made = environment.from_string(template)
        return str(made.render(marks, messages=messages, add_generation_prompt=True))
    except Exception as error:  # a template can raise anything
        raise InputError(f"the chat template in {folder} failed: {error}") from None

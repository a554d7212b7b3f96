"""What six users of ONNX Runtime are for, each through its own interface, on generated inputs.

Each function imports its library, so the caller decides first what `onnxruntime` is.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RATE = 16_000  # samples a second, for the voice detectors
SENTENCES = (
    "The harbour was quiet that morning.",
    "Nobody on the ferry had expected the fog to lift so early, and the passengers crowded along "
    "the rail to watch the islands go by, one after another.",
    "Mind the gap.",
    "Please leave your luggage at the front desk.",
    "The next train to the airport leaves from platform nine in twelve minutes.",
    "Turn left at the bridge.",
    "A cold wind came down from the hills, and by evening the whole valley lay under snow.",
    "Your parcel will arrive on Thursday before noon.",
    "Thank you for waiting.",
    "When the library closes, the last reader turns off the lamps and locks the heavy door behind "
    "her, as she has done for years.",
)


class Job(NamedTuple):
    """`serve` gives the library's answer for one of the `inputs`."""

    serve: Callable[[Any], Any]
    inputs: Sequence[Any]


def page(width: int, height: int, lines: int, seed: int) -> NDArray[np.uint8]:
    """A grainy picture of some lines of text, of varied lengths and sizes."""
    from PIL import Image, ImageDraw, ImageFont

    rng = np.random.default_rng(seed)
    words = " ".join(SENTENCES).split()
    image = Image.fromarray(rng.integers(215, 245, (height, width, 3), np.uint8))
    pen = ImageDraw.Draw(image)
    for line in range(lines):
        font = ImageFont.load_default(int(rng.integers(20, 32)))
        start = rng.integers(len(words) - 10)
        text = " ".join(words[start : start + rng.integers(2, width // 100 + 2)])
        pen.text((rng.integers(10, 40), 15 + line * (height - 30) // lines), text, "black", font)
    return np.asarray(image)


def vowels(seconds: float, seed: int) -> NDArray[np.float32]:
    """Stretches of a synthetic voice, with faint noise between them."""
    rng = np.random.default_rng(seed)
    time = np.arange(int(seconds * RATE)) / RATE
    pitch = 130 + 30 * np.sin(2 * np.pi * 1.3 * time + seed)
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    formants = (550 + 250 * np.sin(17 * time), 1500 + 500 * np.sin(11 * time), 2600)
    voice = sum(
        np.sin(k * phase) / k * sum(1 / (1 + ((k * pitch - f) / 90) ** 2) for f in formants)
        for k in range(1, 28)
    )
    loudness = np.abs(np.sin(2 * np.pi * 2 * time)) * (time % 3 > 1)
    return np.asarray(voice * loudness + rng.normal(0, 2e-3, time.size), np.float32)


def rapidocr() -> Job:
    """Finds, turns and reads the lines of a page: three models."""
    from rapidocr_onnxruntime import RapidOCR

    engine = RapidOCR()
    pages = [(800, 600, 8), (1000, 760, 7), (640, 480, 5), (1280, 720, 11), (600, 900, 14)]
    pages += [(900, 500, 3), (1024, 1024, 9)]
    return Job(
        lambda image: [text for _, text, _ in engine(image)[0]],
        [page(*shape, seed) for seed, shape in enumerate(pages)],
    )


def magika() -> Job:
    """Names the types of files: one at a time, and in lists of up to 40."""
    from magika import Magika

    identifier = Magika()
    files = sorted(p for p in Path(np.__file__).parent.rglob("*.*") if p.suffix != ".pyc")
    rng = np.random.default_rng(0)
    counts = (1, 6, *[1] * 40, 2, 3, 5, 9, 17, 40)
    return Job(
        lambda paths: [
            (str(each.output.label), each.score) for each in identifier.identify_paths(paths)
        ],
        [[files[i] for i in rng.choice(len(files), count)] for count in counts],
    )


def silero_vad() -> Job:
    """Finds the speech in a clip, with one call for every 32 ms."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    return Job(
        lambda clip: get_speech_timestamps(torch.from_numpy(clip), model),
        [vowels(seconds, seed) for seed, seconds in enumerate((4, 7, 19, 31))],
    )


def faster_whisper() -> Job:
    """Finds the speech in a clip, with one call for the whole of it."""
    from faster_whisper.vad import get_speech_timestamps

    lengths = (3, 20, 2, 5, 9, 14, 30, 47, 90)
    return Job(get_speech_timestamps, [vowels(n, seed) for seed, n in enumerate(lengths)])


def piper() -> Job:
    """Speaks a sentence. The noise is 0, so that two runs can be compared."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    )
    quiet = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return Job(
        lambda text: np.concatenate([c.audio_float_array for c in voice.synthesize(text, quiet)]),
        SENTENCES,
    )


def kokoro() -> Job:
    """Speaks a sentence, from Piper's phonemes and in a random voice."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from piper.phonemize_espeak import EspeakPhonemizer

    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model.onnx"))
    tokenizer = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())
    ids = tokenizer["model"]["vocab"]
    phonemizer = EspeakPhonemizer()
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)

    def speak(text: str) -> Any:
        (phonemes,) = phonemizer.phonemize("en-us", text)
        tokens = np.array([[0, *(ids[each] for each in phonemes if each in ids), 0]])
        feed = {"input_ids": tokens, "style": style, "speed": np.ones(1, np.float32)}
        return session.run(None, feed)[0]

    return Job(speak, [SENTENCES[i] for i in (0, 2, 3, 5, 8)])

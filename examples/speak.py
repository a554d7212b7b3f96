"""Speak a sentence into a WAV file, with Piper unchanged and dnnlpy in ONNX Runtime's place."""

import argparse
import sys
import time
import wave
from pathlib import Path

import huggingface_hub as hub
from rich.console import Console

import dnnlpy as dn
import dnnlpy.onnxruntime

VOICES = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SAMPLE_TEXT = "This voice comes from kernels that were written a moment ago, for this very machine."


def fetch(name: str) -> str:
    """One of the voice's files. Once it is cached, the network is left alone."""
    if isinstance(cached := hub.try_to_load_from_cache(VOICES, name), str):
        return cached
    try:
        # This fails at once where the download would keep retrying.
        hub.get_hf_file_metadata(hub.hf_hub_url(VOICES, name))
        return hub.hf_hub_download(VOICES, name)
    except Exception as error:  # The types depend on the HTTP library that the hub's client uses.
        sys.exit(f"Cannot download a voice of {VOICES} from the Hugging Face hub: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default=SAMPLE_TEXT, help="in English")
    parser.add_argument("--output", type=Path, default=Path("speech.wav"), metavar="FILE.wav")
    args = parser.parse_args()
    files = fetch(VOICE), fetch(f"{VOICE}.json")

    dnnlpy.onnxruntime.install()  # before the library imports `onnxruntime`
    from piper import PiperVoice

    status = "Speaking. The first run builds kernels, which takes about half a minute."
    with Console(stderr=True).status(status):
        voice = PiperVoice.load(*files)
        if not list(voice.synthesize(args.text)):
            sys.exit("The text has nothing to say.")
    start = time.perf_counter()
    samples = b"".join(chunk.audio_int16_bytes for chunk in voice.synthesize(args.text))
    seconds = time.perf_counter() - start
    try:
        with args.output.open("wb") as file, wave.open(file) as sound:
            sound.setparams((1, 2, voice.config.sample_rate, 0, "NONE", ""))
            sound.writeframes(samples)
    except OSError as error:
        sys.exit(f"Cannot write {args.output}: {error.strerror}")
    duration = len(samples) / 2 / voice.config.sample_rate
    print(f"Wrote {args.output}: {duration:.1f} s of speech, which took {seconds:.2f} s to make.")


if __name__ == "__main__":
    try:
        main()
    except dn.DeviceError as error:
        sys.exit(str(error))

"""Quantize Whisper's encoder and decoder with the defaults, and count the transcripts that stay the same.

Needs espeak-ng, and a folder from `optimum-cli export onnx -m openai/whisper-tiny FOLDER`.
"""

import argparse
import io
import subprocess
import wave
from pathlib import Path

import numpy as np
import onnxruntime as ort
from transformers import WhisperProcessor

import quantize

CALIBRATION_SENTENCES, TEST_SENTENCES = 24, 24
SAMPLE_RATE, MOST_TOKENS = 16000, 48
PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
SUBJECTS = (
    "The teacher",
    "My brother",
    "A young doctor",
    "Our neighbor",
    "The old farmer",
    "Her friend",
    "The driver",
)
ACTIONS = (
    "opened the window",
    "bought some bread",
    "found a small key",
    "wrote a long letter",
    "missed the train",
)
TIMES = ("this morning", "last night", "before dinner", "on Monday", "after the storm", "in the winter")


def sentences() -> list[str]:
    every = [f"{who} {what} {when}." for who in SUBJECTS for what in ACTIONS for when in TIMES]
    return list(np.random.default_rng(0).permutation(every)[: CALIBRATION_SENTENCES + TEST_SENTENCES])


def spoken(sentence: str) -> np.ndarray:
    sound = subprocess.run(
        ["espeak-ng", "-s", "150", "--stdout", sentence], capture_output=True, check=True
    ).stdout
    with wave.open(io.BytesIO(sound)) as file:
        levels, rate = np.frombuffer(file.readframes(len(sound)), np.int16), file.getframerate()
    return np.interp(np.arange(0, len(levels), rate / SAMPLE_RATE), np.arange(len(levels)), levels) / 2**15


def transcribe(paths: list[Path], features: list[dict], processor: WhisperProcessor) -> list[dict]:
    """Decode greedily, and return the decoder's last feed for each sound."""
    (encoder, decoder), tokenizer, feeds = map(ort.InferenceSession, paths), processor.tokenizer, []
    for sound in features:
        tokens, (states,) = tokenizer.convert_tokens_to_ids(PROMPT), encoder.run(None, sound)
        while tokens[-1] != tokenizer.eos_token_id and len(tokens) < MOST_TOKENS:
            feed = {"input_ids": np.array([tokens]), "encoder_hidden_states": states}
            tokens.append(int(decoder.run(["logits"], feed)[0][0, -1].argmax()))
        feeds.append(feed)
    return feeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    processor = WhisperProcessor.from_pretrained(folder)
    features = [
        dict(processor(spoken(each), sampling_rate=SAMPLE_RATE, return_tensors="np")) for each in sentences()
    ]
    floats = [folder / f"{part}_model.onnx" for part in ("encoder", "decoder")]
    smalls = [path.with_suffix(".int8.onnx") for path in floats]
    wanted = transcribe(floats, features, processor)
    for path, small, data in zip(floats, smalls, (features, wanted), strict=True):
        quantize.save(quantize.quantize_model(path, data[:CALIBRATION_SENTENCES]), small)
        print(f"{small.name}: {small.stat().st_size / path.stat().st_size:.0%} of float", flush=True)
    got = transcribe(smalls, features[CALIBRATION_SENTENCES:], processor)
    texts = [
        [processor.decode(feed["input_ids"][0], skip_special_tokens=True) for feed in pair]
        for pair in zip(wanted[CALIBRATION_SENTENCES:], got, strict=True)
    ]
    changed = [pair for pair in texts if pair[0] != pair[1]]
    print(f"{len(texts) - len(changed)} of {len(texts)} transcripts are the same", *changed, sep="\n")
    spoken_texts = sentences()[CALIBRATION_SENTENCES:]
    for name, heard in zip(("float", "quantized"), zip(*texts, strict=True), strict=True):
        print(f"{name}: {sum(a.strip() == b for a, b in zip(heard, spoken_texts, strict=True))} are right")


if __name__ == "__main__":
    main()

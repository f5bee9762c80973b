"""Fills a folder with the examples' models, with pages and clips, and with the judges' answers."""

import json
import sys
from pathlib import Path

import skimage.data
import soundfile
import torch
from PIL import Image

from benchmarks.pipeline_examples import peers
from benchmarks.pipeline_examples.clips import clips
from benchmarks.pipeline_examples.folder import Prepared
from benchmarks.pipeline_examples.pages import odd_pages, office_pages, saved
from examples.ocr import prepare as ocr_models
from examples.whisper import prepare as whisper_models

# The examples were developed on the pages and clips of seed 1.
SEED = 2
WHISPER = "openai/whisper-tiny"


def judged_pages(folder):
    reader, judged = peers.rapidocr(), {}
    photograph = ("photograph.png", saved(Image.fromarray(skimage.data.page()), "PNG"), [])
    for name, file, drawn in [*office_pages(SEED, 12), *odd_pages(SEED), photograph]:
        (folder / name).write_bytes(file)
        judged[name] = peers.read_page(reader, file) | {"drawn": drawn}
    return judged


def judged_clips(folder, weights):
    whisper, judged = peers.Whisper(WHISPER), {}
    for name, file in clips(SEED, 16):
        (folder / name).write_bytes(file)
        seconds = soundfile.info(folder / name).duration
        judged[name] = {"text": whisper.transcribe([file])[0], "seconds": seconds}
    whisper.model.to(torch.float16).save_pretrained(weights)
    whisper.processor.save_pretrained(weights)
    return judged


def main(folder):
    for name in "ocr", "whisper", "pages", "clips":
        (folder / name).mkdir(parents=True, exist_ok=True)
    ocr_models.write(ocr_models.published(), folder / "ocr")
    whisper_models.write(WHISPER, folder / "whisper")
    judged = {
        "pages": judged_pages(folder / "pages"),
        "clips": judged_clips(folder / "clips", Prepared(folder).whisper_weights),
    }
    (folder / "judged.json").write_text(json.dumps(judged))


if __name__ == "__main__":
    if not Path(sys.argv[1], "judged.json").exists():
        main(Path(sys.argv[1]))

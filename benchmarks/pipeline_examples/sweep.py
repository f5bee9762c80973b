"""Holds the examples' answers against RapidOCR's and transformers', on a prepared folder."""

import sys
import tempfile
from pathlib import Path

from benchmarks.pipeline_examples.folder import Prepared
from benchmarks.pipeline_examples.serving import deploy, read_page, transcribe
from benchmarks.servers import Enginesmith


def main(prepared):
    with tempfile.TemporaryDirectory() as folder, Enginesmith(folder, pipelines=True) as service:
        deploy(service, prepared, "ocr")
        pages = {name: read_page(service, file) for name, file in prepared.files("pages").items()}
        for name, answer in pages.items():
            print(name, prepared.compare_pages({name: answer}), flush=True)
        deploy(service, prepared, "whisper")
        clips = {name: transcribe(service, file) for name, file in prepared.files("clips").items()}
    totals = prepared.compare_pages(pages), prepared.compare_clips(clips)
    print(*totals, sep="\n")
    return all(total["agrees"] for total in totals)


if __name__ == "__main__":
    sys.exit(not main(Prepared(Path(sys.argv[1]))))

"""RapidOCR and transformers, which judge the examples' answers and are timed beside them.

`python -m benchmarks.pipeline_examples.peers NAME FOLDER SECONDS` imports one, and waits for a
line on its input. It then prints its answers and its speeds, each as a line of JSON.
"""

import io
import json
import multiprocessing
import os
import sys
import time
from itertools import cycle, islice
from pathlib import Path

import soundfile
import soxr
import torch  # It also loads the cuDNN that ONNX Runtime needs.

from benchmarks.pipeline_examples.folder import Prepared

CORES = len(os.sched_getaffinity(0))


def rapidocr(on_gpu=False):
    from rapidocr import RapidOCR

    settings = {
        "intra_op_num_threads": 1,
        "use_cuda": on_gpu,
        # By default it tries every algorithm at each change of shape, and doubles its memory.
        "cuda_ep_cfg.cudnn_conv_algo_search": "HEURISTIC",
        "cuda_ep_cfg.arena_extend_strategy": "kSameAsRequested",
    }
    params = {f"EngineConfig.onnxruntime.{name}": value for name, value in settings.items()}
    return RapidOCR(params=params | {"Global.log_level": "error"})


def read_page(reader, file):
    result = reader(file)
    boxes = result.boxes.tolist() if len(result) else []
    return {"text": list(result.txts or ()), "boxes": boxes}


class Whisper:
    def __init__(self, weights, device="cpu", dtype=torch.float32):
        import transformers

        transformers.logging.set_verbosity_error()
        self.processor = transformers.AutoProcessor.from_pretrained(weights)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(
            weights, dtype=dtype
        ).to(device)

    def transcribe(self, files):
        """Returns the greedy transcripts of one batch, which needs times if it is over 30 s."""
        sounds = [soundfile.read(io.BytesIO(f), dtype="float32", always_2d=True) for f in files]
        sounds = [soxr.resample(samples.mean(1), rate, 16_000) for samples, rate in sounds]
        is_long = max(map(len, sounds)) > 30 * 16_000
        features = self.processor(
            sounds,
            sampling_rate=16_000,
            return_tensors="pt",
            return_attention_mask=True,
            truncation=False,
            padding="longest" if is_long else "max_length",
            device=str(self.model.device),
        ).to(self.model.device, self.model.dtype)
        tokens = self.model.generate(**features, return_timestamps=is_long)
        return self.processor.batch_decode(tokens, skip_special_tokens=True)


def say(**result):
    print(json.dumps(result), flush=True)


def _rapidocr_process(connection):
    """Reads the pages that it is sent, for some seconds or else once each."""
    import cv2

    cv2.setNumThreads(1)
    reader = rapidocr(torch.cuda.is_available())
    while True:
        files, lines_a_run, seconds = connection.recv()
        try:
            reader.cfg.Rec.rec_batch_num = reader._load_rec_model().rec_batch_num = lines_a_run
            reader._load_cls_model().cls_batch_num = lines_a_run
            began, answers = time.perf_counter(), []
            for file in cycle(files) if seconds else files:
                answers.append(read_page(reader, file))
                if seconds and time.perf_counter() > began + seconds:
                    break
            provider = reader.text_rec.session.session.get_providers()[0]
            connection.send((answers, len(answers) / (time.perf_counter() - began), provider))
        except Exception as error:
            connection.send(([], 0, repr(error)[:300]))


def time_rapidocr(prepared, seconds):
    from rapidocr import RapidOCR  # noqa: F401  Once, for all the processes.

    context, connections = multiprocessing.get_context("fork"), []
    pages = prepared.office_pages()
    names, files = list(pages), list(pages.values())

    def run(shares, lines_a_run, seconds):
        for connection, share in zip(connections, shares, strict=False):
            connection.send((share, lines_a_run, seconds))
        return [connection.recv() for connection in connections[: len(shares)]]

    input()
    for _ in range(CORES):
        ours, theirs = context.Pipe()
        context.Process(target=_rapidocr_process, args=(theirs,), daemon=True).start()
        theirs.close()
        connections.append(ours)
    first = run([[file] for file in islice(cycle(files), CORES)], 6, 0)
    say(answers={name: one[0] for name, (one, _, _) in zip(names, first, strict=False) if one})
    for processes, lines_a_run in (CORES, 6), (CORES, 16), (max(CORES // 2, 1), 16):
        starts = [index % len(files) for index in range(processes)]
        results = run([files[start:] + files[:start] for start in starts], lines_a_run, seconds)
        say(
            processes=processes,
            lines_a_run=lines_a_run,
            ran_on=sorted({provider for _, _, provider in results}),
            pages_per_second=round(sum(rate for _, rate, _ in results), 2),
        )


def time_transformers(prepared, seconds):
    on_gpu = torch.cuda.is_available()
    placing = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    whisper, clips = Whisper(prepared.whisper_weights, *placing), prepared.timed_clips()
    say(answers={name: whisper.transcribe([file])[0] for name, file in clips.items()})
    short = prepared.short_clips()
    batch = list(islice(cycle(short), 32 if on_gpu else 2))
    whisper.transcribe([short[name] for name in batch])

    input()
    for name, file in clips.items():
        began = time.perf_counter()
        whisper.transcribe([file])
        say(clip=name, ms=round(1000 * (time.perf_counter() - began), 1))
    began, count = time.perf_counter(), 0
    while time.perf_counter() < began + seconds:
        count += len(whisper.transcribe([short[name] for name in batch]))
    say(batch=len(batch), clips_per_second=round(count / (time.perf_counter() - began), 2))


if __name__ == "__main__":
    timer = {"rapidocr": time_rapidocr, "transformers": time_transformers}[sys.argv[1]]
    timer(Prepared(Path(sys.argv[2])), float(sys.argv[3]))

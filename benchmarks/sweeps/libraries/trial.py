"""One case, from its library to the service's answers."""

import io
import json
import shutil
import time
from contextlib import redirect_stderr, redirect_stdout

import httpx
import huggingface_hub
import torch

from benchmarks.sweeps.libraries import detectors, pictures, text, yolo
from benchmarks.sweeps.libraries.judge import Wrong, judge
from enginesmith.cli import app
from enginesmith.cli.published.pytorch import quiet_inference

CASES = {case.name: case for part in (text, pictures, detectors, yolo) for case in part.CASES}


def prepare(case, folder, is_for_travel=False):
    """Makes what the folder lacks. Returns the argument of `upload`, and the questions."""
    model, asked = folder / case.name / "model", folder / case.name / "questions.json"
    asked.parent.mkdir(parents=True, exist_ok=True)
    is_real = isinstance(case.source, str)
    with quiet_inference():
        if not model.exists() and (is_for_travel or not is_real):
            shutil.rmtree(draft := model.with_name("draft"), ignore_errors=True)
            draft.mkdir()
            torch.manual_seed(0)
            _download(case.source, draft) if is_real else case.source(draft)
            draft.rename(model)
        if not asked.exists():
            source = str(model) if model.exists() else case.source
            asked.write_text(json.dumps(case.questions(source) if case.questions else []))
    argument = str(model / case.file) if model.exists() else f"hf:{case.source}"
    return argument, json.loads(asked.read_text())


def _download(repository, folder):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    huggingface_hub.snapshot_download(
        repository, local_dir=folder, allow_patterns=wanted, ignore_patterns="onnx/*"
    )


def attempt(name, folder, url, flags):
    """Returns the case's record, however it ends."""
    case, started = CASES[name], time.monotonic()
    record = {"model": name, "library": case.library, "covers": case.covers}
    try:
        argument, questions = prepare(case, folder)
        reply = _upload(argument, "--name", name, "--url", url, *case.flags, *flags)
        with httpx.Client(base_url=url, trust_env=False) as http:
            record |= _outcome(case, reply, questions, http)
            http.delete(f"/models/{name}")
    except Wrong as error:
        record |= {"outcome": "wrong", "cause": str(error)}
    except Exception as error:  # One model's surprise must not cost the others their run.
        record |= {"outcome": "error", "cause": repr(error)}
    return record | {"seconds": round(time.monotonic() - started, 1)}


def _upload(*arguments):
    """Runs the command in this process, which has PyTorch imported already."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        app(["upload", *arguments, "--json"], standalone_mode=False)
    return json.loads(printed.getvalue())


def _outcome(case, reply, questions, http):
    if "error" in reply:
        is_expected = case.refusal and case.refusal in reply["error"]
        return {"outcome": "refused" if is_expected else "failed", "cause": reply["error"]}
    if not questions:
        return {"outcome": "wrong", "cause": "It was accepted."}
    build = reply["build"]
    error = max(judge(http, case.name, question) for question in questions)
    return {
        "outcome": "right" if error <= 1 else "wrong",
        "error": round(error, 4),
        "runs_on": f"{build['backend']} {build['device']}",
        "verification": build["verification"],
        "batching": build["batching"],
        "warnings": [one["code"] for one in build["findings"] if one["severity"] == "warning"],
    }

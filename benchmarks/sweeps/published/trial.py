"""One model in one mode, as a user would try it: upload, ask, and check the answers."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime

import httpx
import numpy as np

from benchmarks.sweeps.published.decoding import continued
from benchmarks.sweeps.published.judge import Wrong, gaps, judge
from benchmarks.sweeps.published.models import MODELS
from tests.support.service import npy

MODES = {"default": {}, "fp16": {"precision": "fp16"}}
CONNECTIONS = 16
LOG_LINES = 60


class Failed(Exception):
    """Ends a trial. Its arguments are the outcome and the cause."""


def host_of(service):
    system = service.http.get("/system").json()
    usable = [runtime for runtime in system["runtimes"] if runtime["can_run"]]
    return {
        "host": "gpu" if any(runtime["backend"] == "tensorrt" for runtime in usable) else "cpu",
        "runtimes": sorted({f"{runtime['name']} {runtime['version']}" for runtime in usable}),
        "gpus": system["gpus"],
    }


class Trial:
    """`record` holds what is known so far, however the trial ends."""

    def __init__(self, service, folder, mode, seconds):
        self._service, self._folder, self._mode = service, folder, mode
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self.name = f"{folder.name}-{mode}"
        self.record = {"model": folder.name, "mode": mode, **host_of(service), "fallback": False}

    def attempt(self, work):
        try:
            work()
            self.record["outcome"] = "right"
        except Failed as failure:
            self._fail(*failure.args)
        except (TimeoutError, httpx.TimeoutException):
            self._fail("timed out", f"Not done in {self._deadline - self._started:.0f} s.")
        except Exception as error:  # One model's surprise must not cost the others their run.
            self._fail("error", repr(error))
        with suppress(httpx.HTTPError, KeyError):
            self.record["log"] = self._log()
        self.record["seconds"] = round(time.monotonic() - self._started, 1)
        return self.record

    def deploy(self, **options):
        is_gpu = self.record["host"] == "gpu"
        if is_gpu and MODELS[self._folder.name].is_refused_slowly:
            reply = self._upload(options | {"fallback": "true"})
            self.record["fallback"] = self.record.get("backend") == "onnxruntime"
            if "verification_failed" in self.record.get("warnings", []):
                raise Failed("not built", "TensorRT's engine gave wrong answers.")
        elif (reply := self._upload(options)).status_code == 422 and is_gpu:
            # An engine that was built, and is wrong, is no refusal.
            codes = self.record.get("errors", [])
            if self.record.get("backend") != "onnxruntime" and "verification_failed" not in codes:
                refusal = {"error": reply.json()["error"], "codes": codes, "log": self._log()}
                self.record |= {"fallback": True, "refusal": refusal}
                reply = self._upload(options | {"fallback": "true"})
        if reply.status_code != 201:
            raise Failed("not built", _error_in(reply))

    def ask(self, requests, references, repeats):
        """Sends each request alone, and then all of them at once, `repeats` times."""
        self.record |= {"asked": 0, "right": 0, "problems": [], "shared_runs": 0}
        cases, alone, verdicts = list(zip(requests, references, strict=True)), [], []

        def note(request, verdict, how):
            verdicts.append(verdict)
            self.record["asked"] += 1
            if "problem" in verdict:
                shapes = {name: array.shape for name, array in list(request.items())[:4]}
                self.record["problems"].append(f"{verdict['problem']} ({how}, {shapes})")
                if "gaps" in verdict:
                    self.record.setdefault("gaps", verdict["gaps"])
            else:
                self.record["right"] += 1
            if errors := [each["error"] for each in verdicts if "error" in each]:
                self.record["worst_error"], self.record["worst_output"] = max(errors)[1:]
            self.record["slowest_ms"] = max(each["ms"] for each in verdicts)
            self.record["device"] = verdict.get("device") or self.record.get("device")

        answer = {}
        for request, reference in cases:
            verdict, answer = self._verdict(continued(request, answer), reference)
            alone.append(verdict)
            note(request, verdict, "alone")
        order = [index for index in range(len(cases)) for _ in range(repeats)]
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            together = pool.map(lambda index: self._verdict(*cases[index])[0], order)
            for index, verdict in zip(order, together, strict=True):
                note(cases[index][0], verdict, "together")
                self.record["shared_runs"] += verdict["rows"] > alone[index]["rows"]
        if self.record["problems"]:
            wrong = [each["problem"] for each in verdicts if each.get("wrong")]
            first = next(p for p in self.record["problems"] if not wrong or p.startswith(wrong[0]))
            raise Failed("wrong" if wrong else "refused requests", first)

    def _seconds_left(self):
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _upload(self, options):
        started = time.monotonic()
        with (self._folder / "model.onnx").open("rb") as file:
            reply = self._service.http.post(
                "/models?wait=true",
                data={"name": self.name, **MODES[self._mode], **options},
                files={"file": file},
                timeout=self._seconds_left(),
            )
        self.record["ready_seconds"] = round(time.monotonic() - started, 1)
        if build := reply.json().get("build"):
            self._note_build(build)
        return reply

    def _note_build(self, build):
        def codes(severity):
            return sorted({f["code"] for f in build["findings"] if f["severity"] == severity})

        self.record |= {
            key: build.get(key) for key in ("backend", "device", "batching", "profiles")
        }
        self.record |= {
            "phase": build["progress"]["phase"],
            "padding": "padding_proved" in codes("info"),
            "verified": (build["verification"] or {}).get("passed"),
            "verification": build["verification"],
            "warnings": codes("warning"),
            "errors": codes("error"),
            "findings": list(map(_spelled, build["findings"])),
        }
        if build["started_at"] and build["finished_at"]:
            start, end = (datetime.fromisoformat(build[f"{e}_at"]) for e in ("started", "finished"))
            self.record["build_seconds"] = round((end - start).total_seconds(), 1)

    def _log(self):
        """Returns the end of the newest build's log, without TensorRT's chatter."""
        get = self._service.http.get
        for build in get("/builds", params={"model": self.name}, timeout=5).json()["items"][:1]:
            self._note_build(build)
            lines = get(f"/builds/{build['id']}/logs", timeout=5).text.splitlines()
            return [line[:600] for line in lines if "TensorRT info" not in line][-LOG_LINES:]
        return []

    def _fail(self, outcome, error):
        self.record |= {"outcome": outcome, "error": error}
        self.record["service_log"] = self._service.log.splitlines()[-LOG_LINES:]

    def _verdict(self, request, reference):
        """Returns what is known of the reply, and its outputs."""
        started = time.monotonic()
        has_strings = any(a.dtype.kind == "U" for a in (*request.values(), *reference.values()))
        reply = self._send_json(request) if has_strings else self._send_arrays(request)
        verdict = {"ms": round((time.monotonic() - started) * 1000), "rows": 0}
        if reply.status_code != 200:
            return verdict | {"problem": _error_in(reply)}, {}
        answer, run = _read_json(reply) if has_strings else _read_arrays(reply)
        verdict |= {"rows": int(run["batch_size"]), "device": run.get("device")}
        try:
            model = MODELS[self._folder.name]
            verdict["error"] = judge(model, answer, reference, self._mode == "fp16")
            share, error, output = verdict["error"]
            if not share <= 1:
                raise Wrong(f"{output} is off by {error:.2g}, with a limit of {error / share:.2g}")
        except Wrong as wrong:
            verdict |= {"problem": str(wrong), "wrong": True}
            verdict["gaps"] = gaps(answer, reference)
        return verdict, answer

    def _send_json(self, request):
        body = {"model": self.name, "inputs": {name: a.tolist() for name, a in request.items()}}
        return self._service.http.post("/infer", json=body, timeout=self._seconds_left())

    def _send_arrays(self, request):
        return self._service.http.post(
            "/infer",
            data={"model": self.name},
            files={name: ("input.npy", npy(array)) for name, array in request.items()},
            headers={"Accept": "application/x-npz"},
            timeout=self._seconds_left(),
        )


def _spelled(finding):
    return f"{finding['code']}: {finding['message']} {finding.get('detail') or ''}".strip()


def _read_json(reply):
    body = reply.json()
    return {name: np.array(tensor["data"]) for name, tensor in body["outputs"].items()}, body


def _read_arrays(reply):
    run = {
        name.removeprefix("enginesmith-").replace("-", "_"): value
        for name, value in reply.headers.items()
    }
    return dict(np.load(io.BytesIO(reply.content))), run


def _error_in(reply):
    body = reply.json()
    return f"{reply.status_code} {body.get('code')}: {body.get('error')}"

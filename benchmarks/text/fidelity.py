"""Uploads the folders that `references` made, with no options, and compares the answers.

python -m benchmarks.text.fidelity FOLDER
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import openai

from benchmarks.servers import Enginesmith
from benchmarks.text.samples import EMBEDDER_ONNX, QUERIES, TEXTS

# The least cosine, and the largest difference in a score.
TARGETS = {"model": (0.9999, 1e-4), "fp16": (0.999, 1e-2)}


def upload(service, source, name, *flags):
    command = [sys.executable, "-m", "enginesmith", "upload", str(source), "--name", name, *flags]
    done = subprocess.run(
        [*command, "--url", service.url, "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["build"]


def embedder(service, name, right, precision):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none", timeout=600) as client:
        together = client.embeddings.create(model=name, input=TEXTS).data
        alone = [client.embeddings.create(model=name, input=text).data[0] for text in TEXTS]
    vectors = np.array([[item.embedding for item in items] for items in (together, alone)], float)
    expected = np.array(right["vectors"])
    norms = np.linalg.norm(vectors, axis=-1) * np.linalg.norm(expected, axis=-1)
    least = ((vectors * expected).sum(-1) / norms).min()
    return f"least cosine {least:.7f}", least >= TARGETS[precision][0]


def reranker(service, name, right, precision):
    error, same, tokens = 0.0, 0, []
    for query, scores in zip(QUERIES, right["scores"], strict=True):
        body = {"model": name, "query": query, "documents": TEXTS}
        reply = service.http.post("/v1/rerank", json=body).raise_for_status().json()
        expected = np.array([scores[result["index"]] for result in reply["results"]])
        error = max(error, *abs(expected - [one["relevance_score"] for one in reply["results"]]))
        # Some texts have the same tokens, and so a tie.
        same += bool((np.diff(expected) <= TARGETS[precision][1] * expected[1:]).all())
        tokens.append(reply["usage"]["total_tokens"])
    passed = same == len(QUERIES) and error <= TARGETS[precision][1] and tokens == right["tokens"]
    return f"same order for {same} of {len(QUERIES)} queries, scores within {error:.1e}", passed


def classifier(service, name, right, precision):
    body = {"inputs": [[text] for text in TEXTS]}
    reply = service.http.post(f"/tei/{name}/predict", json=body).raise_for_status().json()
    pairs = [(ours[0], theirs[0]) for ours, theirs in zip(reply, right["classes"], strict=True)]
    same = sum(ours["label"] == theirs["label"] for ours, theirs in pairs)
    error = max(abs(ours["score"] - theirs["score"]) for ours, theirs in pairs)
    passed = same == len(TEXTS) and error <= TARGETS[precision][1]
    return f"same label for {same} of {len(TEXTS)} texts, scores within {error:.1e}", passed


def main(root):
    right, failures = json.loads((root / "answers.json").read_text()), 0
    judges = (embedder, reranker, classifier)
    trials = [(judge, root / judge.__name__, one, []) for one in TARGETS for judge in judges]
    # That repository leaves out the file in which sentence-transformers states its length.
    trials.append((embedder, f"hf:{EMBEDDER_ONNX}", "model", ["--max-length", "256"]))
    with (
        tempfile.TemporaryDirectory() as folder,
        Enginesmith(folder, request_timeout_ms=600_000) as service,
    ):
        for judge, source, precision, flags in trials:
            build = upload(service, source, "trial", "--precision", precision, *flags)
            result, passed = judge(service, "trial", right, precision)
            where = f"{build['backend']} on the {build['device']}"
            print(
                source,
                precision,
                where,
                result,
                "ok" if passed else "FAILED",
                sep=" | ",
                flush=True,
            )
            service.http.delete("/models/trial")
            failures += not passed
    return failures


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

"""The GPU memory that a runner takes, by the driver's own count."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from benchmarks.exports import VOCABULARY
from benchmarks.text.samples import EMBEDDER_ONNX
from tests.gpu.test_real_models import FP16, TF32
from tests.support.reference import Reference, relative_error
from tests.support.service import Service

pytestmark = pytest.mark.gpu


@pytest.fixture
def minilm():
    try:
        return Path(hf_hub_download(EMBEDDER_ONNX, "onnx/model.onnx"))
    except LocalEntryNotFoundError:
        pytest.skip("all-MiniLM-L6-v2 cannot be downloaded")


@pytest.mark.parametrize(
    ("options", "most_mib", "tolerance"),
    [({}, 2500, TF32), ({"precision": "fp16"}, 1500, FP16)],
    ids=["no options", "fp16"],
)
def test_minilm_stays_small_and_right(tmp_path, minilm, options, most_mib, tolerance):
    pytest.importorskip("tensorrt_rtx")
    reference, random = Reference(minilm), np.random.default_rng(0)
    with Service(tmp_path) as service:
        name = service.deploy(minilm, **options)["model"]
        for rows, length in ((1, 9), (32, 512), (3, 100), (16, 300), (1, 512), (32, 16), (1, 9)):
            # Nothing is masked, as rounding moves the outputs at masked places several times more.
            ids = random.integers(0, VOCABULARY, (rows, length))
            feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            assert relative_error(service.infer_arrays(name, feed)[0], reference(feed)) < tolerance
        (engine,) = service.http.get("/system").json()["engines"]
    print(f"{engine['memory_bytes'] / 2**20:.0f} MiB")
    assert "a context of its own" not in service.log
    assert engine["memory_bytes"] < most_mib * 2**20

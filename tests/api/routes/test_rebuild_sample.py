"""A rebuild and its new sample are taken together, or not at all."""

import hashlib
import json

import numpy as np

from tests.support.models import scale
from tests.support.service import npz, refusal

FIRST, SECOND = (npz(x=np.full((2, 4), value, np.float32)) for value in (1, 2))


def test_a_refused_rebuild_leaves_the_sample(each_service):
    name = each_service.deploy(scale(), files=[("sample", ("a.npz", FIRST))])["model"]
    http, url = each_service.http, f"/models/{name}/versions/1"
    before = http.get(url).json()

    def rebuild(sample, options, **fields):
        fields["options"] = options if isinstance(options, str) else json.dumps(options)
        files = {"sample": ("b.npz", sample)}
        return http.post(f"{url}/builds?wait=true", files=files, data=fields)

    refusal(rebuild(SECOND, {"dims": "N=4:2:1"}), 422, "invalid_option")
    refusal(rebuild(SECOND, "[]"), 422, "invalid_request")
    refusal(rebuild(SECOND, {}, batching="off"), 422, "invalid_form")
    refusal(rebuild(b"no archive", {}), 422)
    after = http.get(url).json()
    assert (after["sample"], len(after["builds"])) == (before["sample"], 1)

    accepted = rebuild(SECOND, {"batching": "off"})
    assert (accepted.status_code, accepted.json()["build"]["batching"]) == (201, False)
    assert http.get(url).json()["sample"]["sha256"] == hashlib.sha256(SECOND).hexdigest()

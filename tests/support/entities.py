"""A tiny model for entities, which gives each token a fixed label."""

import numpy as np
import onnx

from tests.support import text
from tests.support.models import graph

LABELS = ["O", "B-PET", "I-PET", "B-CAR"]
TAGS = {"big": 1, "cat": 1, "🐈": 1, "dog": 2, "car": 3}
LOGITS = np.eye(4, dtype=np.float32)[[TAGS.get(token, 0) for token in text.VOCABULARY]] * 3
SURE = np.exp(3) / (np.exp(3) + 3)


def tagger():
    model = graph("""g (int64[N, L] input_ids, int64[N, L] attention_mask)
        => (float[N, L, 4] logits) { logits = Gather(table, input_ids) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(LOGITS, "table"))
    return model


def deploy_tagger(service, **fields):
    files = [text.tokenizer_part(), ("labels", ("labels.txt", "\n".join(LABELS)))]
    return service.deploy(tagger(), files=files, task="entities", **fields)["model"]

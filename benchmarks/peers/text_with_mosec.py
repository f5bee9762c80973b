"""sentence-transformers behind Mosec's batching, with OpenAI's request and reply."""

import base64
import json
import sys

import mosec
import numpy as np

WEIGHTS, DEVICE, WORKERS, PORT = sys.argv[1:5]


class Embed(mosec.Worker):
    def __init__(self):
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(WEIGHTS, device=DEVICE)
        if DEVICE == "cuda":
            self.model.half()

    def forward(self, requests):
        texts = [text for request in requests for text in request["input"]]
        vectors = iter(self.model.encode(texts, batch_size=128).astype(np.float32))
        return [[next(vectors) for _ in request["input"]] for request in requests]

    def serialize(self, vectors):
        data = [{"embedding": base64.b64encode(vector.data).decode()} for vector in vectors]
        return json.dumps({"data": data}).encode()


if __name__ == "__main__":
    sys.argv += ["--address", "127.0.0.1", "--port", PORT, "--wait", "0", "--log-level", "error"]
    sys.argv += ["--timeout", "120000"]
    server = mosec.Server()
    server.append_worker(Embed, num=int(WORKERS), max_batch_size=128)
    server.run()

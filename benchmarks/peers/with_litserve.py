import litserve
import numpy as np
from fastapi import Response
from session import PORT, open_model, read_row


class Inference(litserve.LitAPI):
    def setup(self, device):
        self.run = open_model()

    def decode_request(self, request):
        return read_row(request["x"].file.read())

    def batch(self, rows):
        return np.stack(rows)

    def predict(self, batch):
        return self.run(batch)

    def encode_response(self, row):
        return Response(row.tobytes())


if __name__ == "__main__":
    api = Inference(max_batch_size=32, batch_timeout=0.001)
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=True)
    server.run("127.0.0.1", int(PORT), log_level="error", generate_client_file=False)

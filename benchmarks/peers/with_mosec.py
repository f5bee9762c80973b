import sys

import mosec
import numpy as np
from session import PORT, open_model, read_row


class Inference(mosec.Worker):
    def __init__(self):
        self.run = open_model()

    def deserialize(self, data):
        return read_row(data)

    def forward(self, rows):
        return list(self.run(np.stack(rows)))

    def serialize(self, row):
        return row.tobytes()


if __name__ == "__main__":
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", PORT, "--wait", "0", "--log-level", "error"]
    server = mosec.Server()
    server.append_worker(Inference, max_batch_size=32)
    server.run()

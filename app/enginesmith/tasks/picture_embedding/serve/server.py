"""Answers each picture with its vector."""

from enginesmith.tasks.pictures.serve.comparer import PictureComparer
from enginesmith.tasks.pictures.serve.server import PictureServer
from enginesmith.tasks.serving import JpegDecoder, Prepared, TaskRequest
from enginesmith.tasks.text.spec import EMBEDDING


class PictureEmbeddingComparer(PictureComparer):
    vectors = (EMBEDDING,)


class PictureEmbeddingServer(PictureServer):
    comparer = PictureEmbeddingComparer()

    async def prepare(self, request: TaskRequest, jpegs: JpegDecoder | None) -> Prepared:
        prepared = await super().prepare(request, jpegs)
        prepared.outputs = prepared.outputs or [EMBEDDING]
        return prepared


SERVER = PictureEmbeddingServer

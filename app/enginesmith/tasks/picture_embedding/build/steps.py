"""Ends a picture model's graph in its vectors, before any check, so that all checks cover that."""

from dataclasses import replace

from enginesmith.core.findings import Finding
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Arrays
from enginesmith.doctor.diagnosis.boundary import input_specs
from enginesmith.doctor.graph.outline import Outline
from enginesmith.doctor.profiles.space import Space
from enginesmith.doctor.refusal import listed
from enginesmith.doctor.repairs.steps import fresh_path
from enginesmith.tasks.building import TaskJob
from enginesmith.tasks.picture_embedding.build.vectors import flattened, mismatch, vector_output
from enginesmith.tasks.picture_embedding.options import embeds_pictures
from enginesmith.tasks.picture_embedding.spec import FAMILY
from enginesmith.tasks.pictures.build.steps import PictureBuild
from enginesmith.tasks.text.build.embedding import POOLINGS
from enginesmith.tasks.text.build.pooling import with_embedding
from enginesmith.tasks.text.spec import EMBEDDING


class PictureEmbeddingBuild(PictureBuild):
    suits_crops = True

    @staticmethod
    def claims(job: TaskJob) -> bool:
        return embeds_pictures(job.options)

    def adapt_upload(self, outline: Outline, defaults: Arrays) -> Outline:
        job, options = self.job, self.job.options
        required = [spec.name for spec in input_specs(outline, defaults) if not spec.optional]
        if len(required) > 1:
            problem = f"with image sends only pictures, and the model takes {listed(required)}"
            raise mismatch(problem, "Export its half for pictures alone.")
        source, path = vector_output(outline, options.pooling is not None), outline.path
        if len(outline.shape(source) or ()) == 4:
            path = flattened(path, fresh_path(job.work_dir, "flattened"), source)
        normalize = options.normalize is not False
        message = (
            f"The model now gives '{EMBEDDING}' in place of its outputs: for each picture, "
            f"{POOLINGS[options.pooling]} '{source}'{', at unit length' * normalize}."
        )
        job.note(Finding("info", "pooled", message))
        to, cut = fresh_path(job.work_dir, "pooled"), options.truncate_dim
        return Outline(with_embedding(path, to, source, None, options.pooling, normalize, cut))

    def describe(self, signature: Signature, space: Space) -> Signature:
        return replace(super().describe(signature, space), family=FAMILY.name)


BUILD = PictureEmbeddingBuild

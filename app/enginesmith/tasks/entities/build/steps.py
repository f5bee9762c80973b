"""Builds a model that finds entities. It takes its tokens as any text model does."""

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import advise
from enginesmith.core.signature import Signature
from enginesmith.core.tensors import Shape
from enginesmith.doctor.profiles.space import Space
from enginesmith.tasks.building import TaskJob
from enginesmith.tasks.entities.options import Aggregation
from enginesmith.tasks.entities.spec import FAMILY, EntityModel
from enginesmith.tasks.text.build.fit import task_mismatch
from enginesmith.tasks.text.build.steps import TextBuild


class EntityBuild(TextBuild):
    @staticmethod
    def claims(job: TaskJob) -> bool:
        return job.options.task == "entities" and job.tokenizer is not None

    def width_of(self, shape: Shape) -> int:
        if shape[-1] < 2:
            problem = f"needs two classes or more, but '{self.text.output}' is {list(shape)}"
            raise task_mismatch("entities", problem)
        return shape[-1]

    def describe(self, signature: Signature, space: Space) -> Signature:
        signature = super().describe(signature, space)
        if self.text.output not in signature.labels:
            message = "No labels name the classes, so every token counts as part of an entity."
            fix = advise("Upload it with {}: O, B-PER and so on, one on each line.", labels="@FILE")
            self.job.note(Finding("warning", "labels_mismatch", message, fix))
        aggregation: Aggregation = self.job.options.aggregation or "simple"
        return FAMILY.mark(signature, EntityModel(**vars(self.text), aggregation=aggregation))


BUILD = EntityBuild

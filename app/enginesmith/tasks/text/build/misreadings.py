"""Tells where an older release read a text model wrongly."""

from collections.abc import Iterator
from dataclasses import replace

from enginesmith.core.fixes import Fix, offer
from enginesmith.doctor.diagnosis.boundary import input_specs
from enginesmith.doctor.refusal import Refusal
from enginesmith.tasks.building import TaskJob
from enginesmith.tasks.text.build import rows
from enginesmith.tasks.text.build.fit import refuse_entity_labels
from enginesmith.tasks.text.build.outputs import Outputs
from enginesmith.tasks.text.spec import TextModel
from enginesmith.tasks.text.tokenizer import Tokenizer

_REBUILD = "Rebuild it with {}. Its answers then change, so replace any that you have stored."


def misreadings(
    job: TaskJob, text: TextModel, tokenizer: Tokenizer
) -> Iterator[tuple[str, Fix | str]]:
    outputs = Outputs(job.upload, text.task)
    specs = {spec.name: spec for spec in input_specs(job.upload)}
    must_pool = job.options.pooling is not None
    source = used = outputs.usual(must_pool)
    own = outputs.projection_of(used) if must_pool else next(iter(outputs.own_vectors()), None)
    if own not in (None, used):
        source = str(own)
        message = f"Its vectors come from '{used}', but the model's own embedding is '{own}'."
        yield message, offer(_REBUILD, text_output=own)
    try:
        positions = specs.get(text.inputs.get("positions", ""))
        if first := rows.first_position(job.upload, positions, tokenizer):
            message = f"It counts positions from 0, but the model's begin at {first}."
            yield message, offer(_REBUILD, first_position=first)
        ids = specs[text.inputs["ids"]]
        if length := rows.pad_length(outputs, replace(text, source=source), ids, tokenizer):
            message = f"It pads no text, but the model reads the last of {length} places."
            yield message, offer(_REBUILD, pad_length=length)
        refuse_entity_labels(job.labels, text.task)
    except Refusal as refused:
        yield from ((finding.message, finding.fix or "") for finding in refused.findings)

"""Checks that each state's output can be its input in a sequence's next step."""

from enginesmith.builder.steps.context import BuildContext
from enginesmith.doctor.diagnosis.boundary import output_types
from enginesmith.doctor.refusal import Refusal, listed, refusal
from enginesmith.doctor.subject import Subject


def check_states(build: BuildContext, subject: Subject) -> None:
    states, base = build.job.options.state, build.recipe.base
    inputs = {spec.name: spec for spec in build.recipe.inputs}
    outputs = output_types(subject.outline)
    if states and (build.job.options.task or states.keys() & build.recipe.images.keys()):
        raise _mismatch("A state is a plain tensor, so it goes with no task or image.", "Drop one.")
    for name, output in states.items():
        if name not in inputs or output not in outputs:
            has = f"The inputs are {listed(inputs)}, and the outputs {listed(outputs)}."
            raise _mismatch(f"state names '{name}={output}'. {has}", "Write it as INPUT=OUTPUT.")
        if base is None or not subject.prober.works(base):
            continue
        case = subject.prober.case(base)
        given, made = case.inputs[name], case.outputs[output]
        if (given.dtype, given.shape) != (made.dtype, made.shape):
            raise _mismatch(
                f"Input '{name}' is {given.dtype} {list(given.shape)}, but output '{output}' is "
                f"then {made.dtype} {list(made.shape)}.",
                "Pair tensors of one type and shape. A cache that grows must go with each request.",
            )


def _mismatch(message: str, fix: str) -> Refusal:
    return refusal("state_mismatch", message, fix)

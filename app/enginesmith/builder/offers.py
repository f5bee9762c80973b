"""Takes the offers that cannot help a build out of its fixes.

A step offers what mends its kind of problem. Only the whole build knows what has been tried.
"""

from dataclasses import replace
from functools import partial

from enginesmith.builder.fallback import may_fall_back
from enginesmith.builder.job import BuildJob, BuildResult
from enginesmith.core.errors import InvalidInput
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import Fix
from enginesmith.options.parsing import revise_options


def with_helpful_offers(job: BuildJob, result: BuildResult) -> BuildResult:
    findings, reworded = [], {}
    for finding in result.findings:
        fix = finding.fix
        if isinstance(fix, Fix):
            fix = fix.keeping(partial(_can_help, job, result, finding))
            reworded[f" {finding.fix}"] = f" {fix}" if fix else ""
        findings.append(replace(finding, fix=fix))
    # The build's error repeats the fixes, and one of them may be part of a longer one.
    error = result.error
    for old in sorted(reworded, key=len, reverse=True):
        error = error and error.replace(old, reworded[old])
    return replace(result, findings=findings, error=error)


def _can_help(
    job: BuildJob, result: BuildResult, finding: Finding, offered: dict[str, str]
) -> bool:
    options = job.options
    try:
        if revise_options(options, offered, options.backend) == options:
            return False
    except InvalidInput:  # It does not go with the other options.
        return False
    has_failed = result.error is not None
    ran_on_onnxruntime = result.target is not None and result.target.backend == "onnxruntime"
    has_tried_onnxruntime = ran_on_onnxruntime or (may_fall_back(job) and has_failed)
    match offered:
        case {"fallback": _}:
            return has_failed and options.backend == "tensorrt" and result.onnxruntime_may_load
        case {"backend": "onnxruntime"}:
            return not has_tried_onnxruntime and result.onnxruntime_may_load
        case {"precision": "fp16"} if finding.code == "out_of_memory":
            return options.precision == "model"
        case {"profiles": _}:  # A build that succeeded has found profiles that work.
            return has_failed
    return True

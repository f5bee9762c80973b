"""fallback=true: one result, from a failed try on TensorRT and a second on ONNX Runtime."""

from dataclasses import replace

from enginesmith.builder.job import BuildJob, BuildResult
from enginesmith.core.findings import Finding

SECOND_TRY = "The model did not build for TensorRT. Building it for ONNX Runtime instead."


def may_fall_back(job: BuildJob) -> bool:
    return job.options.fallback and job.options.backend == "tensorrt" and not job.earlier


def after_fallback(refused: BuildResult, second: BuildResult) -> BuildResult:
    errors = [finding for finding in refused.findings if finding.severity == "error"]
    if second.error:
        findings = list(dict.fromkeys((*refused.findings, *second.findings)))
        error = refused.error
        if second.error != refused.error:
            error = f"{refused.error} The fallback to ONNX Runtime failed too: {second.error}"
        return replace(refused, error=error, findings=findings)
    device = second.target.device_kind.upper() if second.target else "CPU"
    notice = Finding(
        "warning",
        "fallback",
        f"The model did not build for TensorRT, so it runs on ONNX Runtime, on the {device}.",
        "Mend the causes in the other warnings to get a TensorRT engine.",
    )
    causes = [replace(error, severity="warning") for error in errors]
    return replace(second, findings=[notice, *causes, *second.findings], fault=refused.fault)

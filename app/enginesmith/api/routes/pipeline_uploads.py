"""What an upload or a rebuild must meet if it is a pipeline's."""

from collections.abc import Collection, Mapping

from enginesmith.api.codecs.upload_form import UploadForm
from enginesmith.api.services import Services
from enginesmith.builder.intake.check import check_upload
from enginesmith.catalog.records import BuildOrder, Upload
from enginesmith.core.errors import Conflict, Forbidden, InvalidInput, NotFound
from enginesmith.core.keys import CALLER
from enginesmith.core.options.values import invalid_option
from enginesmith.core.pipelines import CODE_FILE
from enginesmith.options.build import BuildOptions
from enginesmith.options.parsing import refuse_for_pipeline

_MAX_NAME_BYTES = 255


def require_right_to_run_code(services: Services) -> None:
    if not services.settings.pipelines:
        message = "Pipelines run uploaded code, so they are off. Set ENGINESMITH_PIPELINES=true."
        raise Forbidden(message, "pipelines_off")
    if not CALLER.get().manages_keys:
        raise Forbidden("Only an admin key with no limit to models may upload or build a pipeline.")


def pipeline_order(options: BuildOptions, files: Collection[str], staged: bool) -> BuildOrder:
    refuse_for_pipeline(options, files)
    return BuildOrder(options, staged=staged)


def pipeline_upload(form: UploadForm, uses: dict[str, int]) -> Upload:
    """Checks a pipeline's files, but for the code, which only its build may run."""
    for name in form.data:
        is_plain = name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES
        if not is_plain or name in (".", "..", CODE_FILE):
            message = f"A data file cannot have the name {name!r:.80}. Rename it."
            raise InvalidInput(message, "invalid_form")
    if examples := form.files.get("examples"):
        check_upload(None, {}, examples=examples.path)
    data = {name: file.blob for name, file in form.data.items()}
    files = {part: file.blob for part, file in form.files.items()}
    return Upload(form.model.blob, data, **files, uses=uses)


def fix_versions(
    services: Services, asked: Mapping[str, int | None], earlier: Mapping[str, int]
) -> dict[str, int]:
    """Gives each bare name its live version or, in a repeated upload, the `earlier` one."""
    try:
        return {
            name: services.routes.route(name, version or earlier.get(name))[0]
            for name, version in asked.items()
        }
    except (NotFound, Conflict) as error:
        raise invalid_option("uses", error.message) from None

"""The client's methods that run a model."""

import functools
from collections.abc import ItemsView, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

from enginesmith.client.connection import ENCODER, Connection, Document, model_path
from enginesmith.core.errors import InvalidInput

if TYPE_CHECKING:
    from enginesmith.core.tensors import Arrays


class Parameters(TypedDict, total=False):
    threshold: float
    iou: float
    prompt_name: str
    truncate: bool
    truncation_direction: str
    dimensions: int
    normalize: bool
    sequence_id: int | str
    sequence_start: bool
    sequence_end: bool


class InferenceMethods(Connection):
    @functools.cached_property
    def _datatypes(self) -> dict[tuple[str, str | None], dict[str, str]]:
        """Of the inputs, by path and build. Learnt only when a request's own types are refused."""
        return {}

    def infer(
        self,
        model: str,
        arrays: Mapping[str, Any],
        *,
        version: int | None = None,
        outputs: Sequence[str] | None = None,
        profile: str | None = None,
        priority: int | None = None,
        timeout_ms: float | None = None,
        build: str | None = None,
        **parameters: Unpack[Parameters],
    ) -> "Arrays":
        """Runs a model on arrays by name, which travel as binary tensors.

        Lists and other types are converted.
        """
        from enginesmith.client import tensors

        # The protocol ignores unknown parameters, so a misspelt `version` would ask the live one.
        for name in parameters.keys() - Parameters.__optional_keys__:
            raise TypeError(f"infer() got an unexpected keyword argument '{name}'")
        given = {name: tensors.as_array(name, value) for name, value in _by_name(arrays)}
        timeout = None if timeout_ms is None else max(round(timeout_ms * 1000), 1)
        terms = stated(profile=profile, priority=priority, timeout=timeout, build=build)
        answer, _ = self.exchange_tensors(model, version, given, outputs, {**parameters, **terms})
        if not answer:
            message = f"'{model}' answers this with no tensors. Use infer_json for its reply."
            raise InvalidInput(message, "invalid_request")
        return answer

    def exchange_tensors(
        self,
        model: str,
        version: int | None,
        arrays: "Arrays",
        outputs: Sequence[str] | None,
        parameters: Document,
    ) -> tuple["Arrays", Document]:
        """Sends one request to /v2. Returns its outputs, and its task's fields."""
        from enginesmith.client import tensors

        path, build = f"/v2{model_path(model, version)}", parameters.get("build")
        fields: Document = {"parameters": parameters | {"binary_data_output": True}}
        if outputs:
            names = [outputs] if isinstance(outputs, str) else outputs
            fields["outputs"] = [{"name": name} for name in names]

        def send() -> tuple["Arrays", Document]:
            types = self._datatypes.get((path, build), {})
            typed = {name: tensors.converted(a, types.get(name)) for name, a in arrays.items()}
            body, headers = tensors.encode_request(typed, fields)
            with self.stream("POST", f"{path}/infer", content=body, headers=headers) as response:
                return tensors.decode_reply(response.read(), response.headers)

        try:
            return send()
        except InvalidInput as error:
            if error.code != "wrong_type":
                raise
        builds = self.get(model_path(model))["builds"] if build else ()
        described = next((one for one in builds if one["id"] == build), None) or self.get(path)
        self._datatypes[path, build] = {one["name"]: one["datatype"] for one in described["inputs"]}
        return send()

    def infer_json(self, model: str, inputs: Mapping[str, Any], **options: Any) -> Document:
        """Returns the whole reply of POST /infer, for `top_k`, timings, and which build
        answered."""
        return cast(Document, self.call("POST", "/infer", json=_body(model, inputs, options)))

    def infer_stream(
        self, model: str, inputs: Mapping[str, Any], **options: Any
    ) -> Iterator[Document]:
        """Yields a reply of POST /infer for each result of a pipeline, as soon as it is there.

        To close the iterator ends the pipeline's work.
        """
        return self.post_for_events("/infer", content=ENCODER.encode(_body(model, inputs, options)))


def _body(model: str, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Document:
    from enginesmith.client import tensors

    values = {name: tensors.as_json(name, value) for name, value in _by_name(inputs)}
    return {"model": model, "inputs": values, **stated(**options)}


def _by_name(inputs: Mapping[str, Any]) -> ItemsView[str, Any]:
    if not hasattr(inputs, "items"):
        raise TypeError("Give the inputs by name, such as {'x': array}.")
    return inputs.items()


def stated(**values: Any) -> Document:
    return {name: value for name, value in values.items() if value is not None}

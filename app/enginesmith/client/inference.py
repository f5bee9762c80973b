"""The client's methods that run a model."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from enginesmith.client.connection import Connection, Document, model_path
from enginesmith.core.errors import InvalidInput

if TYPE_CHECKING:
    from enginesmith.core.tensors import Arrays


class InferenceMethods(Connection):
    @functools.cached_property
    def _datatypes(self) -> dict[str, dict[str, str]]:
        """Of the inputs, by path. Learnt only when a request's own types are refused."""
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
        **parameters: Any,
    ) -> "Arrays":
        """Arrays in and out by name, as binary tensors. Lists and other types are converted."""
        from enginesmith.client import tensors

        path = f"/v2{model_path(model, version)}"
        given = {name: tensors.as_array(name, value) for name, value in arrays.items()}
        timeout = None if timeout_ms is None else max(round(timeout_ms * 1000), 1)
        parameters |= stated(profile=profile, priority=priority, timeout=timeout)
        fields: Document = {"parameters": parameters | {"binary_data_output": True}}
        if outputs:
            names = [outputs] if isinstance(outputs, str) else outputs
            fields["outputs"] = [{"name": name} for name in names]

        def send() -> "Arrays":
            types = self._datatypes.get(path, {})
            typed = {name: tensors.converted(a, types.get(name)) for name, a in given.items()}
            body, headers = tensors.encode_request(typed, fields)
            with self.stream("POST", f"{path}/infer", content=body, headers=headers) as response:
                return tensors.decode_reply(response.read(), response.headers)

        try:
            return send()
        except InvalidInput as error:
            if error.code != "wrong_type":
                raise
        self._datatypes[path] = {one["name"]: one["datatype"] for one in self.get(path)["inputs"]}
        return send()

    def infer_json(self, model: str, inputs: Mapping[str, Any], **options: Any) -> Document:
        """The whole reply of POST /infer, for `top_k`, timings, and which build answered."""
        from enginesmith.client import tensors

        values = {name: tensors.as_json(name, value) for name, value in inputs.items()}
        body = {"model": model, "inputs": values, **stated(**options)}
        return cast(Document, self.call("POST", "/infer", json=body))


def stated(**values: Any) -> Document:
    return {name: value for name, value in values.items() if value is not None}

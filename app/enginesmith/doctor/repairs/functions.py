"""Functions: those that the model defines, and operators that ONNX defines by a function body."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from enginesmith.doctor.graph.editing import Editor, Unsupported, nodes_of
from enginesmith.doctor.graph.shape_inference import schema_of
from enginesmith.doctor.repairs.repair import Blamed, Place, Repair, Results, apply_rules


def inline(model: ir.Model, blamed: Blamed) -> list[Place]:
    calls = [Place.of(node) for node in nodes_of(model) if node.op_identifier() in model.functions]
    if calls:
        for function in model.functions.values():
            for domain, version in function.opset_imports.items():
                function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
        InlinePass()(model)
    return calls


def expand(model: ir.Model, blamed: Blamed) -> list[Place]:
    return apply_rules(model, dict.fromkeys(blamed, _body), blamed)


def _body(edit: Editor, node: ir.Node) -> Results:
    schema = schema_of(edit.model, node)
    if schema is None or node.domain:
        raise Unsupported("ONNX does not define it")
    proto = _definition(schema, node, edit.opset)
    # A body leaves out the outputs that its node does not ask for.
    asked = [index for index, value in enumerate(node.outputs) if value.name]
    proto.output[:] = [proto.output[index] for index in asked]
    function = ir.serde.deserialize_function(proto)
    given = {
        name: ir.serde.deserialize_attribute(formal.default_value)
        for name, formal in schema.attributes.items()
        if formal.default_value.name
    } | dict(node.attributes)
    for inner in function.all_nodes():
        for name, reference in list(inner.attributes.items()):
            if reference.is_ref():
                del inner.attributes[name]
                if actual := given.get(str(reference.ref_attr_name)):
                    inner.attributes[name] = ir.Attr(name, actual.type, actual.value)
    arguments = [*node.inputs, *[None] * len(function.inputs)][: len(function.inputs)]
    results = dict(zip(asked, edit.inline(function.graph, arguments), strict=True))
    return [results.get(index) for index in range(len(node.outputs))]


def _definition(schema: onnx.defs.OpSchema, node: ir.Node, opset: int) -> onnx.FunctionProto:
    fixed = [version for version in schema.function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    built = [v for v in schema.context_dependent_function_opset_versions if v <= opset]  # type: ignore[attr-defined]
    if built:
        declared = [
            ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs
        ]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                max(built),
                ir.serde.serialize_node(node).SerializeToString(),
                [proto.SerializeToString() for proto in declared],
            )
        except (RuntimeError, ValueError) as error:
            raise Unsupported(str(error)) from None
    elif fixed:
        data = schema.get_function_with_opset_version(max(fixed))  # type: ignore[attr-defined]
    else:
        data = b""
    if not data:
        raise Unsupported("it has no function body")
    return onnx.FunctionProto.FromString(data)


INLINE = Repair(
    "functions_inlined",
    inline,
    "The calls of the model's own functions, {places}, were replaced by their bodies, so that "
    "the nodes inside could be built or repaired.",
    "Export without functions (leave out export_modules_as_functions), or run "
    "onnx.inliner.inline_local_functions on the file.",
)
EXPAND = Repair(
    "operators_expanded",
    expand,
    "TensorRT cannot build {places} in this form. Each was replaced by the simpler operators "
    "that ONNX defines it by.",
    "Export at an older opset, such as opset_version=18, or write the step with basic operators.",
)

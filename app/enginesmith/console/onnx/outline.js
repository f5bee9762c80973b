// Reads an ONNX file's inputs, outputs and external weight files, without its weights.

import { decode, Malformed } from "./protobuf.js";

// By TensorProto.DataType.
const DATATYPES = [
  null, "FP32", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "BYTES", "BOOL",
  "FP16", "FP64", "UINT32", "UINT64", "COMPLEX64", "COMPLEX128", "BF16",
];
const EXTERNAL = 1;

// The field numbers of onnx.proto. Fields that only lead to tensors share the name "parts".
const ENTRY = { 1: ["key", String], 2: ["value", String] };
const TENSOR = { 8: ["name", String], 13: ["entries", ENTRY], 14: ["location", Number] };
const SPARSE = { 1: ["parts", TENSOR], 2: ["parts", TENSOR] };
const SHAPE = { 1: ["dims", { 1: ["size", Number], 2: ["name", String] }] };
const TYPE = { 1: ["tensor", { 1: ["element", Number], 2: ["shape", SHAPE] }] };
const VALUE = { 1: ["name", String], 2: ["type", TYPE] };
const GRAPH = { 5: ["weights", TENSOR], 11: ["inputs", VALUE], 12: ["outputs", VALUE], 15: ["parts", SPARSE] };
const ATTRIBUTE = {
  5: ["parts", TENSOR], 6: ["parts", GRAPH], 10: ["parts", TENSOR],
  11: ["parts", GRAPH], 22: ["parts", SPARSE], 23: ["parts", SPARSE],
};
const NODE = { 5: ["parts", ATTRIBUTE] };
GRAPH[1] = ["nodes", NODE];
const FUNCTION = { 7: ["nodes", NODE], 11: ["parts", ATTRIBUTE] };
const MODEL = { 7: ["graphs", GRAPH], 25: ["parts", FUNCTION] };

/** Tensors are described as in the API. Null if the file is not ONNX. */
export async function readOutline(file) {
  const model = await decode(file, MODEL).catch((error) => {
    if (!(error instanceof Malformed)) throw error;
  });
  const graph = model?.graphs[0];
  if (!graph) return null;
  // Older exporters list the weights among the inputs.
  const weights = new Set(graph.weights.map((tensor) => tensor.name[0]));
  return {
    inputs: graph.inputs.map(describe).filter(({ name }) => !weights.has(name)),
    outputs: graph.outputs.map(describe),
    nodes: graph.nodes.length,
    externalFiles: [...new Set(externalFiles(model))],
  };
}

function describe(value) {
  const tensor = value.type[0]?.tensor[0];
  const dims = tensor?.shape[0]?.dims;
  return {
    name: value.name[0] ?? "",
    datatype: DATATYPES[tensor?.element[0]] ?? "other",
    shape: dims?.map(({ size: [size] }) => (Number.isSafeInteger(size) ? size : -1)) ?? null,
    dim_names: dims?.map(({ name: [name] }) => name || null) ?? [],
  };
}

function* externalFiles(message) {
  if (message.location?.[0] === EXTERNAL) {
    const location = message.entries.find(({ key }) => key[0] === "location")?.value[0];
    if (location) yield location.split("/").at(-1);
  }
  for (const field of ["graphs", "nodes", "weights", "parts"]) {
    for (const part of message[field] ?? []) yield* externalFiles(part);
  }
}

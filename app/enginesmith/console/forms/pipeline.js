// What the upload and the rebuild of a pipeline take.

import { BUILD, FILES, VERSION } from "../declared.js";
import { h } from "../dom.js";
import { card } from "../widgets.js";
import { field } from "./fields.js";
import { columns, controlsOf, plainField, valuesOf } from "./plain.js";

export const isPipeline = (file) => /\.py$/i.test(file.name);

const fieldsFor = (names, was = {}) =>
  names.map((name) => plainField([...VERSION, ...FILES, ...BUILD].find((option) => option.name === name), was[name]));

export function pipelineUpload() {
  const fields = fieldsFor(["uses", "examples", "tolerance", "stage"]);
  const data = h("input", { type: "file", multiple: true });
  const dataField = { element: field("Data files", data, "They lie beside the code, as a vocabulary or a module of its own would.") };
  return {
    element: card("Pipeline", { note: "The service runs this Python file." }, columns(fields.toSpliced(1, 0, dataField))),
    controls: { ...controlsOf(fields), data },
    values: () => valuesOf(fields),
  };
}

export function pipelineRebuild(was) {
  const fields = fieldsFor(["tolerance", "stage"], was);
  return { elements: card("Pipeline", { note: "It keeps the versions of its models." }, columns(fields)), values: () => valuesOf(fields) };
}

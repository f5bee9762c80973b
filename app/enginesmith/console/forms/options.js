// The options of a build, for an upload and for a rebuild.

import { h } from "../dom.js";
import { card } from "../widgets.js";
import { field, select } from "./fields.js";
import { profileEditor } from "./profiles.js";
import { taskOptions } from "./task.js";

const BACKENDS = [["", "The service's default"], ["tensorrt", "TensorRT"], ["onnxruntime", "ONNX Runtime"]];
const PRECISIONS = [["model", "As exported"], ["fp16", "FP16"], ["int8", "INT8"], ["auto", "The fastest that verifies"]];
const BATCHING = [["auto", "Where rows are independent"], ["off", "Off"]];

/** `values()` gives the options by their names in the API. Null stands for the default. */
export function buildOptions(earlier, earlierProfiles) {
  const was = earlier ?? {};
  const profiles = profileEditor(earlierProfiles);
  const task = taskOptions(earlier);
  let inputs = [];
  const checkbox = (checked) => h("input", { type: "checkbox", checked });
  const fills = was.pad === "off" ? ["off"] : Object.entries(was.pad ?? {}).map(([name, value]) => `'${name}':${value}`);
  const controls = {
    backend: select(BACKENDS, was.backend),
    precision: select(PRECISIONS, was.precision),
    batching: select(BATCHING, was.batching),
    dynamic_batch: checkbox(was.dynamic_batch),
    fallback: checkbox(was.fallback),
    refit: checkbox(was.refit),
    stage: checkbox(was.stage),
    pad: h("input", { value: fills.join(","), placeholder: "auto", spellcheck: "false" }),
    state: h("input", { value: Object.entries(was.state ?? {}).map((pair) => pair.join("=")).join(","), spellcheck: "false" }),
    workspace_mb: h("input", { type: "number", min: 1, value: was.workspace_mb }),
    tolerance: h("input", { type: "number", min: 0, step: "any", value: was.tolerance }),
  };
  controls.dynamic_batch.onchange = () => profiles.setInputs(inputs, controls.dynamic_batch.checked);
  controls.dynamic_batch.onchange();

  const engine = card("Engine", {},
    h("div.columns",
      field("Backend", controls.backend),
      field("Precision", controls.precision, "INT8 calibrates on the sample inputs."),
      field("Batching", controls.batching)),
    h("div.columns",
      field("Free the batch size", controls.dynamic_batch, "For a model exported with a fixed one."),
      field("Fall back to ONNX Runtime", controls.fallback, "If TensorRT refuses the model."),
      field("Refittable", controls.refit, "Its weights can be replaced later."),
      field("Stage it", controls.stage, "It answers only requests that name it, until you promote it.")),
    h("details", h("summary", "More options"), h("div.columns",
      field("Padding", controls.pad, "Lets unequal lengths share a batch: auto, off, or fills such as input_ids:0,attention_mask:0."),
      field("State between requests", controls.state, "For sequences, each input and the output that feeds it: h=next_h,c=next_c."),
      field("Workspace, MB", controls.workspace_mb, "The most GPU memory that the builder may use."),
      field("Tolerance", controls.tolerance, "Replaces the precision's own in verification."))));

  const valueOf = (control) => (control.type === "checkbox" ? control.checked : control.value.trim() || null);
  return {
    elements: [profiles.element, engine, task.element],
    tokenizer: task.tokenizer,
    setInputs(given) {
      inputs = given;
      controls.dynamic_batch.onchange();
    },
    values: () => ({
      ...Object.fromEntries(Object.entries(controls).map(([name, control]) => [name, valueOf(control)])),
      ...task.values(),
      profiles: profiles.value(),
    }),
  };
}

// The options of a model that takes text or finds objects.

import { h } from "../dom.js";
import { card } from "../widgets.js";
import { field, select } from "./fields.js";

const TASKS = [["", "None"], ["embed", "Embed text"], ["rerank", "Rerank text"], ["classify", "Classify text"], ["detect", "Detect objects"]];
const POOLINGS = [["", "The default"], ["mean", "Mean of the tokens"], ["cls", "First token"], ["last", "Last token"]];
const LAYOUTS = [["", "From the outputs' shapes"], ...["yolo", "yolov5", "yolo_nms", "detr", "detr_sigmoid"].map((name) => [name, name])];

/** With `earlier`, they are for a rebuild, which keeps the version's tokenizer. */
export function taskOptions(earlier) {
  const was = earlier ?? {};
  const tokenizer = !earlier && h("input", { type: "file", accept: ".json" });
  const task = select(TASKS, was.task, { onchange: show });
  const pooling = select(POOLINGS, was.pooling);
  const boxes = select(LAYOUTS, was.boxes);
  const normalize = h("input", { type: "checkbox", checked: was.normalize !== false });
  const length = h("input", { type: "number", min: 1, value: was.max_length, placeholder: "The longest it takes" });
  const forText = field("Most tokens", length, "Longer text is cut.");
  const forBoxes = field("Layout of the boxes", boxes);
  const forVectors = [
    field("Pooling", pooling, "See the model's card. By default the graph's own, or the mean."),
    field("Unit vectors", normalize, "So that a dot product is the cosine."),
  ];

  function show() {
    forText.hidden = length.disabled = ["", "detect"].includes(task.value);
    forBoxes.hidden = task.value !== "detect";
    for (const one of forVectors) one.hidden = task.value !== "embed";
  }

  if (tokenizer) tokenizer.onchange = () => ((task.value ||= tokenizer.files.length ? "embed" : ""), show());
  show();
  return {
    element: card("Task", { note: "With one, requests send text or pictures, and get vectors, scores or boxes." },
      h("div.columns", field("What the model does", task), tokenizer && field("Tokenizer", tokenizer, "For text: the model's tokenizer.json."),
        forText, forBoxes, forVectors)),
    tokenizer,
    values: () => ({
      task: task.value || null,
      ...(tokenizer && { tokenizer: tokenizer.files[0] }),
      boxes: (!forBoxes.hidden && boxes.value) || null,
      max_length: (!forText.hidden && length.value) || null,
      pooling: (task.value === "embed" && pooling.value) || null,
      normalize: task.value === "embed" && !normalize.checked ? "false" : null,
    }),
  };
}

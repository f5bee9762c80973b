// What an upload may bring besides the model: sample inputs, a picture's preprocessing, labels.

import { h } from "../dom.js";
import { card } from "../widgets.js";
import { field, select } from "./fields.js";

const KINDS = [["", "Tensors only"], ["imagenet", "Pictures, as for ImageNet"], ["yolo", "Pictures, as for YOLO"], ["detr", "Pictures, as for DETR"], ["custom", "Pictures, custom"]];
const CUSTOM = '{"size": 224, "fit": "resize", "mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]}';

export function extras() {
  const sample = h("input", { type: "file", accept: ".npz" });
  const labels = h("input", { type: "file" });
  const custom = h("textarea", { rows: 2, spellcheck: "false" }, CUSTOM);
  const customField = field("Preprocessing as JSON", custom);
  const kind = select(KINDS, "", { onchange: () => (customField.hidden = kind.value !== "custom") });
  customField.hidden = true;
  return {
    element: card("Samples, pictures and labels", { note: "All optional." },
      h("div.columns",
        field("Sample inputs", sample, "An .npz of real inputs, for verification and INT8."),
        field("Requests send", kind, "The service decodes, resizes and normalises pictures."),
        field("Labels", labels, "A class name on each line, for top-k answers.")),
      customField),
    sample, labels,
    values: () => ({
      sample: sample.files[0],
      labels: labels.files[0],
      image: kind.value === "custom" ? custom.value : kind.value,
    }),
  };
}

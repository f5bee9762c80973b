// What an upload may bring besides the model: examples, sample inputs, a picture's preprocessing, labels.

import { FILES } from "../declared.js";
import { h } from "../dom.js";
import { card } from "../widgets.js";
import { field, select } from "./fields.js";
import { controlsOf, plainField, valuesOf } from "./plain.js";

const KINDS = [["", "Tensors only"], ["imagenet", "Pictures, as for ImageNet"], ["yolo", "Pictures, as for YOLO"], ["detr", "Pictures, as for DETR"], ["custom", "Pictures, custom"]];
const CUSTOM = '{"size": 224, "fit": "resize", "mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]}';

export function extras() {
  const files = FILES.filter(({ tasks }) => !tasks.length).map((option) => plainField(option));
  const custom = h("textarea", { rows: 2, spellcheck: "false" }, CUSTOM);
  const customField = field("Preprocessing as JSON", custom);
  const kind = select(KINDS, "", { onchange: () => (customField.hidden = kind.value !== "custom") });
  customField.hidden = true;
  return {
    element: card("Samples, pictures and labels", { note: "All optional." },
      h("div.columns",
        files.map(({ element }) => element),
        field("Requests send", kind, "The service decodes, resizes and normalises pictures.")),
      customField),
    controls: controlsOf(files),
    values: () => ({ ...valuesOf(files), image: kind.value === "custom" ? custom.value : kind.value }),
  };
}

// Tables of inputs, outputs and profiles, and of a pipeline's models.

import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, card, modelLink, table } from "../widgets.js";

export function tensorTable({ inputs, outputs }) {
  const row = (role) => (tensor) => [
    h("code", tensor.name), h("span.muted", tensor.optional ? `optional ${role}` : role),
    tensor.datatype, h("code", format.shape(tensor.shape, tensor.dim_names)),
  ];
  return table(["Name", "Role", "Type", "Shape"], [...inputs.map(row("input")), ...outputs.map(row("output"))]);
}

/** A pipeline need not declare any. */
export const hasTensors = (build) => Boolean(build) && build.inputs.length + build.outputs.length > 0;

export function usesCard({ uses, streams }) {
  const rows = Object.entries(uses).map(([name, version]) => [modelLink(name), version]);
  return card("Uses", { note: `It is fixed to these versions${streams ? ", and streams its results" : ""}.` },
    rows.length ? table(["Model", "Version"], rows) : h("p.muted", "It calls no model."));
}

export function profileTable(profiles) {
  const corner = (sizes, values) =>
    h("code.unbroken", values ? `[${sizes.join(", ")}]` : format.shape(sizes, sizes.map(() => "any")));
  const rows = Object.entries(profiles).flatMap(([name, ranges]) =>
    alike(ranges).map(([inputs, { min, opt, max, values }], place) => [
      !place && h("strong", name),
      h("p.prose", h("code", inputs.join(", ")), values && [" ", badge("values")]),
      ...[min, opt, max].map((sizes) => corner(sizes, values)),
    ]));
  return table(["Profile", "Inputs", "Smallest", "Optimal", "Largest"], rows);
}

/** Each distinct range, after the names of the inputs that have it. */
function alike(ranges) {
  const groups = Map.groupBy(Object.keys(ranges), (input) => JSON.stringify(ranges[input]));
  return [...groups.values()].map((inputs) => [inputs, ranges[inputs[0]]]);
}

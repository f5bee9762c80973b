// Makes a field for an option from its declaration, which the service gives in declared.js.

import { h } from "../dom.js";
import { field, select } from "./fields.js";

const YES_OR_NO = { true: "Yes", false: "No" };

/** `was` is the option's value in an earlier build. `value()` gives null for the default. */
export function plainField(option, was) {
  const control = controlFor(option, was);
  const element = field(option.label, control, option.hint);
  function value() {
    if (control.disabled) return null;
    if (control.type === "file") return control.files[0];
    return control.type === "checkbox" ? control.checked : control.value.trim() || null;
  }
  return { ...option, control, element, value };
}

export const valuesOf = (fields) => Object.fromEntries(fields.map(({ name, value }) => [name, value()]));
export const controlsOf = (fields) => Object.fromEntries(fields.map(({ name, control }) => [name, control]));
export const columns = (fields) => h("div.columns", fields.map(({ element }) => element));

function controlFor({ schema, shownAs, usual, isSwitch }, was) {
  if (schema.format === "binary") return h("input", { type: "file" });
  if (isSwitch) return h("input", { type: "checkbox", checked: was });
  if (schema.enum || schema.type === "boolean") {
    const texts = { "": "The default", ...(!schema.enum && YES_OR_NO), ...shownAs };
    const words = [...("" in shownAs || usual === null ? [""] : []), ...(schema.enum ?? Object.keys(YES_OR_NO))];
    return select(words.map((word) => [word, texts[word] ?? word]), String(was ?? (words[0] && usual)));
  }
  const common = { value: asText(was), placeholder: shownAs[""] };
  if (schema.type === "string") return h("input", { ...common, spellcheck: "false" });
  const limits = { min: schema.minimum ?? schema.exclusiveMinimum, max: schema.maximum };
  return h("input", { ...common, ...limits, type: "number", step: schema.type === "number" && "any" });
}

function asText(value) {
  if (value === null || typeof value !== "object") return value;
  return Object.keys(value).length ? JSON.stringify(value) : null;
}

// Labelled form controls.

import { h } from "../dom.js";

export const NAME_PATTERN = String.raw`\s*[A-Za-z0-9][A-Za-z0-9._\-]{0,63}\s*`;
export const NAME_RULE = "Up to 64 letters, digits, '.', '_' and '-', starting with a letter or digit.";

let made = 0;

export function field(label, control, hint) {
  control.id = `field-${++made}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const parts = [h("label", { for: control.id }, label), control.type === "file" ? removable(label, control) : control];
  const isCheckbox = control.type === "checkbox";
  return h(isCheckbox ? "div.field.check" : "div.field",
    isCheckbox ? parts.reverse() : parts,
    hint && h("p.hint", { id: `${control.id}-hint` }, hint));
}

/** Adds a button that empties a file control, as browsers have none. */
function removable(label, control) {
  function remove() {
    setFiles(control, []);
    control.focus();
  }
  const button = h("button", { type: "button", "aria-label": `Remove the file: ${label}`, hidden: !control.files.length, onclick: remove }, "Remove");
  control.addEventListener("change", () => (button.hidden = !control.files.length));
  return h("div.file", control, button);
}

/** `choices` are pairs of value and text. */
export function select(choices, chosen, attributes = {}) {
  return h("select", attributes,
    choices.map(([value, text]) => h("option", { value, selected: value === chosen }, text)));
}

/** Radio buttons that look like one switch. */
export function segments(label, choices, onChoose, chosen = choices[0][0]) {
  const name = `field-${++made}`;
  return h("div.segments", { role: "radiogroup", "aria-label": label },
    choices.map(([value, text]) =>
      h("label", h("input", { type: "radio", name, checked: value === chosen, onchange: () => onChoose(value) }), text)));
}

/** `files` take the place of those that the control has. */
export function setFiles(control, files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  control.files = transfer.files;
  for (const name of ["input", "change"]) control.dispatchEvent(new Event(name, { bubbles: true }));
}

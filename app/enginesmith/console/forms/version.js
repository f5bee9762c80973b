// The name that an upload goes under, and what else concerns its version.

import { confirmed } from "../actions.js";
import { call } from "../api.js";
import { VERSION } from "../declared.js";
import { fill, h } from "../dom.js";
import { callout } from "../widgets.js";
import { field, NAME_PATTERN, NAME_RULE } from "./fields.js";
import { columns, plainField, valuesOf } from "./plain.js";

/** As the service makes one. */
function nameFor(file) {
  const stem = file.name.replace(/(?<=.)\.[^.]+$/, "").normalize("NFKD").replace(/[^\0-\x7f]/g, "");
  return stem.replace(/[^\w.-]+/g, "-").replace(/^[._-]+|[._-]+$/g, "").slice(0, 64) || "model";
}

export function versionFields(givenName) {
  const name = h("input", { value: givenName, pattern: NAME_PATTERN, title: NAME_RULE, oninput: warn });
  const fields = VERSION.filter((option) => option.name !== "uses").map((option) => plainField(option));
  const warning = h("div.slot");
  const chosen = () => name.value.trim() || name.placeholder;
  let taken = new Set();
  // A name from the file is sent only once it is confirmed, so that the service judges it otherwise.
  let isConfirmed = false;

  async function lookUp() {
    const index = await call("POST", "v2/repository/index", {}).catch(() => []);
    taken = new Set(index.map((entry) => entry.name));
    warn();
  }

  function warn() {
    const isNews = taken.has(chosen()) && chosen() !== givenName;
    fill(warning, isNews && callout("warning", `There is already a model named ${chosen()}`,
      "This upload becomes its newest version, and takes its requests unless it is staged."));
  }

  return {
    element: h("div.card",
      h("div.columns", field("Model name", name, "An existing name gets a new version.")), warning,
      h("details", h("summary", "Tags and version"), columns(fields))),
    values: () => ({ name: isConfirmed ? chosen() : name.value.trim(), ...valuesOf(fields) }),
    setModel(file) {
      name.placeholder = nameFor(file);
      lookUp();
    },
    /** Asks before a name from the file adds a version, as many unrelated files are called model.onnx. */
    async isMeant() {
      if (name.value.trim()) return true;
      await lookUp();
      isConfirmed = taken.has(chosen()) && await confirmed(`Add a version to ${chosen()}?`,
        "The name comes from the file, and a model already has it. For another model, type a name.", "Add a version", "Go back");
      return isConfirmed || !taken.has(chosen());
    },
  };
}

// The options of a build, for an upload and for a rebuild.

import { BUILD, FILES } from "../declared.js";
import { h } from "../dom.js";
import { card } from "../widgets.js";
import { columns, controlsOf, plainField, valuesOf } from "./plain.js";
import { profileEditor } from "./profiles.js";

// profiles.js and extras.js have editors for these.
const NOT_PLAIN = ["profiles", "dims", "min_shapes", "opt_shapes", "max_shapes", "image"];

/** `values()` gives the options by their names in the API. With `earlier` they are for a rebuild, which keeps its files. */
export function buildOptions(earlier, earlierProfiles) {
  const files = earlier ? [] : FILES.filter(({ tasks }) => tasks.length);
  const fields = [...files, ...BUILD.filter(({ name }) => !NOT_PLAIN.includes(name))].map((option) => plainField(option, earlier?.[option.name]));
  const controls = controlsOf(fields);
  const profiles = profileEditor(earlierProfiles, earlier?.dynamic_batch);
  let inputs = [];
  controls.dynamic_batch.onchange = () => profiles.setInputs(inputs, controls.dynamic_batch.checked);
  controls.dynamic_batch.onchange();

  return {
    elements: [
      profiles.element,
      engineCard(fields.filter(({ name, tasks }) => name !== "task" && !tasks.length)),
      taskCard(fields.find(({ name }) => name === "task"), fields.filter(({ tasks }) => tasks.length)),
    ],
    controls,
    setInputs(given) {
      inputs = given;
      controls.dynamic_batch.onchange();
    },
    values: () => ({ ...valuesOf(fields), profiles: profiles.value() }),
  };
}

function engineCard(fields) {
  const ofType = (...types) => columns(fields.filter(({ control }) => types.includes(control.type)));
  return card("Engine", {}, ofType("select-one"), ofType("checkbox"), h("details", h("summary", "More options"), ofType("text", "number")));
}

/** Shows only the fields that serve the chosen task. A task's file always shows, and chooses its task for as long as it is there. */
function taskCard(task, fields) {
  let isChosenByUser = false;
  function show() {
    for (const { control, element, tasks } of fields) {
      element.hidden = control.disabled = control.type !== "file" && !tasks.includes(task.control.value);
    }
  }
  for (const { control, tasks } of fields.filter(({ control }) => control.type === "file")) {
    control.onchange = () => {
      if (!isChosenByUser) task.control.value = control.files.length ? tasks[0] : "";
      show();
    };
  }
  task.control.onchange = () => {
    isChosenByUser = Boolean(task.control.value);
    show();
  };
  show();
  return card("Task", {}, columns([task, ...fields]));
}

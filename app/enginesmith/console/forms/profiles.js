// Lets a user state profiles: not at all, as ranges of the free dimensions, or as JSON.

import { freeDimensions, spanOf } from "../dimensions.js";
import { fill, h } from "../dom.js";
import { card, table } from "../widgets.js";
import { field, NAME_PATTERN, NAME_RULE, segments } from "./fields.js";

const CORNERS = ["min", "opt", "max"];
const MAX_PROFILES = 16;
const NOTES = {
  keep: "The profiles are stated, or picked by the service, as they were for this build.",
  auto: "The service picks a range that it has tried on the model, and reports it in a finding.",
  fixed: "All sizes of this model are fixed. To batch requests, choose “Free the batch size” below.",
  json: 'For an input whose values set other shapes, give the range of its values and add "values": true.',
};

/** `value()` is JSON text, null for automatic, or undefined to keep the `earlier` profiles. */
export function profileEditor(earlier, wasBatchFreed) {
  const [body, switches] = [h("div.stack"), h("div")];
  // What was typed as JSON stays, until the ranges are changed after it.
  let jsonIsNewer = false;
  const json = h("textarea", { rows: 8, spellcheck: "false", required: true, oninput: () => (jsonIsNewer = true) });
  const drafts = Object.entries(earlier ?? {}).map(([name, profile]) => draft(name, profile));
  if (!drafts.length) drafts.push(draft("default"));
  let mode = earlier ? "keep" : "auto";
  let [inputs, dimensions] = [[], []];
  // The earlier profiles, unless they range over a batch size that is no longer freed.
  let keepable = earlier;

  function draw() {
    const unranked = inputs.filter(({ shape }) => !shape).map(({ name }) => name);
    const unknown = unranked.length > 0 && h("p.muted", `The file gives ${unranked.join(", ")} no shape. State it under JSON, or add a sample.`);
    if (mode === "json") fill(body, field("Profiles as JSON", json, NOTES.json));
    else if (mode !== "ranges") fill(body, h("p.muted", NOTES[mode]));
    else if (!dimensions.length) fill(body, unknown || h("p.muted", NOTES.fixed));
    else fill(body, unknown, drafts.map(rangeForm), drafts.length < MAX_PROFILES && h("div", button("Add a profile", add)));
  }

  function rangeForm(one) {
    const remove = () => change(() => drafts.splice(drafts.indexOf(one), 1));
    const rows = dimensions.map((dimension) => [
      [h("code", dimension.label), h("p.hint", dimension.places.map(({ input }) => input.name).join(", "))],
      ...one.boxes(dimension),
    ]);
    return h("div.profile", { role: "group", "aria-label": `Profile ${drafts.indexOf(one) + 1}`, oninput: noteChange },
      h("div.row", field("Profile name", one.name), drafts.length > 1 && button("Remove", remove)),
      table(["Dimension", "Smallest", "Optimal", "Largest"], rows));
  }

  function add() {
    let number = drafts.length + 1;
    while (drafts.some(({ name }) => name.value === `profile-${number}`)) number++;
    change(() => drafts.push(draft(`profile-${number}`)));
  }

  function change(edit) {
    edit();
    draw();
    noteChange();
    drafts.at(-1).name.focus();
  }

  function noteChange() {
    jsonIsNewer = false;
    const names = drafts.map(({ name }) => name.value.trim());
    drafts.forEach(({ name }, place) =>
      name.setCustomValidity(names.indexOf(names[place]) < place ? "Another profile has this name." : ""));
  }

  function stated() {
    return profilesText(Object.fromEntries(drafts.map((one) => [one.name.value.trim(), rangesOf(one, dimensions)])));
  }

  function choose(chosen) {
    if (chosen === "json" && !jsonIsNewer && (mode === "ranges" || !json.value)) {
      const isFromRanges = dimensions.length && (mode === "ranges" || !keepable);
      json.value = isFromRanges ? stated() : profilesText(keepable ?? {});
    }
    mode = chosen;
    draw();
  }

  return {
    element: card("Profiles", {
      note: "The shapes that the engine accepts. It is tuned for the optimal one.",
      actions: switches,
    }, body),
    // A finding's fix may be pasted with its option's name.
    value: () => ({ auto: null, json: json.value.replace(/^\s*(-F\s*)?['"]?profiles=|['".\s]+$/g, ""), ranges: dimensions.length ? stated() : null })[mode],
    setInputs(given, isBatchFreed) {
      [inputs, dimensions] = [given, freeDimensions(given, isBatchFreed)];
      keepable = wasBatchFreed && !isBatchFreed ? undefined : earlier;
      const modes = [keepable && ["keep", "As before"], ["auto", "Automatic"], inputs.length && ["ranges", "Ranges"], ["json", "JSON"]];
      if (mode === "keep" && !keepable) mode = "ranges";
      if (mode === "ranges" && !inputs.length) mode = "auto";
      // JSON that nobody typed was written for the dimensions of before.
      if (!jsonIsNewer) json.value = "";
      if (mode === "json" && !json.value && !dimensions.length && !keepable) mode = "auto";
      fill(switches, segments("How to state profiles", modes.filter(Boolean), choose, mode));
      choose(mode);
    },
  };
}

const button = (text, onclick) => h("button", { type: "button", onclick }, text);

/** One profile's controls. They outlive a redraw, and so does what was typed. */
function draft(name, profile = {}) {
  const made = new Map();
  return {
    name: h("input", { value: name, required: true, pattern: NAME_PATTERN, title: NAME_RULE }),
    boxes(dimension) {
      if (!made.has(dimension.label)) {
        made.set(dimension.label, spanBoxes(dimension.label, spanOf(profile, dimension) ?? usualSpan(dimension)));
      }
      return made.get(dimension.label);
    },
  };
}

function spanBoxes(label, [low, best, high]) {
  const boxes = [low, best, high < 0 ? Math.max(best, 512) : high].map((value, corner) => h("input", {
    type: "number", min: 0, max: 2 ** 31 - 1, required: true, value, oninput: check,
    "aria-label": `${label}: ${["smallest", "optimal", "largest"][corner]}`,
  }));
  function check() {
    const [low, best, high] = boxes.map((box) => box.valueAsNumber);
    boxes[1].setCustomValidity(low > best || best > high ? "The optimal size must lie between the smallest and the largest." : "");
  }
  return boxes;
}

function usualSpan({ label, places: [{ input, axis }] }) {
  if (axis === 0) return [1, 8, 32];
  if (/channel/i.test(label)) return [3, 3, 3];
  return input.shape.length === 4 && !/seq|len|past/i.test(label) ? [224, 224, 224] : [1, 128, 512];
}

/** For each input that has a free dimension. */
function rangesOf(one, dimensions) {
  const ranges = new Map();
  for (const dimension of dimensions) {
    for (const { input, axis } of dimension.places) {
      if (!ranges.has(input.name)) ranges.set(input.name, Object.fromEntries(CORNERS.map((c) => [c, [...input.shape]])));
      one.boxes(dimension).forEach((box, corner) => (ranges.get(input.name)[CORNERS[corner]][axis] = box.valueAsNumber));
    }
  }
  return Object.fromEntries(ranges);
}

/** JSON with a line for each input. */
function profilesText(profiles) {
  const block = (object, indent, write) => {
    const lines = Object.entries(object).map(([name, value]) => `${indent}  ${JSON.stringify(name)}: ${write(value)}`);
    return `{\n${lines.join(",\n")}\n${indent}}`;
  };
  return block(profiles, "", (ranges) => block(ranges, "  ", JSON.stringify));
}

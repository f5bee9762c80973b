// The answer to an inference.

import { action } from "../actions.js";
import { save } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { facts, table } from "../widgets.js";
import { detectionsOf } from "./detections.js";
import { similarityOf } from "./similarity.js";
import { entityTable } from "./text.js";

const SHOWN_CHARACTERS = 1200;
const SHOWN_ROWS = 8;
const EXACT_UP_TO_CHARACTERS = 2 ** 20;

/** `pictures` are the files that were sent. */
export function answerOf(text, seconds, pictures) {
  const answer = JSON.parse(text, text.length <= EXACT_UP_TO_CHARACTERS ? keepDigits : undefined);
  return [
    facts([
      ["Version", answer.version],
      ["Profile", answer.profile],
      ["Batch size", answer.batch_size],
      ["Queue", format.seconds(answer.timing.queue_ms / 1000)],
      ["Compute", format.seconds(answer.timing.compute_ms / 1000)],
      ["Round trip", format.seconds(seconds)],
    ]),
    answer.detections && detectionsOf(answer, pictures),
    answer.entities && entityTable(answer),
    answer.pictures && pictureSimilarity(answer.outputs.embedding, pictures),
    Object.entries(answer.outputs).map(([name, { datatype, shape, data, classes }]) =>
      h("div.output", { role: "group", "aria-label": `Output ${name}` },
        h("div.row", h("code", name), h("span.muted", `${datatype}, ${format.shape(shape)}`)),
        classes ? classTables(classes, pictures) : h("pre", excerpt(data)))),
    h("div", action("Save the answer", () => save(new Blob([text]), "answer.json"))),
  ];
}

function pictureSimilarity(embedding, pictures) {
  if (!embedding?.data || embedding.shape.length !== 2 || pictures.length < 2) return null;
  return h("div.output", { role: "group", "aria-label": "Similarity" }, similarityOf("Picture", embedding.data, pictures.map(({ name }) => name)));
}

/** A JavaScript number would round a 64-bit integer. */
function keepDigits(key, value, context) {
  return context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;
}

function excerpt(data) {
  const text = JSON.stringify(data);
  const cut = text.length > SHOWN_CHARACTERS ? `${text.slice(0, text.lastIndexOf(",", SHOWN_CHARACTERS) + 1 || SHOWN_CHARACTERS)}…` : text;
  // Strings are matched too, so that the commas in them stay as they are.
  return cut.replace(/"(?:[^"\\]|\\.)*"?|\]?,/g, (part) => ({ "],": "],\n ", ",": ", " })[part] ?? part);
}

function classTables(classes, pictures = []) {
  if (Array.isArray(classes[0])) {
    const hidden = classes.length - SHOWN_ROWS;
    const title = (place) => pictures.length === classes.length && h("h3", pictures[place].name);
    const shown = classes.slice(0, SHOWN_ROWS).map((row, place) => [title(place), classTables(row)]);
    return [shown, hidden > 0 && h("p.muted", `And ${format.plural(hidden, "more row")}.`)];
  }
  const written = (score) => (typeof score === "number" ? format.score(score) : score);
  return table(["Class", "Index", "Score"], classes.map(({ label, index, score }) => [h("p.prose", label ?? "–"), index, written(score)]));
}

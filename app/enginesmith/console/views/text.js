// Sends texts to a model, and shows their similarities, ranking, classes or entities.

import { action } from "../actions.js";
import { save, send } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { facts, meter, table } from "../widgets.js";
import { similarityOf } from "./similarity.js";

const SHOWN_TEXTS = 50;
const SHOWN_CLASSES = 5;

export async function askWithText(signal, inputs) {
  const [texts, started] = [inputs.texts(), performance.now()];
  const response = await send(inputs.route(), { method: "POST", body: inputs.body(), signal });
  const content = await response.text();
  const seconds = (performance.now() - started) / 1000;
  const answer = JSON.parse(content);
  const [label, draw] = {
    embed: ["Similarity", similarity], rerank: ["Ranking", ranking], classify: ["Classes", classes], entities: ["Entities", entityTable],
  }[inputs.task];
  return [
    facts([
      ["Version", answer.version ?? response.headers.get("Enginesmith-Version")],
      ["Tokens", answer.usage?.total_tokens],
      ["Dimensions", answer.data?.[0].embedding.length],
      ["Round trip", format.seconds(seconds)],
    ]),
    h("div.output", { role: "group", "aria-label": label }, draw(answer, texts),
      texts.length > SHOWN_TEXTS && h("p.muted", `And ${format.plural(texts.length - SHOWN_TEXTS, "more text")}.`)),
    h("div", action("Save the answer", () => save(new Blob([content]), "answer.json"))),
  ];
}

const prose = (text) => h("p.prose", text);
const share = (score) => h("div.row", score.toFixed(4), meter("Score", score));

function similarity({ data }, texts) {
  return similarityOf("Text", data.slice(0, SHOWN_TEXTS).map(({ embedding }) => embedding), texts);
}

function ranking({ results }, texts) {
  const rows = results.slice(0, SHOWN_TEXTS).map(({ index, relevance_score }) => [index, prose(texts[index]), share(relevance_score)]);
  return table(["Index", "Document", "Relevance"], rows);
}

export function entityTable({ entities }) {
  const rows = entities.slice(0, SHOWN_TEXTS).flatMap((found, index) =>
    found.map(({ label, score, start, end, text }) => [index, prose(text), prose(label), `${start}–${end}`, share(score)]));
  return rows.length ? table(["Text", "Entity", "Label", "Characters", "Score"], rows) : h("p.muted", "No entities were found.");
}

function classes(predictions, texts) {
  const rows = predictions.slice(0, SHOWN_TEXTS).flatMap((ranked, index) =>
    ranked.slice(0, SHOWN_CLASSES).map(({ label, score }, place) => [!place && prose(texts[index]), label, share(score)]));
  return table(["Text", "Class", "Score"], rows);
}

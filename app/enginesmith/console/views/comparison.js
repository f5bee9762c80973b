// How one build differs from another: what it takes, what it answers, and its speed.

import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, card, table } from "../widgets.js";

const SOURCES = {
  examples: "the examples",
  sample: "the sample",
  built_in: "built-in texts or pictures",
  generated: "generated inputs. Upload examples or a sample to compare on real ones",
};

const known = (value, write) => (value === null ? "–" : write(value));

export function comparisonCards({ against, compatible, changes, sources, outputs, speed, reason }) {
  const sent = Object.entries(sources).map(([name, rows]) => `${format.plural(rows, "row")} of ${SOURCES[name]}`);
  const differences = Object.entries(outputs).map(([name, one]) => [
    h("code", name), one.reason ?? format.deviation(one.max_abs_error), format.deviation(one.relative_error),
    known(one.top_class_agreement, (share) => `${Math.floor(share * 1000) / 10}%`), known(one.cosine, (value) => value.toFixed(6)),
  ]);
  return [
    card("Compatibility", {
      note: `With version ${against.version}, build ${format.shortId(against.build)}.`,
      actions: compatible ? badge("compatible", "good") : badge("not compatible", "bad"),
    }, changes.length
      ? table(["Change", "Clients"], changes.map(({ message, breaking }) => [message, breaking ? badge("must change", "bad") : "Go on working"]))
      : h("p", "Its inputs, outputs and labels are the same.")),
    card("Answers", { note: reason ?? `On ${sent.join(" and ")}.` },
      differences.length > 0
        ? table(["Output", "Absolute error", "Relative error", "Agreement", "Cosine"], differences)
        : !reason && h("p", "The two builds have no output in common, so no answers were compared.")),
    speed && card("Speed", { note: `It runs at ${format.number(speed.speedup)} times the speed of the other.` },
      table(["Batch", "This build", `Build ${format.shortId(against.build)}`], speed.batches.map((one) =>
        [one.batch_size, format.seconds(one.latency_ms / 1000), format.seconds(one.against_latency_ms / 1000)]))),
  ];
}

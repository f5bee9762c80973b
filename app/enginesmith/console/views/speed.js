// How fast a build's engine runs, and what precision=auto chose from.

import { h } from "../dom.js";
import * as format from "../format.js";
import { legend } from "../plots/frame.js";
import { speedPlot } from "../plots/speed.js";
import { badge, card, table } from "../widgets.js";

const COLOURS = ["first", "second", "third"];

const milliseconds = (value) => format.seconds(value / 1000);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const precisionName = (precision) => ({ model: "As exported", auto: "The fastest" })[precision] ?? precision.toUpperCase();

export function speedCards({ speed: { timings }, inputs }) {
  const groups = [...Map.groupBy(timings, (timing) => seriesName(timing, inputs))];
  // The shortest, a middle one and the longest, where there are more than colours.
  const places = new Set([0, groups.length >> 1, groups.length - 1]);
  const drawn = groups.filter((_, place) => places.has(place));
  const series = drawn.map(([, points], place) => [COLOURS[place], points]);
  const key = () => groups.length > 1 && legend(drawn.map(([name], place) => [COLOURS[place], name]));
  const rows = timings.map((timing) => [
    timing.batch_size, seriesName(timing, inputs), milliseconds(timing.latency_ms), format.count(timing.rows_per_second),
  ]);
  return h("div.pair",
    card("Latency", { note: "Of one run, by batch size, with no HTTP or queue.", actions: key() },
      speedPlot("Latency by batch size", series, "latency_ms", milliseconds),
      h("details", h("summary", "All timings"), table(["Batch", "Profile and shape", "Latency", "Rows a second"], rows))),
    card("Throughput", { note: "Rows a second, by batch size, one run at a time.", actions: key() },
      speedPlot("Throughput by batch size", series, "rows_per_second", (value) => compact.format(value))));
}

/** A profile that the service added for single rows has its parent's name, and joins its line. */
function seriesName({ profile, shapes, batch_size: rows }, inputs) {
  const { name, batch_axis: batchAxis } = inputs.toSorted((a, b) => b.shape.length - a.shape.length)[0];
  const sizes = shapes[name].map((size, axis) => (axis === (batchAxis ?? 0) && size === rows ? -1 : size));
  return `${profile}: ${format.shape(sizes, sizes.map(() => "N"))}`;
}

export function precisionCard(candidates) {
  const rows = candidates.map((one) => [
    precisionName(one.precision), one.speedup ? `${format.number(one.speedup)}×` : "–", format.deviation(one.max_abs_error),
    one.engine_bytes ? format.bytes(one.engine_bytes) : "–", one.chosen ? badge("chosen", "good") : one.reason,
  ]);
  return card("Precisions", { note: "The fastest that verifies is kept." },
    table(["Precision", "Speed", "Largest error", "Engine size", "Outcome"], rows));
}

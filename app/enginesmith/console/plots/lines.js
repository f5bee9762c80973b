// Values over the last few minutes.

import { svg } from "../dom.js";
import { drawing, MARGIN, text, valueAxis } from "./frame.js";

const HEIGHT = 170;
const SPANS = [60, 120, 300];
export const HISTORY_SECONDS = SPANS.at(-1);

/** `series` are pairs of a colour's class and a field of the points. A null leaves a gap. */
export function linePlot(label, points, series, write) {
  const now = points.at(-1)?.time ?? 0;
  const span = SPANS.find((seconds) => now - (points[0]?.time ?? 0) <= seconds) ?? HISTORY_SECONDS;
  const highest = Math.max(0, ...points.flatMap((point) => series.map(([, field]) => point[field])));
  return drawing(label, HEIGHT, (width) => {
    const bottom = HEIGHT - MARGIN.bottom;
    const { y, grid } = valueAxis(highest, width, bottom, write);
    const x = (time) => width - MARGIN.right - ((now - time) / span) * (width - MARGIN.left - MARGIN.right);
    const lines = series.toReversed().map(([colour, field]) => {
      const steps = points.map((point, place) => {
        if (point[field] === null) return "";
        const at = `${x(point.time)},${y(point[field])}`;
        // A stroke of no length shows a lone reading as a dot.
        return (points[place - 1]?.[field] ?? null) === null ? `M${at}h0` : `L${at}`;
      });
      return svg(`path.line.${colour}`, { d: steps.join("") });
    });
    return [
      grid, lines,
      text(x(now - span), HEIGHT - 6, `${span / 60} min ago`, "start"),
      text(x(now), HEIGHT - 6, "now", "end"),
      !highest && text((MARGIN.left + width) / 2, bottom / 2 + 8, points.length ? "No requests at present" : "Measuring…"),
    ];
  });
}

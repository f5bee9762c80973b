// A value for each batch size, with a line for each profile and length.

import { svg } from "../dom.js";
import { drawing, MARGIN, text, valueAxis } from "./frame.js";

const HEIGHT = 170;
const INSET = 14;

/** `series` are pairs of a colour's class and timings, whose `field` is drawn. */
export function speedPlot(label, series, field, write) {
  const timings = series.flatMap(([, points]) => points);
  const sizes = [...new Set(timings.map(({ batch_size: size }) => size))].sort((a, b) => a - b);
  const describe = (point) => `Batch ${point.batch_size}: ${write(point[field])}`;
  return drawing(`${label}. ${series[0][1].map(describe).join(", ")}`, HEIGHT, (width) => {
    const bottom = HEIGHT - MARGIN.bottom;
    const { y, grid } = valueAxis(Math.max(...timings.map((point) => point[field])), width, bottom, write);
    const step = (width - MARGIN.left - MARGIN.right - 2 * INSET) / Math.max(sizes.length - 1, 1);
    const x = (size) => MARGIN.left + INSET + step * sizes.indexOf(size);
    const labelEvery = Math.ceil(30 / step);
    return [
      grid,
      series.map(([colour, points]) => [
        svg(`path.line.${colour}`, { d: `M${points.map((point) => `${x(point.batch_size)},${y(point[field])}`).join("L")}` }),
        points.map((point) =>
          svg(`circle.${colour}`, { cx: x(point.batch_size), cy: y(point[field]), r: 3.5 }, svg("title", describe(point)))),
      ]),
      sizes.map((size, place) => place % labelEvery === 0 && text(x(size), HEIGHT - 6, `${size}`)),
    ];
  });
}

// What all plots share: a drawing that fits its width, a value axis and a legend.

import { fill, h, svg } from "../dom.js";

export const MARGIN = { top: 10, right: 14, bottom: 24, left: 56 };

/** `draw(width)` works in pixels, so that text keeps its size in any window. */
export function drawing(label, height, draw) {
  const picture = svg("svg", { role: "img", "aria-label": label, height, width: "100%" });
  const element = h("div.plot", picture);
  new ResizeObserver(([{ contentRect }]) => contentRect.width && fill(picture, draw(contentRect.width))).observe(element);
  return element;
}

/** Grid lines from zero to a round number above `highest`, and the scale that goes with them. */
export function valueAxis(highest, width, bottom, write, leastStep = 0) {
  const rough = Math.max(highest / 4, leastStep) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const steps = Math.max(Math.ceil(highest / step), 1);
  const y = (value) => bottom - (value / (steps * step)) * (bottom - MARGIN.top);
  const grid = Array.from({ length: steps + 1 }, (_, line) => [
    svg("line.grid", { x1: MARGIN.left, x2: width - MARGIN.right, y1: y(line * step), y2: y(line * step) }),
    text(MARGIN.left - 8, y(line * step) + 4, line ? write(line * step) : "0", "end"),
  ]);
  return { y, grid };
}

export const text = (x, y, words, anchor = "middle") => svg("text", { x, y, "text-anchor": anchor }, words);

/** Pairs of a colour's class and its meaning. */
export const legend = (entries) => h("ul.legend", entries.map(([colour, words]) => h(`li.${colour}`, words)));

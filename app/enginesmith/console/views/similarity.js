// How alike the vectors of texts or pictures are.

import { h } from "../dom.js";
import { table } from "../widgets.js";

// With more vectors, each is compared with the first alone.
const MATRIX_VECTORS = 6;

/** `kind` is "Text" or "Picture", and `titles` has one for each vector. */
export function similarityOf(kind, vectors, titles) {
  const dot = (a, b) => a.reduce((sum, value, place) => sum + value * b[place], 0);
  const cosine = (a, b) => dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);
  const others = vectors.length <= MATRIX_VECTORS ? vectors : vectors.slice(0, 1);
  return [
    h("p.muted", `The cosine of each ${kind.toLowerCase()}'s vector with the others'. 1 is the same direction.`),
    h("div.similarity", table(["Index", kind, ...others.map((_, index) => `To ${index}`)],
      vectors.map((vector, index) => [index, h("p.prose", titles[index]), ...others.map((other) => cosine(vector, other).toFixed(3))]))),
  ];
}

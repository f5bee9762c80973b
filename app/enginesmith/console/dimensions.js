// The free dimensions of a model's inputs. Axes that share a name are one dimension.

/** Each is {label, places}, where a place is an input and its axis. */
export function freeDimensions(inputs, freeBatch = false) {
  const found = new Map();
  for (const input of inputs) {
    for (const [axis, size] of (input.shape ?? []).entries()) {
      if (size >= 0 && !(freeBatch && axis === 0)) continue;
      // Exporters write "?" or "-1" for an axis that has no name.
      const name = /\p{L}/u.test(input.dim_names[axis] ?? "") ? input.dim_names[axis] : null;
      const label = name ?? (size >= 0 ? "batch" : `${input.name}, axis ${axis}`);
      if (!found.has(label)) found.set(label, { label, places: [] });
      found.get(label).places.push({ input, axis });
    }
  }
  return [...found.values()];
}

/** The [min, opt, max] that a profile gives a dimension, if it gives one. */
export function spanOf(profile, { places: [{ input, axis }] }) {
  const range = Object.hasOwn(profile, input.name) && profile[input.name];
  return range && !range.values && Number.isInteger(range.min[axis]) ? [range.min[axis], range.opt[axis], range.max[axis]] : null;
}

// Reads masks in COCO's run-length form.

/** Returns the lengths of the runs. They go down each column in turn, and start outside the mask. */
function runsOf({ counts }) {
  const runs = [];
  let [number, weight] = [0, 1];
  for (const character of counts) {
    const bits = character.charCodeAt(0) - 48;
    number += (bits & 31) * weight;
    weight *= 32;
    if (bits & 32) continue;
    runs.push(number - (bits & 16 ? weight : 0) + (runs.length > 2 ? runs.at(-2) : 0));
    [number, weight] = [0, 1];
  }
  return runs;
}

export const areaOf = (mask) => runsOf(mask).reduce((sum, run, place) => sum + run * (place % 2), 0);

/** Returns an SVG path that covers the mask's pixels. */
export function pathOf(mask) {
  const [[height], strips] = [mask.size, []];
  let start = 0;
  runsOf(mask).forEach((run, place) => {
    const end = start + run;
    while (place % 2 && start < end) {
      const length = Math.min(end - start, height - (start % height));
      strips.push(`M${Math.floor(start / height)} ${start % height}h1v${length}h-1z`);
      start += length;
    }
    start = end;
  });
  return strips.join("");
}

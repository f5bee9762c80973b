// Turns readings of a model's cumulative counters into totals and rates.

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** One reading of /usage, with its versions added up. */
export function totals({ time, bucket_seconds: bounds, versions }) {
  const total = (pick) => sum(versions.map(pick));
  function tally(field) {
    const counts = new Map();
    for (const [key, count] of versions.flatMap((version) => Object.entries(version[field]))) {
      counts.set(key, (counts.get(key) ?? 0) + count);
    }
    return [...counts];
  }
  const [runs, failures] = [tally("runs").map(([size, count]) => [Number(size), count]), tally("failures")];
  return {
    time: Date.parse(time) / 1000,
    bounds, runs, failures,
    buckets: [...bounds, Infinity].map((_, bucket) => total(({ latency }) => latency.counts[bucket])),
    requests: total(({ requests }) => requests),
    failed: sum(failures.map(([, count]) => count)),
    meanBatch: sum(runs.map(([size, count]) => size * count)) / sum(runs.map(([, count]) => count)),
    latency: total(({ latency }) => latency.seconds),
    queue: total(({ queue }) => queue.seconds),
    compute: total(({ compute }) => compute.seconds),
  };
}

/** What happened between two readings. Null if the counters fell, as they do after a restart. */
export function between(before, after) {
  const gain = (name) => after[name] - before[name];
  if (gain("requests") < 0 || gain("failed") < 0 || gain("time") <= 0) return null;
  const mean = (name) => (gain("requests") ? gain(name) / gain("requests") : null);
  return {
    time: after.time,
    answered: gain("requests") / gain("time"),
    failed: gain("failed") / gain("time"),
    latency: mean("latency"),
    queue: mean("queue"),
    compute: mean("compute"),
  };
}

/** The upper bound of the bucket that holds this share of the requests. */
export function quantileBound({ buckets, bounds, requests }, share) {
  let seen = 0;
  return bounds[buckets.findIndex((count) => (seen += count) >= share * requests)] ?? Infinity;
}

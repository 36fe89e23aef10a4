// What is known of the server: its models, and how their counters moved while the page was open.

import { ask } from "./api.js";

export const SPAN_SECONDS = 60;
const INDEX_EVERY = 3;

function counters(entry, histogram) {
  const stats = entry.inference_stats;
  return {
    requests: stats.success.count,
    failures: stats.fail.count,
    total: stats.success.ns,
    executed: stats.queue.count,
    queue: stats.queue.ns,
    compute: stats.compute_input.ns + stats.compute_infer.ns + stats.compute_output.ns,
    rows: entry.inference_count,
    batches: entry.execution_count,
    ...histogram?.counts, // Under the keys 0, 1, 2 and so on.
  };
}

// In milliseconds. As in Prometheus, the requests of a bucket are taken to be spread evenly over it.
function percentile(counts, bounds, share) {
  const rank = share * counts[bounds.length];
  if (!(rank > 0)) return NaN;
  const index = bounds.findIndex((_, each) => counts[each] >= rank);
  if (index < 0) return bounds.at(-1) / 1e6;
  const [low, below] = index ? [bounds[index - 1], counts[index - 1]] : [0, 0];
  return (low + ((bounds[index] - low) * (rank - below)) / (counts[index] - below)) / 1e6;
}

function figures(change, seconds, bounds) {
  return {
    p50: percentile(change, bounds, 0.5),
    p90: percentile(change, bounds, 0.9),
    p99: percentile(change, bounds, 0.99),
    rate: change.requests / seconds,
    failures: change.failures / seconds,
    latency: change.total / change.requests / 1e6,
    queue: change.queue / change.executed / 1e6,
    compute: change.compute / change.executed / 1e6,
    batch: change.rows / change.batches,
  };
}

const combine = (a, b, sign) => Object.fromEntries(Object.keys(a).map((name) => [name, a[name] + sign * b[name]]));

function stateOf(row) {
  if (!row.state || row.reason === "unloaded") return "not loaded";
  // On demand, the server unloads a model that is not in use, and its next request loads it again.
  if (/^(idle for|evicted to make room)/.test(row.reason)) return "idle";
  return row.state === "UNAVAILABLE" ? "failed" : row.state.toLowerCase();
}

export class State {
  models = new Map();
  mayControl = true;
  #index = [];
  #samples = [];
  #polls = 0;
  #bounds = [];

  async refresh(everything = false) {
    const [{ model_stats: statistics }, latencies] = await Promise.all([ask("/models/stats"), ask("/ui/api/stats")]);
    const histograms = new Map(latencies.map((each) => [`${each.version} ${each.name}`, each]));
    this.#bounds = latencies[0]?.bounds_ns ?? this.#bounds;
    const byModel = new Map();
    for (const entry of statistics) {
      const counted = counters(entry, histograms.get(`${entry.version} ${entry.name}`));
      byModel.set(entry.name, (byModel.get(entry.name) ?? new Map()).set(entry.version, counted));
    }
    const time = performance.now() / 1000;
    this.#samples = [...this.#samples.filter((sample) => sample.time > time - SPAN_SECONDS - 2), { time, byModel }];
    // The index reads the repository, so it is asked for less often.
    if (this.mayControl && (this.#polls++ % INDEX_EVERY === 0 || everything)) {
      try {
        this.#index = await ask("/repository/index", "{}");
      } catch (error) {
        if (error.status !== 403) throw error;
        this.mayControl = false;
      }
    }
    this.#group(this.mayControl ? this.#index : statistics.map(({ name, version }) => ({ name, version, state: "READY" })));
  }

  #group(rows) {
    this.models = new Map();
    for (const row of rows) {
      const model = this.models.get(row.name) ?? { name: row.name, versions: [], serving: [] };
      const state = stateOf(row);
      model.versions.push({ version: row.version ?? "", state, reason: ["not loaded", "idle"].includes(state) ? "" : (row.reason ?? "") });
      if (state === "ready") model.serving.push(row.version);
      const order = ["ready", "loading", "failed", "unloading", "idle"];
      model.state = order.find((each) => model.versions.some((version) => version.state === each)) ?? state;
      this.models.set(row.name, model);
    }
  }

  // Counters since the server started. With no version, those of all versions together.
  totals(name, version = "", sample = this.#samples.at(-1)) {
    const chosen = [...(sample?.byModel.get(name) ?? [])].filter(([each]) => !version || each === version);
    return chosen.length ? chosen.map(([, each]) => each).reduce((a, b) => combine(a, b, 1)) : null;
  }

  #between(name, version, first, last) {
    const [a, b] = [first, last].map((sample) => this.totals(name, version, sample));
    const change = a && b && combine(b, a, -1);
    // Counters fall when the server restarts or a version goes.
    const rose = change && !Object.values(change).some((value) => value < 0);
    return rose ? figures(change, last.time - first.time, this.#bounds) : {};
  }

  // `age` is in seconds before the newest sample.
  series(name, version = "") {
    const samples = this.#samples;
    return samples.slice(1).map((sample, index) => ({
      age: samples.at(-1).time - sample.time,
      ...this.#between(name, version, samples[index], sample),
    }));
  }

  recent(name, version = "") {
    return this.#between(name, version, this.#samples.at(-4) ?? this.#samples[0], this.#samples.at(-1));
  }

  lastMinute(name, version = "") {
    return this.#between(name, version, this.#samples[0], this.#samples.at(-1));
  }

  // The last minute's means or, if nothing ran then, those since the server started.
  typical(name, version = "") {
    const lately = this.lastMinute(name, version);
    const totals = this.totals(name, version);
    return Number.isFinite(lately.latency) || !totals ? lately : figures(totals, NaN, this.#bounds);
  }
}

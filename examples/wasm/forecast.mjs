// Forecast from JavaScript with a WebAssembly file. It needs no package.
//
//   duet-export native ckpt.pt --for wasm
//   node forecast.mjs ckpt.wasm request.json
//
// The request has each channel's values, oldest first. A model with known values also needs each
// known column, and a model with a calendar needs "times" on the table's local clock. Those run
// through the history and then through the horizon.
//
// The default model takes a history as you have it: of any length, with null for an absent value.
// A channel with no value at all gets a forecast of nulls. Any other model needs its whole lookback.

import { readFileSync } from "node:fs";

const PAGE_BYTES = 65536;
const FLOAT_BYTES = 4;
// These are values of duet_status, in the header that was written beside the model.
const OK = 0;
const NO_READING = 5;

const [modelPath, requestPath] = process.argv.slice(2);
const request = JSON.parse(readFileSync(requestPath, "utf8"));
const module = await WebAssembly.compile(readFileSync(modelPath));
const duet = (await WebAssembly.instantiate(module)).exports;

// The file describes itself in a custom section.
const [section] = WebAssembly.Module.customSections(module, "duet_export");
const { model, table, levels } = JSON.parse(new TextDecoder().decode(section));
const { lookback, horizon, channels } = model;
const steps = lookback + horizon;
const features = table.known.length;
// The outputs are the forecast, the quantiles, any quantiles of totals, and the bounds.
const arrays = 1 + model.quantiles.length * (model.sums ? 2 : 1) + 2 * levels.length;

/** Add memory to the module's, and return its address. */
function allocate(bytes) {
  const earlierPages = duet.memory.grow(Math.ceil(bytes / PAGE_BYTES));
  return earlierPages * PAGE_BYTES;
}

const scratch = allocate(duet.duet_scratch_bytes());
const historyAt = allocate(FLOAT_BYTES * lookback * channels);
const knownAt = allocate(FLOAT_BYTES * steps * features);
const outputsAt = allocate(FLOAT_BYTES * arrays * horizon * channels);
// Adding memory ends all earlier views of it, so these come after the last allocation.
const history = new Float32Array(duet.memory.buffer, historyAt, lookback * channels);
const known = new Float32Array(duet.memory.buffer, knownAt, steps * features);
const forecast = new Float32Array(duet.memory.buffer, outputsAt, horizon * channels);

if (duet.duet_self_test(scratch) !== OK) throw new Error("the self-test failed");

/** Return the request's last `count` values of one name. A shorter list starts with nulls. */
function latest(name, count) {
  if (!Array.isArray(request[name])) throw new Error(`the request has no list of ${name}`);
  const values = request[name].slice(-count);
  return [...Array(count - values.length).fill(null), ...values];
}

table.channels.forEach((name, channel) => {
  latest(name, lookback).forEach((value, step) => {
    history[step * channels + channel] = value ?? NaN;
  });
});

// Whatever is not written below is absent.
known.fill(NaN);
table.known.forEach(({ name, kind, categories }, column) => {
  if (kind === "calendar") return;
  latest(name, steps).forEach((value, step) => {
    if (value === null) return;
    known[step * features + column] = kind === "category" ? categories.indexOf(value) : value;
  });
});
if (table.known.some(({ kind }) => kind === "calendar")) {
  latest("times", steps).forEach((time, step) => {
    if (time === null) return;
    const [year, month, day, hour = 0, minute = 0] = time.match(/\d+/g).map(Number);
    const row = knownAt + FLOAT_BYTES * step * features;
    if (duet.duet_calendar(year, month, day, hour, minute, row) !== OK) {
      throw new Error(`the model has no calendar for ${time}`);
    }
  });
}

const status = duet.duet_forecast(1, historyAt, knownAt, outputsAt, scratch);
if (status === NO_READING) {
  console.error("a channel has no value, so it has no forecast");
} else if (status !== OK) {
  throw new Error("a value that the model needs is absent, or names no category");
}

const answer = {};
table.channels.forEach((name, channel) => {
  answer[name] = Array.from({ length: horizon }, (_, step) => forecast[step * channels + channel]);
});
console.log(JSON.stringify(answer));

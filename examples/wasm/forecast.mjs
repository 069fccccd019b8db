// Forecast from JavaScript with a WebAssembly file. It needs no package.
//
//   duet-export native ckpt.pt --for wasm
//   node forecast.mjs ckpt.wasm request.json
//
// The request has the last `lookback` values of each channel and, for those rows and then the
// horizon's, each known column and the "times" on the table's local clock.

import { readFileSync } from "node:fs";

const [modelPath, requestPath] = process.argv.slice(2);
const module = await WebAssembly.compile(readFileSync(modelPath));
const duet = (await WebAssembly.instantiate(module)).exports;
const [section] = WebAssembly.Module.customSections(module, "duet_export");
const { model, table, levels } = JSON.parse(new TextDecoder().decode(section));
const { lookback, horizon, channels, quantiles, sums } = model;
const [steps, features] = [lookback + horizon, table.known.length];
const arrays = 1 + quantiles.length * (sums ? 2 : 1) + 2 * levels.length;

/** Add memory to the module's, and return its address. */
const allocate = (bytes) => 65536 * duet.memory.grow(Math.ceil(bytes / 65536));
const floats = (address, count) => new Float32Array(duet.memory.buffer, address, count);
const scratch = allocate(duet.duet_scratch_bytes());
const sizes = [lookback * channels, steps * features, arrays * horizon * channels];
const [history, known, outputs] = sizes.map((count) => allocate(4 * count));
if (duet.duet_self_test(scratch) !== 0) throw new Error("the self-test failed");

const request = JSON.parse(readFileSync(requestPath, "utf8"));
function latest(name, count) {
  if (!(request[name]?.length >= count)) throw new Error(`${name} needs ${count} values`);
  return request[name].slice(-count).map((value) => value ?? NaN);
}

table.channels.forEach((name, channel) =>
  latest(name, lookback).forEach((value, row) => (floats(history, sizes[0])[row * channels + channel] = value)),
);
table.known.forEach(({ name, kind, categories }, column) => {
  if (kind === "calendar") return;
  const code = (value) => (kind === "category" ? categories.indexOf(value) : value);
  latest(name, steps).forEach((value, row) => (floats(known, sizes[1])[row * features + column] = code(value)));
});
if (table.known.some(({ kind }) => kind === "calendar")) {
  latest("times", steps).forEach((time, row) => {
    const [year, month, day, hour = 0, minute = 0] = time.match(/\d+/g).map(Number);
    const status = duet.duet_calendar(year, month, day, hour, minute, known + 4 * row * features);
    if (status !== 0) throw new Error(`the model has no calendar for ${time}`);
  });
}

if (duet.duet_forecast(1, history, known, outputs, scratch) !== 0) {
  throw new Error("a value is not finite, or names no category");
}
const forecast = floats(outputs, horizon * channels);
const series = (channel) => Array.from({ length: horizon }, (_, step) => forecast[step * channels + channel]);
console.log(JSON.stringify(Object.fromEntries(table.channels.map((name, at) => [name, series(at)]))));

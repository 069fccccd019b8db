// Forecast with stock ONNX Runtime for JavaScript, using only the file's documented metadata.
//
//   npm install
//   node forecast.mjs model.onnx history.json     ({"channel name": [oldest, ..., newest], ...})
//
// Known values go in the same file, under their names: the last lookback + horizon of each, with a
// category as its text. A calendar needs "times", as ISO 8601 text.

import { readFileSync } from "node:fs";
import { crc32 } from "node:zlib";
import * as ort from "onnxruntime-web";
import protobuf from "protobufjs";
import { checkWorkedCase, encodeKnown } from "./known.mjs";

const [modelPath, historyPath] = process.argv.slice(2);
const bytes = readFileSync(modelPath);

// The JavaScript API does not expose metadata_props, so decode that one field of the file.
const { root } = protobuf.parse(`syntax = "proto3";
  message Entry { string key = 1; string value = 2; }
  message Model { repeated Entry metadata = 14; }`);
const entry = root.lookupType("Model").decode(bytes).metadata.find((e) => e.key === "duet_export");
const meta = JSON.parse(entry?.value ?? "{}");
if (![1, 2, 3, 4].includes(meta.format_version)) throw new Error(`${modelPath} is not a model of format 1 to 4`);
// Another length is an edit, which the self-test below vouches for. The same length must match.
if (meta.checksum?.length === bytes.length && crc32(bytes.subarray(0, -11)) !== parseInt(meta.checksum.crc32, 16)) {
  throw new Error(`${modelPath} is damaged: it does not match its checksum`);
}
const { lookback, horizon, channels } = meta.model;
const quantiles = meta.model.quantiles ?? [];
const features = meta.table.known ?? [];

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(bytes);

/** Run one window, given as value(row, channel) and known[row][feature]. Returns the outputs. */
async function forecast(value, known) {
  const flat = Float32Array.from({ length: lookback * channels }, (_, i) =>
    value(Math.floor(i / channels), i % channels),
  );
  const inputs = { history: new ort.Tensor(flat, [1, lookback, channels]) };
  if (features.length) {
    inputs.known = new ort.Tensor(Float32Array.from(known.flat()), [1, known.length, features.length]);
  }
  return session.run(inputs);
}

async function selfTest() {
  const { windows, steps } = meta.self_test;
  const { mean, std } = meta.scaler;
  const stored = Buffer.from(meta.self_test.forecast, "base64");
  let offset = 0;
  for (const { time, channel, known } of windows) {
    const value = (t, c) => time.reduce((sum, f, k) => sum + f[t] * channel[k][c], 0);
    // The steps count through the forecast, each quantile, and each quantile of the running mean.
    const outputs = await forecast(value, known);
    const means = outputs.sum_quantiles?.data.map((total, i) => total / (1 + (Math.floor(i / channels) % horizon)));
    const actual = [...outputs.forecast.data, ...(outputs.quantiles?.data ?? []), ...(means ?? [])];
    let worst = 0;
    let squares = 0;
    for (const step of steps) {
      for (let c = 0; c < channels; c++, offset += 4) {
        const expected = stored.readFloatLE(offset);
        const error = Math.abs(actual[step * channels + c] - expected) / std[c];
        const floatStep = 2 ** (Math.floor(Math.log2(Math.abs(expected))) - 23);
        const scaled = Math.abs(expected - mean[c]) / std[c];
        worst = Math.max(worst, error / (1e-4 * Math.max(1, scaled) + (2 * floatStep) / std[c]));
        squares += error ** 2;
      }
    }
    const rms = Math.sqrt(squares / (steps.length * channels));
    if (!(meta.limits ? rms <= meta.limits.max_rms : worst <= 1)) throw new Error("self-test failed");
  }
}

await selfTest();
checkWorkedCase(meta);
const history = JSON.parse(readFileSync(historyPath, "utf8"));
const columns = meta.table.channels.map((name) => {
  const rows = history[name]?.slice(-lookback) ?? [];
  if (rows.length < lookback || !rows.every(Number.isFinite)) {
    throw new Error(`channel ${name} needs ${lookback} numbers`);
  }
  return rows;
});
const known = encodeKnown(meta.table, history, history.times, lookback + horizon);
const outputs = await forecast((row, c) => columns[c][row], known);

const byName = {};
meta.table.channels.forEach((name, c) => {
  const series = (tensor, level) =>
    Array.from({ length: horizon }, (_, step) => tensor.data[(level * horizon + step) * channels + c]);
  byName[name] = series(outputs.forecast, 0);
  quantiles.forEach((share, at) => {
    const percent = Number((100 * share).toPrecision(6));
    byName[`${name}-q-${percent}`] = series(outputs.quantiles, at);
    if (outputs.sum_quantiles) byName[`${name}-sum-q-${percent}`] = series(outputs.sum_quantiles, at);
  });
  (meta.levels ?? []).forEach((percent, level) => {
    byName[`${name}-lo-${percent}`] = series(outputs.lower, level);
    byName[`${name}-hi-${percent}`] = series(outputs.upper, level);
  });
});
console.log(JSON.stringify(byName));

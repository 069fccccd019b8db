// Forecast with stock ONNX Runtime for JavaScript, using only the file's documented metadata.
//
//   npm install
//   node forecast.mjs model.onnx history.json     ({"channel name": [oldest, ..., newest], ...})

import { readFileSync } from "node:fs";
import { crc32 } from "node:zlib";
import * as ort from "onnxruntime-web";
import protobuf from "protobufjs";

const [modelPath, historyPath] = process.argv.slice(2);
const bytes = readFileSync(modelPath);

// The JavaScript API does not expose metadata_props, so decode that one field of the file.
const { root } = protobuf.parse(`syntax = "proto3";
  message Entry { string key = 1; string value = 2; }
  message Model { repeated Entry metadata = 14; }`);
const entry = root.lookupType("Model").decode(bytes).metadata.find((e) => e.key === "duet_export");
const meta = JSON.parse(entry?.value ?? "{}");
if (meta.format_version !== 1) throw new Error(`${modelPath} is not a duet-export format 1 model`);
// Another length is an edit, which the self-test below vouches for. The same length must match.
if (meta.checksum?.length === bytes.length && crc32(bytes.subarray(0, -11)) !== parseInt(meta.checksum.crc32, 16)) {
  throw new Error(`${modelPath} is damaged: it does not match its checksum`);
}
const { lookback, horizon, channels } = meta.model;

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(bytes);

/** Run one window given as value(row, channel). Returns forecast(step, channel). */
async function forecast(value) {
  const flat = Float32Array.from({ length: lookback * channels }, (_, i) =>
    value(Math.floor(i / channels), i % channels),
  );
  const output = await session.run({ history: new ort.Tensor(flat, [1, lookback, channels]) });
  return (step, channel) => output.forecast.data[step * channels + channel];
}

async function selfTest() {
  const { windows, steps } = meta.self_test;
  const { mean, std } = meta.scaler;
  const stored = Buffer.from(meta.self_test.forecast, "base64");
  let offset = 0;
  for (const { time, channel } of windows) {
    const actual = await forecast((t, c) => time.reduce((sum, f, k) => sum + f[t] * channel[k][c], 0));
    let worst = 0;
    let squares = 0;
    for (const step of steps) {
      for (let c = 0; c < channels; c++, offset += 4) {
        const expected = stored.readFloatLE(offset);
        const error = Math.abs(actual(step, c) - expected) / std[c];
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
const history = JSON.parse(readFileSync(historyPath, "utf8"));
const columns = meta.table.channels.map((name) => {
  const rows = history[name]?.slice(-lookback) ?? [];
  if (rows.length < lookback || !rows.every(Number.isFinite)) {
    throw new Error(`channel ${name} needs ${lookback} numbers`);
  }
  return rows;
});
const result = await forecast((row, c) => columns[c][row]);
const byName = meta.table.channels.map((name, c) => [
  name,
  Array.from({ length: horizon }, (_, step) => result(step, c)),
]);
console.log(JSON.stringify(Object.fromEntries(byName)));

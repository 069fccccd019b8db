// One window through PATH.wasm, and through PATH.onnx in onnxruntime-web. Run by native.py.

import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const path = process.argv[2];
const module = await WebAssembly.compile(readFileSync(`${path}.wasm`));
const duet = (await WebAssembly.instantiate(module)).exports;
const [section] = WebAssembly.Module.customSections(module, "duet_export");
const { lookback, horizon, channels } = JSON.parse(new TextDecoder().decode(section)).model;
const allocate = (bytes) => 65536 * duet.memory.grow(Math.ceil(bytes / 65536));
const sizes = [duet.duet_scratch_bytes(), 4 * lookback * channels, 4 * horizon * channels];
const [scratch, input, output] = sizes.map(allocate);
const history = Float32Array.from({ length: lookback * channels }, (_, at) => 50 + 10 * Math.sin(at * at));

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(`${path}.onnx`));
const calls = {
  "native us": () => {
    new Float32Array(duet.memory.buffer, input, history.length).set(history);
    duet.duet_forecast(1, input, 0, output, scratch);
    return new Float32Array(duet.memory.buffer, output, horizon * channels).slice();
  },
  "onnxruntime-web us": async () =>
    (await session.run({ history: new ort.Tensor(history, [1, lookback, channels]) })).forecast.data,
};

const [ours, theirs] = await Promise.all(Object.values(calls).map((call) => call()));
if (!ours.every((value, at) => Math.abs(value - theirs[at]) < 0.01)) throw new Error("the two differ");
const samples = Object.fromEntries(Object.keys(calls).map((name) => [name, []]));
for (let round = 0; round < 20; round++) {
  for (const [name, call] of Object.entries(calls)) {
    for (let run = 0; run < 250; run++) {
      const began = performance.now();
      await call();
      samples[name].push(1000 * (performance.now() - began));
    }
  }
}
const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];
console.log(JSON.stringify(Object.fromEntries(Object.entries(samples).map(([name, one]) => [name, median(one)]))));

// Times one window through STEM.wasm, and through STEM.onnx in onnxruntime-web. native.py runs it.

import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const PAGE_BYTES = 65536;
const FLOAT_BYTES = 4;
// The two take many short turns, so that any drift in the machine's speed hits both alike.
const TURNS = 20;
const CALLS_PER_TURN = 250;
// The forecasts must agree this well, on values near 50, or the timing would mean nothing.
const AGREEMENT = 0.01;

const stem = process.argv[2];
const module = await WebAssembly.compile(readFileSync(`${stem}.wasm`));
const duet = (await WebAssembly.instantiate(module)).exports;
const [section] = WebAssembly.Module.customSections(module, "duet_export");
const { model } = JSON.parse(new TextDecoder().decode(section));
const { lookback, horizon, channels } = model;
const arrays = 1 + model.quantiles.length * (model.sums ? 2 : 1);

/** Add memory to the module's, and return its address. */
function allocate(bytes) {
  const earlierPages = duet.memory.grow(Math.ceil(bytes / PAGE_BYTES));
  return earlierPages * PAGE_BYTES;
}

const scratch = allocate(duet.duet_scratch_bytes());
const input = allocate(FLOAT_BYTES * lookback * channels);
const output = allocate(FLOAT_BYTES * arrays * horizon * channels);
// The sine of a square is as good as noise.
const history = Float32Array.from(
  { length: lookback * channels },
  (_, at) => 50 + 10 * Math.sin(at * at),
);

function forecastInLibrary() {
  const noKnownValues = 0;
  new Float32Array(duet.memory.buffer, input, history.length).set(history);
  duet.duet_forecast(1, input, noKnownValues, output, scratch);
  return new Float32Array(duet.memory.buffer, output, horizon * channels).slice();
}

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(`${stem}.onnx`));

async function forecastInOnnxRuntime() {
  const outputs = await session.run({ history: new ort.Tensor(history, [1, lookback, channels]) });
  return outputs.forecast.data;
}

const expected = await forecastInOnnxRuntime();
if (!forecastInLibrary().every((value, at) => Math.abs(value - expected[at]) < AGREEMENT)) {
  throw new Error("the two forecasts differ");
}

const contenders = [
  { name: "native us", call: forecastInLibrary, microseconds: [] },
  { name: "onnxruntime-web us", call: forecastInOnnxRuntime, microseconds: [] },
];
for (let turn = 0; turn < TURNS; turn++) {
  for (const { call, microseconds } of contenders) {
    for (let count = 0; count < CALLS_PER_TURN; count++) {
      const began = performance.now();
      await call();
      microseconds.push(1000 * (performance.now() - began));
    }
  }
}

const medians = {};
for (const { name, microseconds } of contenders) {
  microseconds.sort((first, second) => first - second);
  medians[name] = microseconds[Math.floor(microseconds.length / 2)];
}
console.log(JSON.stringify(medians));

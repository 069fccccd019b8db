// Forecast with stock ONNX Runtime for JavaScript, using only the file's documented metadata.
//
//   npm install
//   node forecast.mjs model.onnx history.json     ({"channel name": [oldest, ..., newest], ...})
//
// A model that reads raw windows takes a history of any length, with null for an absent reading.
// Known values go in the same file, under their names: those of the history's rows and then of the
// horizon's, with a category as its text. A calendar needs "times", as ISO 8601 text.

import { readFileSync } from "node:fs";
import { crc32 } from "node:zlib";
import * as ort from "onnxruntime-web";
import protobuf from "protobufjs";
import { checkWorkedCase, encodeKnown } from "./known.mjs";

const NEWEST_FORMAT = 5;
// The file ends in the checksum's eight digits and the JSON's `"}}`, which the checksum leaves out.
const UNCHECKED_BYTES = 11;
// An fp32 forecast may be off by this much in scaled units, plus two steps of float32.
const TOLERANCE = 1e-4;
const FLOAT32_FRACTION_BITS = 23;

/** Decode the file's metadata, which the JavaScript API does not expose, and check the file. */
function readMetadata(bytes, path) {
  const { root } = protobuf.parse(`syntax = "proto3";
    message Entry { string key = 1; string value = 2; }
    message Model { repeated Entry metadata = 14; }`);
  const entries = root.lookupType("Model").decode(bytes).metadata;
  const meta = JSON.parse(entries.find(({ key }) => key === "duet_export")?.value ?? "{}");
  if (!(meta.format_version <= NEWEST_FORMAT)) {
    throw new Error(`${path} is not a model of format 1 to ${NEWEST_FORMAT}`);
  }
  // A file of another length was edited, and the self-test vouches for it instead.
  if (meta.checksum?.length === bytes.length) {
    const checksum = crc32(bytes.subarray(0, -UNCHECKED_BYTES));
    if (checksum !== parseInt(meta.checksum.crc32, 16)) {
      throw new Error(`${path} is damaged: it does not match its checksum`);
    }
  }
  return meta;
}

const [modelPath, historyPath] = process.argv.slice(2);
const bytes = readFileSync(modelPath);
const meta = readMetadata(bytes, modelPath);
const { lookback, horizon, channels } = meta.model;
// Models differ in their quantiles, so each one's place must come from here.
const quantiles = meta.model.quantiles ?? [];
const features = meta.table.known ?? [];
const readsRawWindows = meta.model.head === "seasonal" && Boolean(meta.model.head_config?.window);

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(bytes);

/** Run one window, given as history[row][channel] and known[row][feature]. Returns the outputs. */
async function forecast(history, known) {
  const tensor = (rows) =>
    new ort.Tensor(Float32Array.from(rows.flat()), [1, rows.length, rows[0].length]);
  const inputs = { history: tensor(history) };
  if (features.length) inputs.known = tensor(known);
  return session.run(inputs);
}

/** Build a history, [lookback][channels], from a function of the row and the channel. */
function historyOf(value) {
  return Array.from({ length: lookback }, (_, row) =>
    Array.from({ length: channels }, (_, channel) => value(row, channel)),
  );
}

/** Lay the forecast, each quantile and each quantile of the running mean one after another. */
function stacked(outputs) {
  const stepsSummed = (index) => 1 + (Math.floor(index / channels) % horizon);
  const means = outputs.sum_quantiles?.data.map((total, index) => total / stepsSummed(index));
  return [...outputs.forecast.data, ...(outputs.quantiles?.data ?? []), ...(means ?? [])];
}

/** Return a value's error in scaled units, and the error that fp32 is allowed there. */
function judge(actual, expected, channel) {
  // A channel with no reading must be NaN on both sides.
  if (Number.isNaN(expected) && Number.isNaN(actual)) return { error: 0, allowed: TOLERANCE };
  const std = meta.scaler.std[channel];
  const size = Math.abs(expected - meta.scaler.mean[channel]) / std;
  const floatStep = 2 ** (Math.floor(Math.log2(Math.abs(expected))) - FLOAT32_FRACTION_BITS);
  return {
    error: Math.abs(actual - expected) / std,
    allowed: TOLERANCE * Math.max(1, size) + (2 * floatStep) / std,
  };
}

async function selfTest() {
  const { windows, steps } = meta.self_test;
  const stored = Buffer.from(meta.self_test.forecast, "base64");
  let offset = 0;
  for (const window of windows) {
    const history = historyOf((row, channel) =>
      window.time.reduce((sum, factor, k) => sum + factor[row] * window.channel[k][channel], 0),
    );
    for (const [row, channel] of window.absent ?? []) history[row][channel] = NaN;
    const actual = stacked(await forecast(history, window.known));

    const verdicts = [];
    for (const step of steps) {
      for (let channel = 0; channel < channels; channel++) {
        verdicts.push(judge(actual[step * channels + channel], stored.readFloatLE(offset), channel));
        offset += Float32Array.BYTES_PER_ELEMENT;
      }
    }
    // An fp16 or int8 file is held to its own limit, on each window's root mean square error.
    const squares = verdicts.reduce((sum, { error }) => sum + error ** 2, 0);
    const passes = meta.limits
      ? Math.sqrt(squares / verdicts.length) <= meta.limits.max_rms
      : verdicts.every(({ error, allowed }) => error <= allowed);
    if (!passes) throw new Error("self-test failed");
  }
}

/** Return a channel's last `lookback` readings, with NaN for any that is absent. */
function lastReadings(given, name) {
  if (!Array.isArray(given[name])) throw new Error(`channel ${name} is missing`);
  const readings = given[name].slice(-lookback).map((value) => value ?? NaN);
  const padded = [...Array(lookback - readings.length).fill(NaN), ...readings];
  const isValid = (value) => Number.isFinite(value) || (readsRawWindows && Number.isNaN(value));
  if (!padded.every(isValid)) throw new Error(`channel ${name} needs ${lookback} numbers`);
  return padded;
}

/** Return the known values of the history's rows and of the horizon, after NaN for absent rows. */
function knownRows(given) {
  const longest = Math.max(...meta.table.channels.map((name) => given[name].length));
  const rows = Math.min(longest, lookback);
  const mayBeAbsent = readsRawWindows ? rows : 0;
  const absent = Array(lookback - rows).fill(features.map(() => NaN));
  return [...absent, ...encodeKnown(meta.table, given, given.times, rows + horizon, mayBeAbsent)];
}

/** Name each series of the outputs as `duet-export predict` names its column. */
function byName(outputs) {
  const named = {};
  meta.table.channels.forEach((name, channel) => {
    const series = (tensor, place) =>
      Array.from({ length: horizon }, (_, step) => {
        return tensor.data[(place * horizon + step) * channels + channel];
      });
    named[name] = series(outputs.forecast, 0);
    quantiles.forEach((quantile, place) => {
      const percent = Number((100 * quantile).toPrecision(6));
      named[`${name}-q-${percent}`] = series(outputs.quantiles, place);
      if (outputs.sum_quantiles) {
        named[`${name}-sum-q-${percent}`] = series(outputs.sum_quantiles, place);
      }
    });
    (meta.levels ?? []).forEach((percent, place) => {
      named[`${name}-lo-${percent}`] = series(outputs.lower, place);
      named[`${name}-hi-${percent}`] = series(outputs.upper, place);
    });
  });
  return named;
}

await selfTest();
checkWorkedCase(meta);
const given = JSON.parse(readFileSync(historyPath, "utf8"));
const columns = meta.table.channels.map((name) => lastReadings(given, name));
const outputs = await forecast(
  historyOf((row, channel) => columns[channel][row]),
  knownRows(given),
);
// JSON has no NaN, so a channel with no reading is printed as nulls.
console.log(JSON.stringify(byName(outputs)));

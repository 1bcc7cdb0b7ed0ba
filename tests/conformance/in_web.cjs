// Runs the requested files in onnxruntime-web's WebAssembly. The reply has each file's outputs, or its error.
const fs = require("fs");
const path = require("path");

const [packages, request, reply] = process.argv.slice(2);
const ort = require(require.resolve("onnxruntime-web", { paths: [path.resolve(packages)] }));
ort.env.wasm.numThreads = 1;

function tensor({ type, dims, data }) {
  return new ort.Tensor(type, type === "int64" ? BigInt64Array.from(data, BigInt) : Float32Array.from(data), dims);
}

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
}

async function outputsOf(file, feeds) {
  try {
    const session = await ort.InferenceSession.create(fs.readFileSync(file), { executionProviders: ["wasm"] });
    return mapValues(await session.run(mapValues(feeds, tensor)), (y) => Array.from(y.data, Number));
  } catch (error) {
    return String(error);
  }
}

async function main() {
  const results = [];
  for (const [file, feeds] of JSON.parse(fs.readFileSync(request))) results.push(await outputsOf(file, feeds));
  fs.writeFileSync(reply, JSON.stringify(results));
}

main();

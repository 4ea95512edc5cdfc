// Runs a file from `facetrain export --nms` with onnxruntime-web. The graph normalizes, decodes and suppresses.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const MAX_INPUT_SIZE = 1280; // a larger image is downscaled
const ROW_LENGTH = 15; // box, score and five landmarks

/** Return `detectFaces(source, width, height)`, which takes anything that a canvas can draw. */
export async function loadDetector(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} is missing; create it with: facetrain export --nms --output ${url}`);
  const graph = await response.bytes();
  const session = await ort.InferenceSession.create(graph);
  if (!session.outputNames.includes("detections")) throw new Error(`${url} was exported without --nms`);
  const [strideText, padding] = readMetadata(graph, ["stride", "padding"]);
  const stride = Number(strideText);
  const [, staticHeight, staticWidth] = session.inputMetadata[0].shape.map((axis) => Number(axis) || undefined);
  const context = new OffscreenCanvas(1, 1).getContext("2d", { alpha: false, willReadFrequently: true });

  return async function detectFaces(source, width, height) {
    const scale = Math.min(1, (staticWidth ?? MAX_INPUT_SIZE) / width, (staticHeight ?? MAX_INPUT_SIZE) / height);
    const padSize = (size) => Math.ceil(Math.max(1, Math.round(size * scale)) / stride) * stride;
    context.canvas.width = staticWidth ?? padSize(width); // resizing clears the canvas to black
    context.canvas.height = staticHeight ?? padSize(height);
    context.imageSmoothingQuality = "high";
    context.drawImage(source, 0, 0, width * scale, height * scale);
    if (padding === "symmetric") mirrorImage(context, ...[width, height].map((size) => Math.floor(size * scale) || 1));
    const { detections } = await session.run({ images: readRgbTensor(context) });

    const faces = [];
    for (let offset = 0; offset < detections.data.length; offset += ROW_LENGTH) {
      const score = detections.data[offset + 4];
      const row = Array.from(detections.data.subarray(offset, offset + ROW_LENGTH), (value) => value / scale);
      const landmarks = row.slice(5).some(Boolean) ? [5, 7, 9, 11, 13].map((i) => row.slice(i, i + 2)) : [];
      if (score > 0) faces.push({ box: row.slice(0, 4), score, landmarks });
    }
    return faces;
  };
}

/** Fill the canvas beyond `width` and `height` with reflections of the image. Each one doubles the filled extent. */
function mirrorImage(context, width, height) {
  const { canvas } = context;
  for (let x = width; x < canvas.width; x *= 2) {
    context.setTransform(-1, 0, 0, 1, 2 * x, 0);
    context.drawImage(canvas, 0, 0, x, height, 0, 0, x, height);
  }
  for (let y = height; y < canvas.height; y *= 2) {
    context.setTransform(1, 0, 0, -1, 0, 2 * y);
    context.drawImage(canvas, 0, 0, canvas.width, y, 0, 0, canvas.width, y);
  }
  context.resetTransform();
}

function readRgbTensor(context) {
  const { data: rgba, width, height } = context.getImageData(0, 0, context.canvas.width, context.canvas.height);
  const rgb = new Uint8Array(width * height * 3);
  for (let source = 0, target = 0; source < rgba.length; source += 4, target += 3) {
    rgb[target] = rgba[source];
    rgb[target + 1] = rgba[source + 1];
    rgb[target + 2] = rgba[source + 2];
  }
  return new ort.Tensor("uint8", rgb, [1, height, width, 3]);
}

/** onnxruntime-web does not expose a file's metadata, so match its protobuf entry: each string follows its length. */
function readMetadata(graph, keys) {
  const text = new TextDecoder("latin1").decode(graph);
  return keys.map((key) => {
    const header = `\n${String.fromCharCode(key.length)}${key}\x12`;
    const index = text.lastIndexOf(header);
    const start = index + header.length + 1;
    return index < 0 ? undefined : text.slice(start, start + graph[start - 1]);
  });
}

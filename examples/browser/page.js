import { loadDetector } from "./detector.js";

const [controls, photoInput, cameraButton, statusLine, canvas, jsonOutput] = [
  "controls", "photo", "camera", "status", "view", "detections",
].map((id) => document.getElementById(id));
let detectFaces;
let cameraStream;

async function showFaces(bitmap) {
  const startTime = performance.now();
  const faces = await detectFaces(bitmap, bitmap.width, bitmap.height);
  statusLine.textContent = `Faces: ${faces.length}, in ${(performance.now() - startTime).toFixed(1)} ms`;
  jsonOutput.textContent = JSON.stringify(faces, null, 1);

  [canvas.width, canvas.height] = [bitmap.width, bitmap.height];
  const context = canvas.getContext("2d");
  const lineWidth = Math.max(2, canvas.width / 400);
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  Object.assign(context, { lineWidth, strokeStyle: "#0e5", fillStyle: "#f40" });
  for (const { box: [left, top, right, bottom], landmarks } of faces) {
    context.strokeRect(left, top, right - left, bottom - top);
    for (const [x, y] of landmarks) context.fillRect(x - lineWidth / 2, y - lineWidth / 2, lineWidth, lineWidth);
  }
}

async function runCamera() {
  if (!navigator.mediaDevices) throw new Error("the camera needs a page on https or on localhost");
  cameraButton.disabled = true;
  const stream = await navigator.mediaDevices.getUserMedia({ video: true }).finally(() => {
    cameraButton.disabled = false;
  });
  cameraStream = stream;
  cameraButton.textContent = "Stop the camera";
  const video = Object.assign(document.createElement("video"), { srcObject: stream, muted: true, playsInline: true });
  await video.play();
  while (stream.active) {
    await showFaces(await createImageBitmap(video)); // the newest frame, so late frames are dropped
    await new Promise(requestAnimationFrame);
  }
}

function stopCamera() {
  cameraStream?.getTracks().forEach((track) => track.stop());
  cameraButton.textContent = "Start the camera";
}

function showError(error) {
  stopCamera();
  statusLine.textContent = `Error: ${error.message ?? error}`;
}

photoInput.addEventListener("change", () => {
  stopCamera();
  if (photoInput.files.length) createImageBitmap(photoInput.files[0]).then(showFaces).catch(showError);
});
cameraButton.addEventListener("click", () => (cameraStream?.active ? stopCamera() : runCamera().catch(showError)));

try {
  detectFaces = await loadDetector("model.onnx");
  controls.disabled = false;
  statusLine.textContent = "Choose a photo, or start the camera.";
} catch (error) {
  showError(error);
}

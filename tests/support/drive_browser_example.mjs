// Usage: node drive_browser_example.mjs URL CHROMIUM CAMERA_MJPEG IMAGE...
// Selects each image on the page, then starts a simulated camera. Prints the results and every request as JSON.
import { createRequire } from "node:module";

const { chromium } = createRequire(new URL("../../examples/browser/", import.meta.url))("playwright-core");
const [url, executablePath, cameraPath, ...imagePaths] = process.argv.slice(2);
const args = [
  "--use-fake-ui-for-media-stream",
  "--use-fake-device-for-media-stream",
  `--use-file-for-fake-video-capture=${cameraPath}`,
];
await using browser = await chromium.launch({ executablePath, args });
const page = await browser.newPage();
const requests = [];
page.on("request", (request) => requests.push([request.method(), request.url()]));
await page.goto(url);

const statusLine = page.locator("#status");
await statusLine.filter({ hasNotText: "Loading" }).waitFor();

async function readResult(action) {
  await statusLine.evaluate((element) => (element.textContent = ""));
  await action();
  await statusLine.filter({ hasText: /Faces|Error/ }).waitFor();
  const [status, json] = await page.locator("#status, #detections").allTextContents();
  return { status, faces: JSON.parse(json || "null") };
}

const loadStatus = await statusLine.textContent();
const photos = [];
for (const path of imagePaths) photos.push(await readResult(() => page.setInputFiles("#photo", path)));
const camera = await readResult(() => page.click("#camera"));
console.log(JSON.stringify({ loadStatus, photos, camera, requests }));

// Loads the images of the current frame: the embedded crop first, and then the full frames if the report has them.

const MISSING_FRAMES_MESSAGE =
  "This frame’s images are missing from the directory report-frames beside the page, so only crops are shown.";

/**
 * - requestKey: identifies the frame and crop that were last requested.
 * - bounds: the box within which the view can move.
 * - box: the box that the images in `bySource` cover. It is smaller than `bounds` while full frames load.
 * - bySource: the loaded images by source ID.
 */
const images = { requestKey: null, bounds: null, box: null, bySource: new Map() };

function loadImage(url) {
  return new Promise((resolve, reject) => {
    const image = new Image();
    Object.assign(image, { onload: () => resolve(image), onerror: reject, src: url });
  });
}

async function loadSources(frame, getUrl) {
  const loadSource = async (source) => [source.id, await loadImage(getUrl(getImageData(frame, source)))];
  return new Map(await Promise.all(getSources(frame).map(loadSource)));
}

async function updateImages() {
  const requestKey = JSON.stringify([view.scene, view.gain, view.region]);
  if (requestKey === images.requestKey) return;
  const { region } = view;
  const frame = getFrame(view);
  const bounds = summary.fullFrames ? [0, 0, ...getScene(view.scene).size] : region;
  Object.assign(images, { requestKey, bounds, bySource: new Map() });
  getElement("pictures").ariaBusy = "true";

  const crops = await loadSources(frame, (image) => image.crops[frame.boxes.indexOf(region)]);
  if (requestKey !== images.requestKey) return;
  Object.assign(images, { box: region, bySource: crops });
  if (summary.fullFrames) {
    renderView();
    const fullFrames = await loadSources(frame, (image) => image.fullFrameUrl).catch(() => null);
    if (requestKey !== images.requestKey) return;
    Object.assign(images, fullFrames ? { box: bounds, bySource: fullFrames } : { box: region, bounds: region });
    getElement("status").textContent = fullFrames ? "" : MISSING_FRAMES_MESSAGE;
  }
  renderView();
  getElement("pictures").ariaBusy = "false";
}

const initImages = () => addViewListener(updateImages);

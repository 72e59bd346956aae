// A pane draws the view at a whole number of device pixels per frame pixel, and pans it by pointer and keyboard.

const KEY_STEP = 32; // CSS pixels per arrow key
const SHIFT_KEY_FACTOR = 4;
const MAX_CANVAS_OVERHANG = 20; // device pixels by which a canvas may exceed its pane
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOM_STEPS = { "+": 1, "=": 1, "-": -1 };

/** Return the [width, height] of `pane` in device pixels. */
function getDeviceSize(pane) {
  const { width, height } = pane.getBoundingClientRect();
  return [width, height].map((length) => Math.max(Math.ceil(length * devicePixelRatio), 1));
}

/** Round `length` in device pixels up to a whole number of CSS pixels. Layout would stretch a canvas of any other size. */
function alignToCssPixels(length) {
  for (let candidate = length; candidate < length + MAX_CANVAS_OVERHANG; candidate++) {
    const cssLength = candidate / devicePixelRatio;
    if (Math.abs(cssLength - Math.round(cssLength)) < 1e-3) return candidate;
  }
  return length;
}

/** Return the [x, y] nearest to the view's center at which the image fills as much of `pane` as possible. */
function getPaneCenter(pane) {
  return getDeviceSize(pane).map((length, axis) => {
    const start = images.bounds[axis];
    const extent = images.bounds[axis + 2];
    const radius = Math.min(length / view.zoom, extent) / 2;
    return clamp([view.x, view.y][axis], start + radius, start + extent - radius);
  });
}

/** Return the box of the frame that `pane` shows, with a width and height of at most `maxSize`. */
function getVisibleBox(pane, maxSize = Infinity) {
  const center = getPaneCenter(pane);
  const size = getDeviceSize(pane).map((length, axis) => {
    return clamp(Math.floor(length / view.zoom), 1, Math.min(images.bounds[axis + 2], maxSize));
  });
  return [...size.map((length, axis) => Math.round(center[axis] - length / 2)), ...size];
}

/** Draw the source `sourceId`, or its difference from the ground truth, on a `canvas` that fills its pane. */
function drawSource(canvas, sourceId) {
  const pane = canvas.parentNode;
  const [width, height] = getDeviceSize(pane);
  const image = images.bySource.get(sourceId);
  const showsErrors = view.errors && sourceId !== "truth";
  Object.assign(canvas, { width: alignToCssPixels(width), height: alignToCssPixels(height) }); // also clears it
  canvas.classList.toggle("errors", showsErrors);
  for (const dimension of ["width", "height"]) canvas.style[dimension] = `${canvas[dimension] / devicePixelRatio}px`;
  if (!image) return;

  const { zoom } = view;
  const [x, y] = getPaneCenter(pane);
  const left = Math.round(width / 2 - (x - images.box[0]) * zoom);
  const top = Math.round(height / 2 - (y - images.box[1]) * zoom);
  // Only the visible part is drawn, because browsers lose precision when they enlarge a whole frame.
  const [column, row] = [left, top].map((offset) => Math.max(Math.floor(-offset / zoom), 0));
  const columnCount = clamp(image.width - column, 0, Math.ceil(width / zoom) + 1);
  const rowCount = clamp(image.height - row, 0, Math.ceil(height / zoom) + 1);
  const context = canvas.getContext("2d");
  const drawVisiblePart = (layer) => context.drawImage(
    layer, column, row, columnCount, rowCount, left + column * zoom, top + row * zoom, columnCount * zoom, rowCount * zoom);
  context.imageSmoothingEnabled = false;
  drawVisiblePart(image);
  if (showsErrors) {
    context.globalCompositeOperation = "difference";
    drawVisiblePart(images.bySource.get("truth"));
  }
}

/** Pan by CSS pixels. The smallest pane sets the limits, so that every pane can reach every edge. */
function panView(deltaX, deltaY) {
  const [x, y] = getPaneCenter(document.querySelector("#panels .pane"));
  const scale = devicePixelRatio / view.zoom;
  updateView({ x: x + deltaX * scale, y: y + deltaY * scale });
}

function handlePaneKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const step = KEY_STEP * (event.shiftKey ? SHIFT_KEY_FACTOR : 1);
  if (event.key in ARROW_DIRECTIONS) panView(...ARROW_DIRECTIONS[event.key].map((sign) => sign * step));
  else if (event.key in ZOOM_STEPS) updateView({ zoom: view.zoom + ZOOM_STEPS[event.key] });
  else return;
  event.preventDefault();
}

function initPane(pane, label, ...canvases) {
  pane.classList.add("pane");
  pane.prepend(...canvases);
  Object.assign(pane, { tabIndex: 0, role: "application", onkeydown: handlePaneKey });
  pane.ariaLabel = `${label}. Arrow keys pan; plus and minus zoom.`;
  addDragListener(pane, (event, previous) => panView(previous.clientX - event.clientX, previous.clientY - event.clientY));
  return pane;
}

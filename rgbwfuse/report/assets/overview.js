// The position of the wipe in its frame, and the --region option that reproduces it.

const MAX_OVERVIEW_HEIGHT = 320; // CSS pixels; keeps a portrait frame beside the wipe

function positionBox(element, [x, y, width, height]) {
  const [frameWidth, frameHeight] = getScene(view.scene).size;
  Object.assign(element.style, {
    left: formatPercent(x / frameWidth),
    top: formatPercent(y / frameHeight),
    width: formatPercent(width / frameWidth),
    height: formatPercent(height / frameHeight),
  });
}

const quoteForShell = (text) => (/^[\p{L}\p{N}_.,:+-]+$/u.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** A scene name without a gain means the scene's highest gain. */
function formatRegionOption(box) {
  const frameName = view.gain === getGains(view.scene).at(-1) ? view.scene : `${view.scene}_${view.gain}db`;
  return `--region ${quoteForShell(`${frameName}:${box}`)}`;
}

function createCropButton(box) {
  const button = createElement("button", { type: "button", ariaLabel: `Region at x ${box[0]}, y ${box[1]}` });
  button.onpointerdown = (event) => event.stopPropagation();
  button.onclick = (event) => {
    event.stopPropagation();
    navigateToView(getRegionChanges(box));
  };
  positionBox(button, box);
  return button;
}

function drawOverview() {
  const { overview, size: [width, height] } = getScene(view.scene);
  getElement("overview").src = overview;
  getElement("overview").style.aspectRatio = `${width} / ${height}`;
  getElement("map").style.maxWidth = `${MAX_OVERVIEW_HEIGHT * width / height}px`;
  getElement("marks").replaceChildren(...getFrame(view).boxes.map(createCropButton));
}

function centerOnPointer(event) {
  const [fractionX, fractionY] = getRelativePosition(getElement("map"), event);
  const [width, height] = getScene(view.scene).size;
  if (images.bounds !== view.region) updateView({ x: fractionX * width, y: fractionY * height });
}

function initOverview() {
  document.body.classList.toggle("full-frames", summary.fullFrames);
  getElement("about-crops").hidden = summary.fullFrames;
  getElement("about-frames").hidden = !summary.fullFrames;
  getElement("region-limit").textContent =
    `A region is at most ${summary.maxRegionSize} pixels wide and high, so this is the center of the wipe.`;
  getElement("option").onfocus = () => getElement("option").select();
  getElement("map").onclick = centerOnPointer;
  addDragListener(getElement("map"), centerOnPointer);
  let drawnFrame = null;
  addViewListener(() => {
    if (drawnFrame !== getFrame(view)) drawOverview();
    drawnFrame = getFrame(view);
    const visibleBox = getVisibleBox(getElement("wipe"));
    const regionBox = getVisibleBox(getElement("wipe"), summary.maxRegionSize);
    positionBox(getElement("in-view"), visibleBox);
    getElement("option").value = formatRegionOption(regionBox);
    getElement("region-limit").hidden = String(regionBox) === String(visibleBox);
  });
}

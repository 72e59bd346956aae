// The image toolbar, the wipe, and a panel for each source.

function initToolbar() {
  const [scene, gain, region, zoom, errors] = ["scene", "gain", "region", "zoom", "errors"].map(getElement);
  scene.onchange = () => navigateToView(getFrameChanges(scene.value, view.gain));
  gain.onchange = () => navigateToView(getFrameChanges(view.scene, getGains(view.scene)[gain.selectedIndex]));
  region.onchange = () => navigateToView(getRegionChanges(region.value));
  zoom.oninput = () => updateView({ zoom: zoom.value });
  errors.onchange = () => updateView({ errors: errors.checked });
  trackSize(getElement("toolbar"), "height", getElement("pictures"), "--toolbar-height");
  addViewListener(() => {
    const gains = getGains(view.scene);
    fillSelect(scene, summary.scenes.map((name) => [name, name]), view.scene);
    fillSelect(gain, gains.map((value) => [value, formatGain(value)]), view.gain);
    fillSelect(region, getFrame(view).boxes.map((box) => [box, `x ${box[0]}, y ${box[1]}`]), view.region);
    zoom.value = view.zoom;
    errors.checked = view.errors;
    getElement("gain-control").hidden = gains.at(-1) === null;
    getElement("zoom-value").value = `${view.zoom}×`;
    getElement("scale").hidden = !view.errors;
  });
}

/** Return a prefix such as "2. ", which distinguishes long team names where a narrow control truncates them. */
function formatRankPrefix({ team }) {
  const rank = isRanking && summary.leaderboard.rows.find((row) => row.team === team)?.rank;
  return rank ? `${rank}. ` : "";
}

const formatOptionLabel = (source) => formatRankPrefix(source) + source.label;

function initWipe() {
  const canvases = { left: createElement("canvas"), right: createElement("canvas", { className: "right" }) };
  const wipe = initPane(getElement("wipe"), "Wipe", canvases.left, canvases.right);
  const slider = getElement("slider");
  slider.oninput = () => updateView({ wipe: slider.value });
  addDragListener(getElement("line"), (event) => updateView({ wipe: 100 * getRelativePosition(wipe, event)[0] }));
  for (const side of Object.keys(canvases)) getElement(side).onchange = () => updateView({ [side]: getElement(side).value });
  addViewListener(() => {
    const options = getSources(getFrame(view)).map((source) => [source.id, formatOptionLabel(source)]);
    for (const [side, canvas] of Object.entries(canvases)) {
      fillSelect(getElement(side), options, view[side]);
      drawSource(canvas, view[side]);
    }
    wipe.style.setProperty("--wipe-fraction", view.wipe / 100);
    slider.value = view.wipe;
  });
}

function formatScoreCaption(team) {
  const { rows, columns } = summary.frames;
  const scores = rows.find((row) => matchesFrameRow(row, { ...view, team }));
  const formatScore = (metric) => `${metric}\u00a0${formatValue(columns.find(({ name }) => name === metric), scores[metric])}`;
  const psnr = `${formatScore("PSNR")}\u00a0dB`;
  return summary.rankingMetric === "PSNR" ? psnr : `${psnr} · ${formatScore(summary.rankingMetric)}`;
}

/** Panels are created once, so that they keep the keyboard focus when the frame changes. */
function initPanels() {
  const panels = sources.map((source) => {
    const canvas = createElement("canvas");
    const scores = createElement("span");
    const title = createElement("strong", {}, formatRankPrefix(source), isolateText(source.label));
    const pane = initPane(createElement("div"), source.label, canvas);
    const figure = createElement("figure", { className: "card" }, pane, createElement("figcaption", {}, title, scores));
    getElement("panels").append(figure);
    return { source, canvas, scores, figure };
  });
  addViewListener(() => {
    for (const { source, scores, figure } of panels) {
      figure.hidden = !getImageData(getFrame(view), source);
      figure.ariaCurrent = isRanking && source.team === view.team ? "true" : null;
      if (source.team !== undefined) scores.textContent = formatScoreCaption(source.team);
    }
    for (const { source, canvas } of panels) drawSource(canvas, source.id);
  });
}

/** Moving the window to another screen changes the pixel ratio without a resize event. */
function watchPixelRatio() {
  matchMedia(`(resolution: ${devicePixelRatio}dppx)`).addEventListener("change", () => {
    renderView();
    watchPixelRatio();
  }, { once: true });
}

function initViewer() {
  initToolbar();
  initWipe();
  initPanels();
  new ResizeObserver(renderView).observe(getElement("wipe"));
  watchPixelRatio();
}

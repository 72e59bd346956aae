// The raw histograms of the selected team and the ground truth, one for each site of the 2x2 CFA tile.

const CFA_SITE_LABELS = ["Top left", "Top right", "Bottom left", "Bottom right"];
const HISTOGRAM_SIZE = { width: 640, height: 260 };

function createHistogramFigure(siteLabel, groundTruthCounts, predictionCounts) {
  const { width, height } = HISTOGRAM_SIZE;
  const canvas = createElement("canvas", HISTOGRAM_SIZE);
  const context = canvas.getContext("2d");
  const maxLogCount = Math.log1p(Math.max(...groundTruthCounts, ...predictionCounts));
  const lastBin = Math.max(1, groundTruthCounts.findLastIndex(Boolean), predictionCounts.findLastIndex(Boolean));
  const tracePath = (counts) => {
    context.beginPath();
    context.moveTo(0, height);
    counts.forEach((count, bin) => context.lineTo(width * bin / lastBin, height * (1 - 0.96 * Math.log1p(count) / maxLogCount)));
    context.lineTo(width, height);
  };
  Object.assign(context, { fillStyle: "#ccd3dd", strokeStyle: "#1f5fbf", lineWidth: 1.5 });
  tracePath(groundTruthCounts);
  context.fill();
  tracePath(predictionCounts);
  context.stroke();
  const caption = createElement("figcaption", {}, `${siteLabel} CFA site, bins 0 to ${lastBin}`);
  return createElement("figure", { className: "card" }, canvas, caption);
}

function initHistograms() {
  const select = getElement("team");
  const options = sources.filter(({ team }) => team !== undefined).map((source) => [source.team, formatOptionLabel(source)]);
  select.onchange = () => updateView({ team: select.value });
  let drawnPrediction = null;
  addViewListener(() => {
    fillSelect(select, options, view.team);
    const prediction = getPrediction(getFrame(view), view.team);
    if (prediction === drawnPrediction) return;
    drawnPrediction = prediction;
    const { histogram } = getScene(view.scene);
    getElement("histograms").replaceChildren(
      ...CFA_SITE_LABELS.map((label, site) => createHistogramFigure(label, histogram[site], prediction.histogram[site])));
  });
}

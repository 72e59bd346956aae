// The view state. Every control and image is drawn from it, and the URL fragment stores it.

const MAX_ZOOM = Number(getElement("zoom").max);
const MIN_INITIAL_CROP_SIZE = 300; // CSS pixels that a crop fills at the default zoom
const URL_UPDATE_DELAY_MS = 150; // browsers limit the rate of history updates
const HISTORY_STATE = "view"; // marks the history entries that this page wrote

/**
 * - scene, gain: the frame.
 * - region: the box of the selected crop. It is not an index, because a frame's list of crops can change.
 * - x, y: the center in frame pixels.
 * - zoom: device pixels per frame pixel.
 * - team: the highlighted team.
 * - left, right, wipe: the source ID on each side of the wipe, and its position in percent.
 * - errors: whether to show the error map.
 */
const view = {};
const viewListeners = [];
let urlUpdateTimer = null;

const addViewListener = (listener) => viewListeners.push(listener);
const renderView = () => viewListeners.forEach((listener) => listener());

/** Return the box of `frame` whose center is nearest to (`x`, `y`), or the first box if either is NaN. */
function findNearestBox(frame, x, y) {
  const measureDistance = (box) => Math.hypot(getBoxCenter(box).x - x, getBoxCenter(box).y - y);
  return frame.boxes.reduce((nearest, box) => (measureDistance(box) < measureDistance(nearest) ? box : nearest));
}

/** Return a complete, valid view. A field that is missing or invalid in `requested` takes its default. */
function normalizeView(requested) {
  const selectValue = (name, values, fallback) => {
    const index = values.map(String).indexOf(String(requested[name]));
    return name in requested && index >= 0 ? values[index] : fallback;
  };
  const parseNumber = (name, low, high, fallback) => {
    const value = Number.parseFloat(requested[name]);
    return clamp(Number.isFinite(value) ? value : fallback, low, high);
  };
  const { initialRegion, scenes, teams } = summary;
  const scene = selectValue("scene", scenes, initialRegion.scene);
  const gains = getGains(scene);
  const gain = selectValue("gain", gains, gains.includes(initialRegion.gain) ? initialRegion.gain : gains.at(-1));
  const frame = getFrame({ scene, gain });
  const [width, height] = getScene(scene).size;
  const nearestBox = findNearestBox(frame, parseNumber("x", 0, width, NaN), parseNumber("y", 0, height, NaN));
  const region = selectValue("region", frame.boxes, nearestBox);
  const team = selectValue("team", teams, teams[0]);
  const sourceIds = getSources(frame).map((source) => source.id);
  const defaultZoom = Math.ceil(MIN_INITIAL_CROP_SIZE * devicePixelRatio / Math.max(region[2], region[3]));
  return {
    scene, gain, region, team,
    x: parseNumber("x", 0, width, getBoxCenter(region).x),
    y: parseNumber("y", 0, height, getBoxCenter(region).y),
    zoom: Math.round(parseNumber("zoom", 1, MAX_ZOOM, defaultZoom)),
    left: selectValue("left", sourceIds, "truth"),
    right: selectValue("right", sourceIds, getTeamSourceId(team)),
    wipe: parseNumber("wipe", 0, 100, 50),
    errors: selectValue("errors", [true], false),
  };
}

function formatFragment() {
  const fields = Object.entries(view).filter(([, value]) => value !== null && value !== false);
  const roundPosition = (name, value) => (["x", "y", "wipe"].includes(name) ? Number(value.toFixed(2)) : value);
  return `#${new URLSearchParams(fields.map(([name, value]) => [name, roundPosition(name, value)]))}`;
}

function saveFragment() {
  clearTimeout(urlUpdateTimer);
  history.replaceState(HISTORY_STATE, "", formatFragment());
}

function setView(requested) {
  clearTimeout(urlUpdateTimer);
  Object.assign(view, normalizeView(requested));
  renderView();
}

/** Apply `changes` within the current history entry, as for panning. */
function updateView(changes) {
  setView({ ...view, ...changes });
  urlUpdateTimer = setTimeout(saveFragment, URL_UPDATE_DELAY_MS);
}

/** Apply `changes` as a new history entry, which Back undoes. */
function navigateToView(changes) {
  saveFragment();
  getElement("link-status").textContent = "";
  setView({ ...view, ...changes });
  if (formatFragment() !== location.hash) history.pushState(HISTORY_STATE, "", formatFragment());
}

const getTeamChanges = (team) => ({ team, right: getTeamSourceId(team) });
const getRegionChanges = (region) => ({ region, x: null, y: null });

/** Another scene opens at its first crop. Another gain keeps the position if the page has pixels there. */
function getFrameChanges(scene, gain) {
  if (scene !== view.scene) return { scene, gain, ...getRegionChanges(null) };
  const frame = getFrame({ scene, gain });
  const keepsPosition = summary.fullFrames || frame.boxes.map(String).includes(String(view.region));
  return keepsPosition ? { gain } : { gain, ...getRegionChanges(findNearestBox(frame, view.x, view.y)) };
}

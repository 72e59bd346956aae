// Access to the scores and crops that the page embeds. A box is [x, y, width, height] in frame pixels.

const summary = JSON.parse(document.querySelector("script.summary").textContent);
const sceneBlocks = document.querySelectorAll("script.scene");
const isRanking = summary.leaderboard.rows.length > 1 && "rank" in summary.leaderboard.rows[0];

/** The prefix distinguishes a team named "truth" from the ground truth. */
const getTeamSourceId = (team) => `team:${team}`;
const formatGain = (gain) => (gain == null ? "" : `${gain} dB`);
const getBoxCenter = ([x, y, width, height]) => ({ x: x + width / 2, y: y + height / 2 });

/** The image sources: the ground truth, the noisy input and each team. */
const sources = [
  { id: "truth", label: "Ground truth" },
  { id: "input", label: "Noisy input" },
  ...summary.teams.map((team) => ({ id: getTeamSourceId(team), label: team, team })),
];

let cachedScene = null;

/** Return the data of the scene `name`. Only one scene stays parsed, because there may be hundreds. */
function getScene(name) {
  if (cachedScene?.name !== name) cachedScene = JSON.parse(sceneBlocks[summary.scenes.indexOf(name)].textContent);
  return cachedScene;
}

/** Return the gains of a scene in ascending order, or [null] if it has no gain. */
const getGains = (scene) => getScene(scene).frames.map((frame) => frame.gain);
const getFrame = ({ scene, gain }) => getScene(scene).frames.find((frame) => frame.gain === gain);
const getPrediction = (frame, team) => frame.predictions.find((prediction) => prediction.team === team);
const getImageData = (frame, { id, team }) => (team === undefined ? frame[id] : getPrediction(frame, team));
const getSources = (frame) => sources.filter((source) => getImageData(frame, source));

const matchesFrameRow = (row, { team, scene, gain }) => row.team === team && row.scene === scene && row.gain === gain;

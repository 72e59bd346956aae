// Opens the view in the URL fragment, and says what the report no longer has of it.

function containsPoint([left, top, width, height], { x, y }) {
  return left <= x && x <= left + width && top <= y && y <= top + height;
}

/** Return whether the page has the pixels that the `link` showed. A link may state a center without a box. */
function hasLinkedRegion(link) {
  if (summary.fullFrames) return true;
  return link.region?.includes(",") ? link.region === String(view.region) : containsPoint(view.region, view);
}

/** Return a phrase for each field of `link` that the current view could not follow. */
function listMissingParts(link) {
  const isMissing = (name) => name in link && link[name] !== String(view[name]);
  const parts = [];
  if (isMissing("scene")) parts.push(`the scene ${link.scene}`);
  else if (isMissing("gain")) parts.push(`the frame at ${formatGain(link.gain)}`);
  else if (!hasLinkedRegion(link)) parts.push(`the crop around x ${Math.round(view.x)}, y ${Math.round(view.y)}`);
  if (isMissing("team")) parts.push(`the images of ${link.team}`);
  for (const side of ["left", "right"].filter(isMissing)) parts.push(`the images of ${link[side].replace(/^team:/, "")}`);
  return [...new Set(parts)];
}

/** Show the view in the fragment, and return whether the fragment states one. */
function loadFragment() {
  const link = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const { scene, gain, box } = summary.initialRegion;
  const hasView = Object.keys(link).length > 0;
  setView(hasView ? link : { scene, gain, region: box });
  const missingParts = listMissingParts(link);
  getElement("link-status").textContent = missingParts.length
    ? `This view differs from the link, because the report no longer has ${new Intl.ListFormat("en").format(missingParts)}.`
    : "";
  return hasView;
}

/** A link from elsewhere scrolls to the images. For the page's own history entries the browser restores the scroll. */
function openLocation() {
  if (loadFragment() && history.state !== HISTORY_STATE) scrollToElement(getElement("pictures"));
}

function initLinks() {
  addEventListener("popstate", openLocation);
  addEventListener("pageshow", renderView); // overrides the values that the browser restored into the controls
  openLocation();
}

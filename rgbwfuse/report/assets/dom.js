// DOM helpers. User-provided text enters the page only as text nodes.

const getElement = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const formatPercent = (fraction) => `${100 * fraction}%`;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Wrap `name` so that right-to-left text does not reorder the text around it. */
const isolateText = (name) => createElement("bdi", {}, name);

/** Set the [value, label] `options` of `select`, and select `selectedValue`. Unchanged options keep their elements. */
function fillSelect(select, options, selectedValue) {
  const currentOptions = [...select.options].map((option) => [option.value, option.textContent]);
  const newOptions = options.map((option) => option.map(String));
  if (JSON.stringify(currentOptions) !== JSON.stringify(newOptions)) {
    select.replaceChildren(...newOptions.map(([value, label]) => new Option(label, value)));
  }
  select.value = String(selectedValue);
}

/**
 * Call `onMove(event, previousEvent)` while the primary pointer drags from `element`.
 * A touch that starts vertically is not a drag: `touch-action: pan-y` lets it scroll the page.
 */
function addDragListener(element, onMove) {
  let previousEvent = null;
  let isDragging = false;
  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || !event.isPrimary) return;
    event.stopPropagation();
    element.setPointerCapture(event.pointerId);
    previousEvent = event;
    isDragging = event.pointerType !== "touch";
  });
  element.addEventListener("pointermove", (event) => {
    if (event.pointerId !== previousEvent?.pointerId) return;
    isDragging ||= Math.abs(event.clientX - previousEvent.clientX) > Math.abs(event.clientY - previousEvent.clientY);
    if (!isDragging) return;
    onMove(event, previousEvent);
    previousEvent = event;
  });
  element.addEventListener("lostpointercapture", () => { previousEvent = null; });
}

/** Return the position of a pointer `event` as fractions of the width and height of `element`. */
function getRelativePosition(element, event) {
  const { left, top, width, height } = element.getBoundingClientRect();
  return [(event.clientX - left) / width, (event.clientY - top) / height];
}

/** Scroll `element` to the top by whole pixels. At a fractional offset Firefox resamples the error map. */
const scrollToElement = (element) => scrollTo(0, Math.floor(scrollY + element.getBoundingClientRect().top));

/** Keep the CSS variable `name` on `container` equal to the `dimension` ("width" or "height") of `element`. */
function trackSize(element, dimension, container, name) {
  new ResizeObserver(() => {
    container.style.setProperty(name, `${element.getBoundingClientRect()[dimension]}px`);
  }).observe(element);
}

/** Scroll keyboard focus clear of sticky bars, which browsers count as visible area. `scroll-margin` has their sizes. */
function revealFocus({ target }) {
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
}

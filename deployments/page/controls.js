// The form that mirrors the service's speculation settings.

import { ORIGIN_NAMES, byId, element } from "./dom.js";

const form = byId("controls");
let isDragging = false; // a poll must not move a slider from under the pointer
let valueAtTouch = null;
let isScrolling = false; // the touch that moved a slider turned out to scroll the page

export function setEnabled(isEnabled) {
  byId("all-controls").disabled = !isEnabled;
  isDragging &&= isEnabled;
}

export function showSettings({ settings, drafters }) {
  if (isDragging) return;
  form.elements.policy.value = settings.policy;
  form.elements.ahead.value = settings.ahead;
  for (const slider of [byId("fixed-depth"), byId("delay")]) {
    slider.max = Math.max(slider.max, settings[slider.name]);
    slider.value = settings[slider.name];
  }
  byId("fixed-depth").disabled = settings.policy !== "fixed";
  byId("delay").disabled = byId("ahead").disabled = !drafters.includes("model");
  if (String(boxes().map((box) => box.value)) !== String(drafters)) {
    byId("drafters").replaceChildren(byId("drafters").firstElementChild, ...drafters.map(drafterBox));
  }
  for (const box of boxes()) box.checked = settings.drafters?.includes(box.value) ?? true;
  showSliderValues();
}

/** Calls back with the one field that the user changed. */
export function onChange(callback) {
  form.addEventListener("pointerdown", ({ target }) => ([valueAtTouch, isScrolling] = [target.value, false]));
  form.addEventListener("pointercancel", ({ target }) => {
    isScrolling = target.type === "range";
    if (isScrolling) target.value = valueAtTouch;
    isDragging = false;
    showSliderValues();
  });
  form.addEventListener("keydown", () => (isScrolling = false));
  form.addEventListener("input", ({ target }) => {
    if (isScrolling) target.value = valueAtTouch;
    else isDragging = target.type === "range";
    showSliderValues();
  });
  form.addEventListener("pointerup", () => setTimeout(() => (isDragging = false))); // let go where it began
  form.addEventListener("change", ({ target }) => {
    isDragging = false;
    if (!isScrolling) callback({ [target.name]: valueOf(target) });
  });
}

function valueOf(input) {
  if (input.type === "range") return input.valueAsNumber;
  if (input.type === "radio") return input.value;
  const chosen = boxes().filter((box) => box.checked);
  return chosen.length === boxes().length ? null : chosen.map((box) => box.value);
}

function showSliderValues() {
  const depth = byId("fixed-depth").valueAsNumber;
  byId("fixed-depth-value").value = depth || "0, plain decoding";
  byId("delay-value").value = `${byId("delay").value} ms`;
}

const boxes = () => [...byId("drafters").querySelectorAll("input")];

function drafterBox(name) {
  const box = element("input", { type: "checkbox", name: "drafters", value: name });
  return element("label", { "data-origin": name }, box, ORIGIN_NAMES[name]);
}

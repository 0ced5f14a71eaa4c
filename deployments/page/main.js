// Joins the forms to the API, and keeps the status fresh.

import { Answer } from "./answer.js";
import * as api from "./api.js";
import { onChange, setEnabled, showSettings } from "./controls.js";
import { byId, setText } from "./dom.js";
import { showStatus } from "./status.js";

const POLL_MS = 1000;
const KEY_REPEAT_MS = 500; // a key that is pressed this soon after the button changed was meant for its old label

let running = null; // the AbortController of the answer that is streaming
let switchedAtMs = -Infinity; // when the button last changed between Send and Stop
let unsent = {}; // changes made while an earlier one is on its way; only the last value of each field is sent
let isChanging = false;
let numChanges = 0;

async function refresh() {
  const [numChangesBefore, wasSettled] = [numChanges, !isChanging];
  try {
    const status = await api.speculation();
    showStatus(status);
    if (wasSettled && numChanges === numChangesBefore) showSettings(status); // or it may predate a change
    await api.health();
    showState("live", "", status.is_operator !== false);
  } catch (error) {
    if (error.needsKey) showState("locked");
    else if (error instanceof api.Refusal) showState("loading", api.explain(error));
    else showState(error.name === "TimeoutError" ? "waiting" : "unreachable", api.explain(error));
  }
}

function showState(state, trouble = "", mayChangeSettings = false) {
  const hasRecovered = state === "live" && byId("state").textContent !== "live";
  if (hasRecovered) for (const id of ["answer-error", "controls-error"]) byId(id).textContent = "";
  byId("state").textContent = state;
  byId("state").classList.toggle("live", state === "live");
  setText("trouble", trouble);
  setEnabled(mayChangeSettings);
  byId("operator-only").hidden = state !== "live" || mayChangeSettings;
  if (state === "locked" || hasRecovered) byId("key-form").hidden = hasRecovered;
  byId("key-error").textContent = state === "locked" && api.hasKey() ? "That key was refused." : "";
}

function askForKey() {
  byId("key-form").hidden = false;
  byId("key").focus();
}

function showError(id, error) {
  byId(id).textContent = api.explain(error);
  if (error.needsKey) askForKey();
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

async function send() {
  const request = {
    prompt: byId("prompt").value,
    chat: byId("chat").checked,
    maxTokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
  };
  const sentAtS = performance.now() / 1000;
  let answer = null; // until its first token, so that a request that fails leaves the last answer in place
  let cause = "";
  byId("answer-error").textContent = "";
  setRunning(new AbortController());
  try {
    for await (const { choices, prompt_progress: read } of api.generate(request, running.signal)) {
      setText("progress", read ? `Reading the prompt: ${read.processed} of ${read.total} tokens` : "");
      for (const choice of choices) (answer ??= new Answer(sentAtS)).add(choice);
    }
  } catch (error) {
    cause = running.signal.aborted ? "You stopped it." : api.explain(error);
    if (!answer && !running.signal.aborted) showError("answer-error", error);
  }
  answer?.finish(cause);
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  switchedAtMs = performance.now();
  byId("progress").textContent = "";
  byId("send").textContent = running ? "Stop" : "Send"; // one button, so that it keeps the keyboard's focus
  byId("send").type = running ? "button" : "submit"; // or Enter in a number field would press Stop
  byId("send").classList.toggle("primary", !running);
  byId("answer").dataset.state = running ? "streaming" : "done";
}

async function sendChanges() {
  isChanging = true;
  while (Object.keys(unsent).length) {
    const fields = unsent;
    unsent = {};
    try {
      await api.speculation(fields);
      byId("controls-error").textContent = "";
    } catch (error) {
      showError("controls-error", error);
    }
  }
  isChanging = false;
  refresh();
}

onChange((fields) => {
  numChanges++;
  Object.assign(unsent, fields);
  if (!isChanging) sendChanges();
});

byId("prompt-form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) send();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("prompt-form").requestSubmit();
});
byId("send").addEventListener("click", (event) => {
  const isRepeat = event.detail > 1; // the second half of a double click would undo the first
  if (running || isRepeat) event.preventDefault();
  if (!isRepeat) running?.abort();
});
byId("send").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== " ") return;
  if (event.repeat || performance.now() - switchedAtMs < KEY_REPEAT_MS) {
    event.preventDefault();
  } else if (running) {
    event.preventDefault();
    running.abort();
    byId("answer").focus(); // so that a second press, however late, does not erase the answer
  }
});
byId("enter-admin-key").addEventListener("click", askForKey);
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(byId("key").value);
  byId("key").value = "";
  byId("key-form").hidden = byId("state").textContent === "live";
  refresh();
});

new Answer(0); // draws its empty charts
poll();

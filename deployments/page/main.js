// Joins the forms to the API, and keeps the status fresh.

import { Answer } from "./answer.js";
import * as api from "./api.js";
import { onChange, showSettings } from "./controls.js";
import { byId } from "./dom.js";
import { showStatus } from "./status.js";

const POLL_MS = 1000;

let running = null; // the AbortController of the answer that is streaming
let changes = Promise.resolve(); // sent one after another, so that the last one made wins
let numChanges = 0;
let numUnanswered = 0;

async function refresh() {
  const [numChangesBefore, wasSettled] = [numChanges, numUnanswered === 0];
  try {
    const status = await api.speculation();
    showStatus(status);
    if (wasSettled && numChanges === numChangesBefore) showSettings(status); // or it may predate a change
    showState("live");
  } catch (error) {
    showState(error instanceof api.NeedsKey ? "locked" : "unreachable");
  }
}

function showState(state) {
  byId("state").textContent = state;
  byId("state").classList.toggle("live", state === "live");
  if (state !== "unreachable") byId("key-form").hidden = state === "live";
  byId("key-error").textContent = state === "locked" && api.hasKey() ? "That key was refused." : "";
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
  const answer = new Answer();
  byId("answer-error").textContent = "";
  setRunning(new AbortController());
  try {
    for await (const choice of api.generate(request, running.signal)) answer.add(choice);
  } catch (error) {
    if (!running.signal.aborted) byId("answer-error").textContent = error.message;
  }
  answer.finish();
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
  byId("answer").dataset.state = running ? "streaming" : "done";
}

async function change(fields) {
  try {
    const status = await api.speculation(fields);
    if (numUnanswered === 1) showSettings(status);
    byId("controls-error").textContent = "";
  } catch (error) {
    byId("controls-error").textContent = error.message;
  }
  numUnanswered--;
}

onChange((fields) => {
  numChanges++;
  numUnanswered++;
  changes = changes.then(() => change(fields));
});

byId("prompt-form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) send();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("prompt-form").requestSubmit();
});
byId("stop").addEventListener("click", () => running.abort());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(byId("key").value);
  byId("key").value = "";
  refresh();
});

new Answer(); // draws its empty charts
poll();

// Joins the forms to the API, and keeps the status fresh.

import { Answer } from "./answer.js";
import * as api from "./api.js";
import { onChange, showSettings } from "./controls.js";
import { byId } from "./dom.js";
import { showStatus } from "./status.js";

const POLL_MS = 1000;

let running = null; // the AbortController of the answer that is streaming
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
    showState("live");
  } catch (error) {
    if (error.needsKey) showState("locked");
    else showState(error instanceof api.Refusal ? "loading" : "unreachable", api.explain(error));
  }
}

function showState(state, trouble = "") {
  const hasRecovered = state === "live" && byId("state").textContent !== "live";
  if (hasRecovered) for (const id of ["answer-error", "controls-error"]) byId(id).textContent = "";
  byId("state").textContent = state;
  byId("state").classList.toggle("live", state === "live");
  byId("trouble").textContent = trouble;
  if (state === "locked" || hasRecovered) byId("key-form").hidden = hasRecovered;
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
    if (!running.signal.aborted) byId("answer-error").textContent = api.explain(error);
  }
  answer.finish();
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send"; // one button, so that it keeps the keyboard's focus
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
      byId("controls-error").textContent = api.explain(error);
      if (error.needsKey) byId("key-form").hidden = false; // settings may have a key of their own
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
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(byId("key").value);
  byId("key").value = "";
  byId("key-form").hidden = byId("state").textContent === "live";
  refresh();
});

new Answer(); // draws its empty charts
poll();

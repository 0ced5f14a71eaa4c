// The service's HTTP API. Paths are relative, so the page also works under a proxy's prefix.

const KEY_ITEM = "specdec-api-key"; // in sessionStorage: gone when the tab closes

const STATUS_TIMEOUT_MS = 4000;
const CHANGE_TIMEOUT_MS = 30000; // a change is answered once every target has applied it

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.needsKey = status === 401 || status === 403;
  }
}

/** The service's own words, or else what the browser's error means to a user. */
export function explain(error) {
  if (error.needsKey) return `${error.message.replace(/\.$/, "")}. Enter the key in the field at the top of the page.`;
  if (error instanceof Refusal) return error.message;
  return error.name === "TimeoutError" ? "The service does not answer yet. It may be loading." : "The connection to the service was lost.";
}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key.trim());

export async function speculation(changes) {
  const signal = AbortSignal.timeout(changes ? CHANGE_TIMEOUT_MS : STATUS_TIMEOUT_MS);
  return (await call("v1/speculation", changes, signal)).json();
}

/** Rejects with what the service waits for, unless a target can answer. */
export const health = () => call("health", undefined, AbortSignal.timeout(STATUS_TIMEOUT_MS));

export async function* generate({ prompt, chat, maxTokens, temperature }, signal) {
  const body = {
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: maxTokens,
    temperature,
    stream: true,
    return_token_origins: true,
    return_progress: true,
  };
  const response = await call(chat ? "v1/chat/completions" : "v1/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(500, event.error.message);
      yield event;
    }
  }
  throw new Error("The answer was cut off.");
}

async function call(path, body, signal) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY_ITEM)}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  if (post) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { headers, signal, ...post });
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message;
  throw new Refusal(response.status, message ?? `The service is not ready (HTTP ${response.status}).`);
}

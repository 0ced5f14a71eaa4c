// The service's HTTP API. Paths are relative, so the page also works under a proxy's prefix.

const KEY_ITEM = "specdec-api-key"; // in sessionStorage: gone when the tab closes

export class NeedsKey extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

export async function speculation(changes) {
  return (await call("v1/speculation", changes)).json();
}

export async function* generate({ prompt, chat, maxTokens, temperature }, signal) {
  const body = {
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: maxTokens,
    temperature,
    stream: true,
    return_token_origins: true,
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
      if (event.error) throw new Error(event.error.message);
      yield* event.choices;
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
  const message = (await response.json().catch(() => null))?.error?.message ?? `HTTP ${response.status}`;
  throw response.status === 401 ? new NeedsKey(message) : new Error(message);
}

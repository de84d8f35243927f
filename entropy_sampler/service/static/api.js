// Talking to the server. Paths are relative, so the page also works behind a proxy's prefix.

const KEY = "entropy-sampler.key";
let apiKey = "";
try {
  apiKey = sessionStorage.getItem(KEY) ?? "";
} catch {} // With storage blocked, the key lasts until a reload.

export class KeyError extends Error {}

export const hasKey = () => apiKey !== "";

export function setKey(key) {
  // A header holds bytes, and the server compares the key's UTF-8.
  apiKey = String.fromCharCode(...new TextEncoder().encode(key.trim()));
  try {
    sessionStorage.setItem(KEY, apiKey);
  } catch {}
}

export async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached. Is it running?");
  });
  if (response.status === 401) throw new KeyError("The server did not accept that API key.");
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

async function* events(path, body, signal) {
  const response = await request(path, { ...body, stream: true, return_steps: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = new Error("The connection was lost. What was written so far is kept.");
  for (let held = ""; ; ) {
    const { done, value } = await reader.read().catch((error) => {
      throw signal.aborted ? error : lost;
    });
    if (done) throw lost; // Callers leave at the event that ends a text.
    const lines = (held + value).split("\n");
    held = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// Both yield {text, step}, and last of all {text, finish}.

export async function* continueText(prompt, settings, signal) {
  for await (const event of events("v1/completions", { ...settings, prompt }, signal)) {
    const { text, steps, finish_reason: finish } = event.choices[0];
    yield { text, step: steps[0], finish };
    if (finish) return;
  }
}

export async function* continueChat(messages, settings, signal) {
  // The server sends reasoning apart, without its tags. A reply is edited as one text.
  const begun = messages.at(-1).role === "assistant" ? messages.at(-1).content : "";
  let isThinking = begun.includes("<think>") && !begun.includes("</think>");
  for await (const event of events("v1/chat/completions", { ...settings, messages }, signal)) {
    const { delta, steps, finish_reason: finish } = event.choices[0];
    let text = delta.reasoning_content ?? "";
    if (text && !isThinking) yield { text: "<think>\n" };
    isThinking ||= text !== "";
    if (delta.content && isThinking) {
      yield { text: `${text}\n</think>\n\n` };
      [text, isThinking] = ["", false];
    }
    yield { text: text + (delta.content ?? ""), step: steps?.[0], finish };
    if (finish) return;
  }
}

// The HTTP client. Paths are relative, so the page also works behind a proxy's prefix.

import { attempt } from "./preferences.js";

const KEY = "entropy-sampler.key";
const MAX_KEEPALIVE_BYTES = 60_000;
let apiKey = attempt(() => sessionStorage.getItem(KEY)) ?? "";

export class KeyError extends Error {}

// Slicing a string can leave a lone surrogate, which the server rejects.
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

export const hasKey = () => apiKey !== "";

export function setKey(key) {
  // A header holds bytes, and the server compares the key's UTF-8.
  apiKey = String.fromCharCode(...new TextEncoder().encode(key.trim()));
  attempt(() => sessionStorage.setItem(KEY, apiKey));
}

// A small request that `outlivesPage` goes on after the page has closed.
export async function request(path, body, signal, outlivesPage = false) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const options = body ? { method: "POST", body: JSON.stringify(body, wellFormed) } : {};
  const keepalive = outlivesPage && new Blob([options.body]).size < MAX_KEEPALIVE_BYTES;
  const response = await fetch(path, { ...options, headers, signal, keepalive }).catch((error) => {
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
  for (let buffer = ""; ; ) {
    const { done, value } = await reader.read().catch((error) => {
      throw signal.aborted ? error : lost;
    });
    if (done) throw lost; // Callers return at the last completion's final event.
    const lines = (buffer + value).split("\n");
    buffer = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export const fetchJson = async (...details) => (await request(...details)).json();

// Yields {index, text, reasoning, step, finish}. `body` has a prompt or messages, and may have `n`.
// `first` is added to each index.
export async function* complete(body, signal, first = 0) {
  let unfinished = body.n ?? 1;
  for await (const event of events(body.messages ? "v1/chat/completions" : "v1/completions", body, signal)) {
    const { index = 0, text, delta, steps, finish_cause: finish } = event.choices[0];
    yield { index: first + index, text: text ?? delta.content ?? "", reasoning: delta?.reasoning_content, step: steps?.[0], finish };
    if (finish && --unfinished === 0) return;
  }
}

// What the model is given for that body, as {tokens, limit, start, prompt}.
export const measure = (body, signal) => fetchJson(`playground/${body.messages ? "chat" : "story"}-context`, body, signal);

// Downloading and uploading files.

import { make } from "./dom.js";

const MEGABYTE = 1_000_000;

export function download(name, content, type = "text/plain") {
  const href = URL.createObjectURL(new Blob([content], { type }));
  make("a", { href, download: name.replace(/[\\/:*?"<>|\p{Cc}]/gu, " ") }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function readText(file, maxMegabytes) {
  if (file.size > maxMegabytes * MEGABYTE) throw new Error(`The file ${file.name} is larger than the limit of ${maxMegabytes} MB.`);
  const unreadable = new Error(`The file ${file.name} is not text in UTF-8. Save it as plain text or Markdown, in UTF-8.`);
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
  } catch {
    throw unreadable;
  }
  if (text.includes("\0") || text.startsWith("{\\rtf")) throw unreadable;
  return text.replace(/\r\n?/g, "\n");
}

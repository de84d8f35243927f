// Downloading and uploading files.

import { fetchJson } from "./api.js";
import { make } from "./dom.js";

const MAX_UPLOAD_MEGABYTES = 45;
const MAX_TEXT_MEGABYTES = 5;
const DOCUMENT = /\.(txt|md|markdown|docx?|rtf|odt|pages|pdf|epub)$/i;

export function download(name, content, type = "text/plain") {
  const href = URL.createObjectURL(new Blob([content], { type }));
  make("a", { href, download: name.replace(/[\\/:*?"<>|\p{Cc}]/gu, " ") }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const toBase64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result.split(",")[1] ?? ""), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

// The server reads them, as it does for the command line. `kind` is text, folder or notes.
export async function readFiles(chosen, kind) {
  const files = kind === "folder" ? chosen.filter(({ name }) => DOCUMENT.test(name)) : chosen;
  const what = kind === "folder" ? "That folder" : `The file ${files[0].name}`;
  if (!files.length) throw new Error("That folder has no text file and no .docx.");
  if (files.reduce((sum, { size }) => sum + size, 0) > MAX_UPLOAD_MEGABYTES * 1e6) throw new Error(`${what} is larger than the limit of ${MAX_UPLOAD_MEGABYTES} MB.`);
  const encoded = async (file) => ({ name: file.webkitRelativePath || file.name, data: await toBase64(file) });
  const read = await fetchJson("playground/read", { kind, files: await Promise.all(files.map(encoded)) });
  if (new Blob([read.text]).size > MAX_TEXT_MEGABYTES * 1e6) throw new Error(`${what} has more text than the limit of ${MAX_TEXT_MEGABYTES} MB.`);
  return read;
}

// Calls `take(files)` with those that the user picks through the button before that input.
export function bindFileInput(input, take) {
  input.previousElementSibling.onclick = () => input.click();
  input.onchange = () => {
    const files = [...input.files];
    input.value = "";
    if (files.length) take(files);
  };
}

// Goes on after a file that fails, and then throws with every cause.
export async function forEachFile(files, take) {
  const errors = [];
  for (const file of files) await take(file).catch((error) => errors.push(error.message));
  if (errors.length) throw new Error(errors.join(" "));
}

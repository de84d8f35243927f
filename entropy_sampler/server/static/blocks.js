// A text that remembers how each of its tokens was drawn.
//
// It is an array of blocks, and a block is an array of pieces that ends with a line break. So an
// edit touches one paragraph, however long the text is.
//
// A piece is {text} if it was typed. A token also has alpha, h (its future entropy), chosen and
// plain (places in options; plain is what ordinary sampling would have drawn), and options, each
// [text, p, H]. isPicked marks a word that the writer chose.

const texts = new WeakMap();

export const typed = (text) => (text ? [{ text }] : []);
export const joined = (pieces) => pieces.map((piece) => piece.text).join("");
export const textOf = (blocks) => blocks.map(blockText).join("");
export const lengthOf = (blocks) => blocks.reduce((sum, block) => sum + blockText(block).length, 0);

export function blockText(block) {
  if (!texts.has(block)) texts.set(block, joined(block));
  return texts.get(block);
}

export function toBlocks(pieces) {
  const blocks = [];
  const add = (piece) => {
    if (blocks.at(-1)?.at(-1).text.endsWith("\n") ?? true) return blocks.push([piece]);
    const block = blocks.at(-1);
    block.push(piece.options || block.at(-1).options ? piece : { text: block.pop().text + piece.text });
  };
  for (const piece of pieces.filter(({ text }) => text)) {
    const lines = piece.options ? [] : piece.text.split(/(?<=\n)/);
    if (lines.length < 2) add(piece);
    else for (const text of lines) add({ text });
  }
  return blocks;
}

// The block that holds the character at `offset`, or else the last one, and where it starts.
export function locate(blocks, offset) {
  let [index, start] = [0, 0];
  while (index < blocks.length - 1 && start + blockText(blocks[index]).length <= offset) {
    start += blockText(blocks[index++]).length;
  }
  return [index, start];
}

// The pieces between two offsets. A token that is cut becomes typed text.
export function between(pieces, from, to = Infinity) {
  let end = 0;
  return pieces.flatMap((piece) => {
    const start = end;
    end += piece.text.length;
    if (from <= start && end <= to) return piece;
    return typed(piece.text.slice(Math.max(0, from - start), Math.max(0, to - start)));
  });
}

export function splice(blocks, start, end, pieces) {
  const [[first, from], [last]] = [locate(blocks, start), locate(blocks, end)];
  const old = blocks.slice(first, last + 1).flat();
  const fresh = toBlocks([...between(old, 0, start - from), ...pieces, ...between(old, end - from)]);
  return blocks.slice(0, first).concat(fresh, blocks.slice(last + 1));
}

// The token at `offset` as {piece, start}, or null if that character was typed.
export function tokenAt(blocks, offset) {
  let [index, start] = locate(blocks, offset);
  for (const piece of blocks[index] ?? []) {
    if (offset < start + piece.text.length) return piece.options ? { piece, start } : null;
    start += piece.text.length;
  }
  return null;
}

// The piece that stands where the writer picked another of a token's options.
export function pickedPiece(piece, option) {
  const [text, , h] = piece.options[option];
  return { ...piece, text: text.replaceAll("\r", ""), h, chosen: option, isPicked: true };
}

// Text together with the sampling data of its tokens.
//
// The text is an array of blocks. A block is one paragraph: an array of pieces that ends with a line
// break. So an edit touches one block, however long the text is.
//
// A piece that the user typed is {text}. A generated token also has:
//   options    its candidates, each [text, probability, future entropy]
//   chosen     the index in `options` of the token that was drawn
//   plain      the index of the token that plain sampling would have drawn
//   h, alpha   its future entropy, and the alpha at that step
//   isPicked   true if the user picked it from the candidates
// The pieces that were written into one gap, before existing text, have the same id as `gap`.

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
    block.push([piece, block.at(-1)].some(({ options, gap }) => options || gap) ? piece : { text: block.pop().text + piece.text });
  };
  for (const piece of pieces.filter(({ text }) => text)) {
    const lines = piece.options ? [] : piece.text.split(/(?<=\n)/);
    if (lines.length < 2) add(piece);
    else for (const text of lines) add({ text });
  }
  return blocks;
}

// The [index, start offset] of the block that contains `offset`, or else of the last block.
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

// The token that replaces `piece` when the user picks its candidate number `option`.
export function pickedPiece(piece, option) {
  const [text, , h] = piece.options[option];
  return { ...piece, text: text.replaceAll("\r", ""), h, chosen: option, isPicked: true };
}

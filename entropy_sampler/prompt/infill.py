"""Builds the prompt for a model that has fill-in-the-middle tokens."""

from collections.abc import Sequence

from entropy_sampler.prompt.inputs import RawPrompt
from entropy_sampler.prompt.layout import PromptLayout
from entropy_sampler.prompt.tokenizer import MAX_CHARACTERS_PER_TOKEN, PromptTokenizer


def tokenize_infill(
    tokenizer: PromptTokenizer, prefix: str, prompt: RawPrompt, may_truncate: bool
) -> tuple[list[int], PromptLayout]:
    """The suffix and the other files each get at most a quarter of the context."""
    fim, quarter = tokenizer.vocab.fim_tokens, tokenizer.limit // 4
    assert fim is not None
    opening = tokenizer.with_one_bos([*_files(tokenizer, prompt.files or (), quarter), fim.prefix])
    before, skipped = tokenizer.tokenize_long(prefix, tokenizer.tokenize, may_truncate)
    after = tokenizer.tokenize(prompt.suffix[: quarter * MAX_CHARACTERS_PER_TOKEN])[:quarter]
    tokens = [*opening, *before, fim.suffix, *after, fim.middle]
    return tokens, PromptLayout(is_infill=True, opening=len(opening), dropped=skipped)


def _files(tokenizer: PromptTokenizer, files: Sequence[tuple[str, str]], count: int) -> list[int]:
    """The last `count` tokens of the other files, laid out as code models were trained."""
    fim = tokenizer.vocab.fim_tokens
    assert fim is not None

    def heading(name: str) -> list[int]:
        if fim.file_separator is None:
            return tokenizer.tokenize("\n\n")
        return [fim.file_separator, *tokenizer.tokenize(f"{name[-256:]}\n")]

    tokens = heading("current") if files else []
    for name, text in reversed(files):
        if len(tokens) >= count:
            break
        tokens[:0] = heading(name) + tokenizer.tokenize(text[-count * MAX_CHARACTERS_PER_TOKEN :])
    if tokens and fim.repository is not None:
        tokens[:0] = [fim.repository, *tokenizer.tokenize("project\n")]
    return tokens[max(0, len(tokens) - count) :]

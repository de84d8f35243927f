"""Token healing of trailing whitespace, on each way in which tokenizers split it."""

import json

import pytest
from support import tiny as tiny_models
from support.architectures import write_model
from support.driving import SMOL

from entropy_sampler import EntropySampler, Token
from entropy_sampler.prompt.healing import heal
from entropy_sampler.provision.checkpoint import _LLAMA3_PATTERN
from entropy_sampler.provision.models import resolve_model
from llama_capi import Model

STORY = (
    "Anna lit the lamp and listened. The wind had dropped.\n\n"
    "She went down the stairs, and opened the door. Nobody was there.\n\n"
)


@pytest.fixture(scope="module")
def sampler(smol):
    with EntropySampler(SMOL, n_ctx=512) as sampler:
        yield sampler


@pytest.fixture(scope="module", params=["gpt-2", "llama 3", "sentencepiece"])
def vocab(request, library, smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healing")
    if request.param == "gpt-2":
        return smol.vocab
    if request.param == "sentencepiece":
        return Model(library, write_model(folder / "spm.gguf", "mamba")).vocab
    file = tiny_models.write_checkpoint(folder) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    split = {"type": "Split", "pattern": {"Regex": _LLAMA3_PATTERN}, "behavior": "Isolated"}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, by_bytes]}
    merges = ["Ċ Ċ", ". ĊĊ", ". Ċ", "Ġ Ġ"]  # Its full stop takes the line breaks after it.
    tokenizer["model"]["merges"] += merges
    tokenizer["model"]["vocab"] |= {m.replace(" ", ""): 290 + n for n, m in enumerate(merges)}
    file.write_text(json.dumps(tokenizer))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENTROPY_SAMPLER_HOME", str(folder / "home"))
        return Model(library, resolve_model(folder)).vocab


@pytest.mark.parametrize("ending", [" ", "  ", "\n", "\n\n", "\n\n\n", "\n\n  ", "\n\t", " \n"])
def test_the_tokens_of_any_longer_text_can_follow_a_healed_prompt(vocab, ending):
    prompt = f"it was the end.{ending}"
    kept, healing = heal(vocab.tokenize(prompt), vocab, "whitespace")
    assert healing.text.endswith(ending.encode())
    for following in ("She", "she", "1", " so", '"No'):
        whole, owed = vocab.tokenize(prompt + following), healing.text
        assert whole[: len(kept)] == kept
        for token in whole[len(kept) :]:
            if (piece := vocab.piece(token)).startswith(owed):
                break
            assert (len(owed), token) in healing.partial_tokens, following
            owed = owed.removeprefix(piece)


@pytest.mark.parametrize("preset", ["default", "prose"])
def test_a_new_paragraph_starts_with_a_word(sampler, preset):
    def openings(**options):
        results = sampler.generate_many([STORY] * 16, 1, raw=True, seed=1, preset=preset, **options)
        return [result.text[:1] for _, result in results]

    assert all(first.isalpha() or first in '"“' for first in openings())
    assert not any(first.isalpha() for first in openings(token_healing="off"))


def test_a_numbered_list_goes_on(sampler):
    prompt = "1. Apples are red.\n\n2. Lemons are yellow.\n\n3. Limes are green.\n\n"
    assert sampler.generate(prompt, 2, raw=True, temperature=0) == "4."


def test_the_healed_tokens_count_as_the_prompts(sampler, smol):
    *events, last = sampler.stream(STORY, 3, raw=True, seed=1, stop="\n")
    assert sum(isinstance(event, Token) for event in events) == len(last.result.token_ids) == 3
    assert b"".join(map(smol.vocab.piece, last.result.prompt_token_ids)).decode() == STORY


def test_a_grammar_starts_after_the_blank_line(sampler):
    assert sampler.generate(STORY, raw=True, grammar='root ::= "Yes" | "No"') in ("Yes", "No")


def test_a_templates_own_line_break_is_left_alone(sampler):
    assert list(sampler.stream("Hi", 1))[-1].result.prompt_token_ids == sampler.encode("Hi")


def test_a_ban_on_line_breaks_does_not_bar_the_prompts_own(sampler, smol):
    bans = dict.fromkeys(smol.vocab.tokens_starting_with(b"\n"), -100)
    assert sampler.generate("One\n", 3, raw=True, logit_bias=bans, ignore_eos=True).strip()


def test_a_bias_for_a_token_leaves_a_line_break_healed(sampler, smol):
    (she,) = smol.vocab.tokenize("She")
    assert sampler.generate(STORY, 1, raw=True, seed=1, logit_bias={she: 50}) == "She"
    *_, last = sampler.stream(STORY, 1, raw=True, seed=1, logit_bias={she: 50})
    # The blank line is one token at the end of a text, and two before a word.
    assert last.result.prompt_token_ids != sampler.encode(STORY, raw=True)
    assert [*last.result.prompt_token_ids, she] == sampler.encode(f"{STORY}She", raw=True)

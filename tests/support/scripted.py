"""A real GGUF that writes a fixed script: each token has one successor."""

import json
from itertools import pairwise

import numpy as np

from entropy_sampler.provision.checkpoint import Checkpoint
from entropy_sampler.provision.convert import write_gguf
from support import tiny

THINK, END_THINK = 300, 301
# After the prompt's last token, the rest follows and then the end token.
SCRIPTS = [
    [*b"1", 259, *"한🙂".encode()],  # " a한🙂": each character spans several tokens.
    [*b"2HEL", 260, *b"O"],  # "HEL bO"
    [*b"3", THINK, *b"hm\n", END_THINK, *b"\tYes"],
]
TEMPLATE = (
    "{% if 'rude' in messages[0].content %}{{ raise_exception('be polite') }}{% endif %}"
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% endfor %}"
    "{% if enable_thinking %}<think>{% endif %}"
)


def write_scripted(folder):
    added = [
        {"id": THINK, "content": "<think>", "special": False},
        {"id": END_THINK, "content": "</think>", "special": True},
    ]
    return _write(folder, TEMPLATE, added, SCRIPTS)


def write_speaker(folder, template, scripts, control=()):
    """Each text in `scripts` is one token. A script starts with the token that sets it off."""
    texts = dict.fromkeys(text for script in [*scripts, control] for text in script)
    ids = {text: ord(text) for text in texts if len(text.encode()) == 1}
    ids |= {text: 285 + n for n, text in enumerate(text for text in texts if text not in ids)}
    added = [{"id": ids[t], "content": t, "special": t in control} for t in texts if ids[t] > 255]
    return _write(folder, template, added, [[ids[text] for text in script] for script in scripts])


def _write(folder, template, added, scripts):
    tiny.write_checkpoint(folder, template=template, add_bos=True)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"] += added
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    # With the layers silenced, a token's embedding selects its row of logits.
    weights = {name: values * 0 for name, values in tiny.make_weights().items()}
    weights["model.norm.weight"] += 1
    embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embeddings[:, 0], head[tiny.IM_END, 0] = 1, 3
    pairs = [pair for script in scripts for pair in pairwise(script)]
    assert len(dict(pairs)) == len(pairs)
    for slot, (token, successor) in enumerate(pairs, start=1):
        embeddings[token], head[successor, slot] = np.eye(64)[slot], 3
    tiny.write_safetensors(folder / "model.safetensors", weights)
    write_gguf(Checkpoint(folder, "scripted"), folder / "scripted.gguf", "F32")
    return folder / "scripted.gguf"

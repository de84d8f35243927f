"""Fuzzes one of our parsers, and runs what it accepts on a tiny model. It needs atheris.

    python tests/fuzz.py TARGET -max_total_time=180

An input's first byte picks a file or a route, and the rest is the content. Anything but a result
or one of our errors is a finding, and so is taking more than 20 seconds.
"""

import contextlib
import faulthandler
import hashlib
import io
import json
import os
import random
import sys
import tempfile
import tomllib
from pathlib import Path

import atheris
import tomli_w

with atheris.instrument_imports(include=["entropy_sampler", "llama_capi", "tomllib"]):
    from starlette.testclient import TestClient
    from support import tiny
    from support.driving import alone
    from support.templates import CALL_FORMATS

    from entropy_sampler import EntropySampler, EntropySamplerError, Settings
    from entropy_sampler.console.conversation import load_conversation
    from entropy_sampler.engine.prompt_cache import MAGIC, PromptCache
    from entropy_sampler.options import LoadOptions
    from entropy_sampler.presets import dump_preset
    from entropy_sampler.profiles import Profile, dump_profile, read_profile
    from entropy_sampler.provision.checkpoint import Checkpoint
    from entropy_sampler.provision.convert import write_gguf
    from entropy_sampler.provision.libraries import open_library
    from entropy_sampler.service.app import create_app
    from entropy_sampler.service.backend import Backend
    from entropy_sampler.service.options import ServerOptions
    from entropy_sampler.startup import assembly, loading
    from entropy_sampler.startup.calibration import ROW_BY_ROW, StoredCosts
    from entropy_sampler.text.prompts import PromptEncoder
    from entropy_sampler.text.reasoning import FORMATS, HARMONY
    from entropy_sampler.text.replies import Reply, reader_for
    from entropy_sampler.text.tools import call_format_of
    from entropy_sampler.text.tools.calls import Call, Tools, to_json
    from entropy_sampler.tuning.prompts import read_prompts

SMALL = {"n_ctx": 64, "threads": 1}
CHAT = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
GRAMMAR = (
    'root ::= ("a" | [b-d]{1,3} | item)+ # c\nitem ::= [^\\x00-\\u00ff] . "\\n"? <|im_end|>*\n'
)
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
CALLED = [
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "c"},
]
ODD_VALUES = [
    *(None, True, False, "", " ", "a", "a b", "\0", "\ud800", "雨", "{{", "<|im_end|>", "a" * 300),
    *(0, 1, -1, 2, 255, 319, 320, 2**24, 2**31 - 1, 2**31, 2**63, 10**30, -(2**63)),
    *(0.5, 1e-320, 1e-40, 1e39, 1e308, float("inf"), float("nan"), [], {}, [[]], [0], ["a"]),
]


def encoded(value):
    return json.dumps(value).encode()


def converter(folder, _model):
    source = tiny.write_checkpoint(folder / "source")
    weights = (source / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(weights[:8], "little")
    rope = {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}, "head_dim": 16}
    files = {path.name: path.read_bytes() for path in sorted(source.glob("*.json"))} | {
        "model.safetensors": weights[8:end],
        "config.json": encoded(tiny.CONFIG | rope),
        "model.safetensors.index.json": encoded({"weight_map": {"a": "model.safetensors"}}),
        "chat_template.jinja": tiny.TEMPLATE.encode(),
    }
    files["tokenizer_config.json"] = encoded(
        {"add_bos_token": True, "add_eos_token": False, "bos_token": {"content": "<|bos|>"}}
        | {"eos_token": "<|im_end|>", "chat_template": [{"name": "default", "template": "a"}]}
    )

    def run(choice, data):
        for name, content in (files | {list(files)[choice % len(files)]: data}).items():
            if name == "model.safetensors":
                content = len(content).to_bytes(8, "little") + content + weights[end:]
            (source / name).write_bytes(content)
        write_gguf(Checkpoint(source, "fuzzed"), folder / "fuzzed.gguf", "F32")
        with EntropySampler(folder / "fuzzed.gguf", **SMALL) as sampler:
            sampler.generate("a é\n", 2, raw=True)
            sampler.generate("a", 1)

    return run, list(files.values())


def presets(folder, model):
    sampler = EntropySampler(model, scout_model=model, **SMALL)

    def run(_choice, data):
        (folder / "preset.toml").write_bytes(data)
        sampler.generate("a", 4, preset=folder / "preset.toml", seed=1)

    busy = {"dry_multiplier": 1, "xtc_probability": 0.5, "banned_strings": ["a"], "scout_veto": 1}
    changes = [{}, busy, {"grammar": GRAMMAR}, {"json_schema": SCHEMA}, {"strategy": "entropix"}]
    return run, [dump_preset(Settings().updated(each), "").encode() for each in changes]


def grammars(_folder, model):
    sampler = EntropySampler(model, **SMALL)

    def run(choice, data):
        kind = ("grammar", "json_schema")[choice % 2]
        sampler.generate("a", 3, seed=1, **{kind: data.decode(errors="replace")})

    return run, [GRAMMAR.encode(), encoded(SCHEMA)]


def prompt_sets(folder, _model):
    def run(choice, data):
        path = folder / f"prompts.{('txt', 'csv', 'jsonl', 'json')[choice % 4]}"
        path.write_bytes(data)
        (load_conversation if path.suffix == ".json" else read_prompts)(path)

    table = b'Title\nprompt,raw,answer\n"a, ""b""\nc",yes,\nd,0,\ne,,1|2\n'
    lines = b'{"prompt": "a", "raw": true}\n"b"\n{"text": "c", "kind": "k", "answer": [1]}\n'
    return run, [b"a\nb\n", table, lines, encoded({"version": 1, "messages": CHAT})]


def prompt_cache(folder, model):
    """Every other input gets a checksum that fits, so that the fuzzer reaches what lies behind."""
    path, options = folder / "cache", LoadOptions(model=str(model), **SMALL)
    engine = assembly.open_engine(loading.open_model(options), options, cached_prefixes=4)
    cache = PromptCache(path, engine, on_gpu=False)

    def use():
        for prompt in ([1, 2], [1, 2, 3], [1, 4]):
            alone(engine, prompt, "plain", max_tokens=2)

    def run(choice, data):
        engine.writer.prefixes.clear()
        assert not any(map(engine.context.positions, range(engine.context.n_seq_max)))
        path.write_bytes(MAGIC + hashlib.sha256(data).digest() + data if choice % 2 else data)
        cache.load()
        use()

    alone(engine, [1, 2], "plain", max_tokens=0)
    cache.save([1, 2])
    return run, [path.read_bytes(), path.read_bytes()[len(MAGIC) + 32 :]]


def requests(_folder, model):
    options = LoadOptions(model=str(model), scout_model=str(model), n_ctx=512, threads=1)
    loaded = loading.open_model(options)
    engine = assembly.open_engine(loaded, options, parallel=4, cached_prefixes=4)
    backend = Backend(engine, PromptEncoder(loaded, 512), Settings(max_tokens=3), 4)
    app = create_app(backend, ServerOptions(), is_loopback=True)
    client = TestClient(app, base_url="http://localhost").__enter__()
    shared = vars(Settings(max_tokens=3)) | {"n": 2, "stream": True, "logit_bias": [[1, 2]]}
    bodies = {
        "/v1/chat/completions": shared
        | {"messages": CHAT, "logprobs": True, "top_logprobs": 2, "return_steps": True}
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        "/v1/completions": shared | {"prompt": ["a", "b"], "echo": True, "logprobs": 1},
        "/completion": shared
        | {
            "prompt": ["a", 1],
            "n_probs": 2,
            "post_sampling_probs": True,
            "banned_tokens": [1, "a"],
        },
        "/tokenize": {"content": "a", "add_special": True, "with_pieces": True},
        "/detokenize": {"tokens": [1, 2]},
        "/playground/preset": shared | {"grammar": GRAMMAR},
        "/playground/window": {"notes": "a", "text": "b " * 50},
        "/playground/turns": {"messages": CHAT * 3, "first": 1},
        "/infill": {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}]},
        "/apply-template": {"messages": CHAT + CALLED, "chat_template_kwargs": {"a": 1}},
        "/chat/completions": {"messages": CHAT + CALLED, "tools": TOOLS, "tool_choice": "required"}
        | {"reasoning": {"effort": "low", "max_tokens": 1}, "max_tokens": 3},
    }

    def run(choice, data):
        reply = client.post(list(bodies)[choice % len(bodies)], content=data)
        assert reply.status_code < 500, reply.text
        assert '"type":"server_error"' not in reply.text, reply.text

    return run, [encoded(body) for body in bodies.values()]


def replies(_folder, _model):
    """What a model writes, through every reader of reasoning and of tool calls."""
    formats = [call_format_of(hint) for hint in CALL_FORMATS.values()]

    def run(choice, data):
        text, calls = data.decode(errors="replace"), formats[choice % len(formats)]
        tags = HARMONY if calls is formats[-1] else FORMATS[1 + choice % (len(FORMATS) - 1)]
        tools = Tools(TOOLS, {"f": SCHEMA}, calls, is_required=False, is_parallel=True)
        reader = reader_for(Reply(tags, "start", tools=tools))
        for start in range(0, len(text), 3):
            reader.push(text[start : start + 3])
        for call in reader.push("", final=True).calls:
            to_json(call.arguments)

    return run, [f"<think>a</think>{each.write(Call('f', {'a': 1}))}".encode() for each in formats]


def word_lists(folder, _model):
    def run(choice, data):
        (path := folder / f"profile.{('toml', 'txt')[choice % 2]}").write_bytes(data)
        read_profile(path)

    return run, [dump_profile(Profile(("A",), ("b",), ("c d",)), "").encode(), b"a\nb c\n"]


def mutate(data, max_size, seed):
    """Bytes alone seldom stay JSON or TOML, so most often one value is replaced."""
    chance = random.Random(seed)
    for load, dump in ((json.loads, json.dumps), (tomllib.loads, tomli_w.dumps)):
        if chance.random() < 0.8:
            with contextlib.suppress(AttributeError, ValueError, TypeError, RecursionError):
                changed = change_one_value(load(data[1:].decode()), chance)
                return (data[:1] + dump(changed).encode())[:max_size]
    return atheris.Mutate(data, max_size)


def change_one_value(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.1:
            del value[key]
        else:
            value[key] = change_one_value(value[key], chance)
        return value
    if isinstance(value, str) and chance.random() < 0.5:
        return atheris.Mutate(value.encode(errors="replace"), 2000).decode(errors="replace")
    return chance.choice(ODD_VALUES)


def main():
    targets = (
        converter,
        presets,
        grammars,
        prompt_sets,
        prompt_cache,
        requests,
        replies,
        word_lists,
    )
    target = {each.__name__: each for each in targets}.get("".join(sys.argv[1:2]))
    if target is None:
        sys.exit(f"{__doc__}\nThe targets: {', '.join(each.__name__ for each in targets)}.")
    folder = Path(tempfile.mkdtemp(prefix="fuzz-"))
    os.environ["LLAMA_CPP_LIB"] = str(open_library().path)  # So as not to search each time.
    StoredCosts.load = lambda _: ROW_BY_ROW  # Or every converted model would be timed.
    write_gguf(Checkpoint(tiny.write_checkpoint(folder), "tiny"), folder / "tiny.gguf", "F32")
    run, seeds = target(folder, folder / "tiny.gguf")
    (folder / "corpus").mkdir()
    for choice, seed in enumerate(seeds):
        (folder / "corpus" / str(choice)).write_bytes(bytes([choice]) + seed)

    def one_input(data):
        (folder / "last-input").write_bytes(data)  # A native crash may leave no other trace.
        with contextlib.redirect_stderr(io.StringIO()):
            try:
                run(data[0] if data else 0, data[1:])
            except EntropySamplerError as error:
                if str(error).startswith("generation failed"):  # A fault that the engine caught.
                    raise

    print(f"Working in {folder}", file=sys.stderr)
    faulthandler.enable()
    flags = sys.argv[2:]
    corpus = [] if any(Path(flag).is_file() for flag in flags) else [str(folder / "corpus")]
    atheris.Setup([sys.argv[0], "-timeout=20", *flags, *corpus], one_input, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

"""Fuzzes one of our parsers, and runs what it accepts on a tiny model. It needs atheris.

    python tests/fuzz.py TARGET -max_total_time=180

An input's first byte picks a file or a route, and the rest is the content. Anything but a result
or one of our errors is a finding, and so is taking more than 20 seconds.
"""

import contextlib
import copy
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

with atheris.instrument_imports(include=["entropy_sampler", "llama_capi", "tomllib", "yaml"]):
    import yaml  # noqa: F401 - it is imported late, and would not be instrumented
    from starlette.testclient import TestClient
    from support import tiny
    from support.driving import alone

    from entropy_sampler import EntropySampler, EntropySamplerError, Settings
    from entropy_sampler.chat.reasoning import FORMATS
    from entropy_sampler.chat.replies import Reply, ReplyParser
    from entropy_sampler.chat.tools.calls import Tools
    from entropy_sampler.chat.tools.formats import FORMATS as CALL_FORMATS
    from entropy_sampler.config.options import LoadOptions
    from entropy_sampler.config.presets import build_settings, dump_preset
    from entropy_sampler.config.profiles import dump_profile, read_profile
    from entropy_sampler.console.conversation import load_conversation
    from entropy_sampler.files.json_text import parse_json
    from entropy_sampler.files.phrase_lists import parse_phrase_list, phrase_warnings
    from entropy_sampler.files.reading import read_text, without_fence
    from entropy_sampler.grammar.constraint import Constraint
    from entropy_sampler.prompt.encoder import PromptEncoder
    from entropy_sampler.provision.checkpoint import Checkpoint
    from entropy_sampler.provision.convert import write_gguf
    from entropy_sampler.provision.filenames import choose_model, list_models
    from entropy_sampler.provision.hub_names import parse_hub_name
    from entropy_sampler.provision.libraries import open_library
    from entropy_sampler.runtime import engines
    from entropy_sampler.runtime import models as loading
    from entropy_sampler.runtime.calibration import LINEAR_COSTS, StoredCosts
    from entropy_sampler.runtime.prompt_cache import MAGIC, PromptCache
    from entropy_sampler.runtime.sizes import Capacity
    from entropy_sampler.server.app import create_app
    from entropy_sampler.server.backend import Backend
    from entropy_sampler.server.options import ServerOptions
    from entropy_sampler.text.phrases import Phrases, Scan
    from entropy_sampler.text.profile import Profile
    from entropy_sampler.tuning.prompts import read_prompts

SMALL = {"n_ctx": 64, "threads": 1}
CHAT = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
GRAMMAR = (
    'root ::= ("a" | [b-d]{1,3} | item)+ # c\nitem ::= [^\\x00-\\u00ff] . "\\n"? <|im_end|>*\n'
)
MORE_GRAMMARS = (
    'root ::= item "\\n"\nitem ::= digit | "(" item ")"\ndigit ::= [0-9] [ \\n]*\n',
    'root ::= (word " "?){2,5} | root "," root |\nword ::= [a-zé雨]+ ("\'s")? | "" | .{3,}\n',
    "root ::= <[1,5-9]> body !<[2]>+\nbody ::= (!<|im_end|> | [^a] body)* <|im_end|>\n",
)
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
MEMBERS = {
    "text": {"type": "string", "minLength": 1, "maxLength": 9, "pattern": r"^(?!a)\b[a-c]+(d|\1)$"},
    "mail": {"type": ["string", "null"], "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)a+"},
    "id": {"type": "string", "format": "uuid4"},
    "size": {"type": "integer", "minimum": -5, "exclusiveMaximum": 2**64, "multipleOf": 3},
    "share": {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2.25, "multipleOf": 0.25},
    "list": {"prefixItems": [{"const": 1}], "items": {"$ref": "#"}, "minItems": 1, "maxItems": 4},
    "set": {"type": "array", "uniqueItems": True, "contains": {}, "items": {"not": {}}},
    "record": {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "null"}},
    "keyed": {"propertyNames": {"$ref": "#/$defs/key"}, "minProperties": 1, "maxProperties": 3},
    "joined": {"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"b": True}}], "required": ["c"]},
    "either": {"oneOf": [{"$ref": "#/$defs/base"}, {"anyOf": [{"enum": [[1], {"a": 2}]}, False]}]},
}
DEFINITIONS = {"$defs": {"base": SCHEMA, "key": {"type": "string", "pattern": "^a"}}}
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
    sampler = EntropySampler(model, draft_model=model, **SMALL)

    def run(_choice, data):
        (folder / "preset.toml").write_bytes(data)
        sampler.generate("a", 4, preset=folder / "preset.toml", seed=1)

    busy = {"dry_multiplier": 1, "xtc_probability": 0.5, "banned_strings": ["a"]}
    changes = [{}, busy, {"grammar": GRAMMAR}, {"json_schema": SCHEMA}, {"strategy": "entropix"}]
    return run, [dump_preset(Settings().updated(each), "").encode() for each in changes]


def foreign_presets(folder, _model):
    def run(choice, data):
        (path := folder / f"preset.{('json', 'yaml')[choice % 2]}").write_bytes(data)
        dump_preset(build_settings(path, {}), "").encode()

    tavern = (
        {"temp": 0.7, "rep_pen": 1.1, "rep_pen_range": 0, "nsigma": 1, "guidance_scale": 1}
        | {"dynatemp": True, "min_temp": 0.5, "max_temp": 2, "temperature_last": True}
        | {"samplers": ["top_k", "temperature"], "dry_sequence_breakers": '["\\n", ":"]'}
        | {"banned_tokens": '"a b"\n[1, 2]', "banned_strings": ["c"], "stopping_strings": ["d"]}
        | {"logit_bias": [{"text": "a", "value": 1}], "json_schema": SCHEMA, "do_sample": False}
    )
    webui = (
        "temperature: 0.7\ntfs: 0.9\nsampler_priority: |-\n  repetition_penalty\n  top_k\n"
        'dry_sequence_breakers: \'"\\n", ":"\'\nlogit_bias: {1: 0x10}\njson_schema: {const: 1:30}\n'
    )
    odd = (
        "top_k: &a 1\nb: *a\n<<: {c: !!set {d}}\n? [e]\n: 2001-01-01\nf: " + "[{a: " * 9 + "}]" * 9
    )
    return run, [encoded(tavern), webui.encode(), encoded({"preset": tavern}), odd.encode()]


def ban_lists(_folder, _model):
    def run(_choice, data):
        phrases = parse_phrase_list(data.decode(errors="replace"), "bans").phrases
        list(phrase_warnings(phrases, "bans"))
        banned, scan = (
            Phrases(Settings().updated({"banned_strings": phrases}).banned_strings),
            Scan(),
        )
        for place, byte in enumerate(data[:100]):
            scan = banned.advance(scan, bytes([byte]), place)

    lists = [
        '["a b", ["c", 0.5], ["d"]]',
        '{"banned_tokens": "\\"a\\"\\n[1, 2]", "banned_strings": {"b": 1}}',
        "bans = [\n  'couldn\\'t', \"b\",  # c\n  (\u201cdé\u201d, 1e-3),\n]",
        "- a, 0.5\n1. \\bb\\b;2\n* {{user}}\t3\nﬁ, 한, ß",
    ]
    return run, [each.encode() for each in lists]


def follow(settings, vocab, **options):
    """Writes a few tokens that the constraint allows, and takes some back."""
    constraint, chance = Constraint(settings, vocab, **options), random.Random(1)
    for step in range(12):
        allowed = [t for t in constraint.allowed().nonzero()[0] if t not in vocab.end_tokens]
        if not allowed:
            return
        token = int(chance.choice(allowed))
        constraint.forced_after([token])
        constraint.accept(token)
        if step == 5:
            constraint.rewind(2)


def grammars(_folder, model):
    loaded = loading.open_model(LoadOptions(model=str(model), **SMALL))

    def run(choice, data):
        settings = Settings().updated({"grammar": data.decode(errors="replace") or GRAMMAR})
        follow(settings, loaded.vocab, after_space=choice % 4 == 3)

    return run, [each.encode() for each in (GRAMMAR, *MORE_GRAMMARS)]


def schemas(_folder, model):
    """As the schema of a reply, and as a tool's parameters in each format of call."""
    loaded = loading.open_model(LoadOptions(model=str(model), **SMALL))
    formats = list(CALL_FORMATS.values())

    def run(choice, data):
        text = data.decode(errors="replace") or "{}"
        follow(Settings().updated({"json_schema": text}), loaded.vocab)
        if isinstance(schema := parse_json(without_fence(text)), dict):
            calls = formats[choice % len(formats)]
            tools = Tools(TOOLS, {"f": schema}, calls, is_required=True, is_parallel=True)
            follow(Settings(), loaded.vocab, tools=tools)

    closed = {"type": "object", "additionalProperties": False} | DEFINITIONS
    objects = [
        closed | {"properties": {key: own}, "required": [key]} for key, own in MEMBERS.items()
    ]
    return run, [encoded(each) for each in (*objects, *(m | DEFINITIONS for m in MEMBERS.values()))]


def text_files(_folder, _model):
    def run(_choice, data):
        text = read_text(io.BytesIO(data), "file")
        text.encode()
        with contextlib.suppress(ValueError):
            parse_json(without_fence(text))

    text = '```json\r\n{"a": [NaN, 1e5, "\u201ccafé\u201d"],}\r\n```\n'
    return run, [text.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")]


def hub_names(folder, _model):
    """A name on the first line, and a repository's files on the others. It asks no server."""

    def run(_choice, data):
        text, *files = data.decode(errors="surrogateescape").split("\n")
        if name := parse_hub_name(text):
            assert (folder / name.folder).parent == folder, name
            choose_model(list_models(files), name.quant, name.repository)

    files = "\na-Q8_0.gguf\nF16/a-00001-of-00002.gguf\nmtp-a.gguf\nmodel.safetensors"
    names = [
        *("a/b:Q8_0", "hf:a/b", "a/b/c/d.gguf", "hf.co/a/b:latest", "hf://a/b@refs/pr/1/c.gguf"),
        "https://www.huggingface.co/a/b/resolve/v%2F1/c%20d.gguf?download=true",
        "https://huggingface.co/a/b/tree/main?show_file_info=c.gguf#d",
    ]
    return run, [(name + files).encode() for name in names]


def prompt_sets(folder, _model):
    names = ("a.txt", "a.csv", "a.jsonl", "chat.json", "a.json", "a.tsv")

    def run(choice, data):
        path = folder / names[choice % len(names)]
        path.write_bytes(data)
        (load_conversation if path.stem == "chat" else read_prompts)(path)

    table = b'Title\nprompt,raw,answer\n"a, ""b""\nc",yes,\nd,0,\ne,,1|2\n'
    lines = b'{"prompt": "a", "raw": true}\n"b"\n{"text": "c", "kind": "k", "answer": [1]}\n'
    chat = encoded({"version": 1, "messages": CHAT})
    listed = encoded(["a", {"Question": "b", "raw": 1}, {"prompt": "c", "answers": [4.0, None]}])
    return run, [b"a\nb\n", table, lines, chat, listed, b"text\tkind\na\tb\nc\t\nTotal\t2\n"]


def prompt_cache(folder, model):
    """Every other input gets a checksum that fits, so that the fuzzer reaches what lies behind."""
    path, options = folder / "cache", LoadOptions(model=str(model), **SMALL)
    engine = engines.open_engine(loading.open_model(options), options, Capacity(cached_prefixes=4))
    cache = PromptCache(path, engine, options)

    def use():
        for prompt in ([1, 2], [1, 2, 3], [1, 4]):
            alone(engine, prompt, "plain", max_tokens=2)

    def run(choice, data):
        engine.target.prefixes.clear()
        assert not any(map(engine.context.positions, range(engine.context.n_seq_max)))
        path.write_bytes(MAGIC + hashlib.sha256(data).digest() + data if choice % 2 else data)
        cache.load()
        use()

    alone(engine, [1, 2], "plain", max_tokens=0)
    cache.save([1, 2])
    return run, [path.read_bytes(), path.read_bytes()[len(MAGIC) + 32 :]]


def requests(_folder, model):
    options = LoadOptions(model=str(model), draft_model=str(model), n_ctx=512, threads=1)
    loaded = loading.open_model(options)
    engine = engines.open_engine(loaded, options, Capacity(4, 4))
    backend = Backend(engine, PromptEncoder(loaded, 512), Settings(max_tokens=3), ServerOptions())
    app = create_app(backend, is_loopback=True)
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
        "/playground/story-context": {"notes": "a", "text": "b " * 50},
        "/playground/chat-context": {"messages": CHAT * 3, "first": 1},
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
    formats = list(CALL_FORMATS.values())

    def run(choice, data):
        text, calls = data.decode(errors="replace"), formats[choice % len(formats)]
        tags = FORMATS[choice % len(FORMATS)]
        tools = Tools(TOOLS, {"f": SCHEMA}, calls, is_required=False, is_parallel=True)
        reader = ReplyParser(Reply(tags, "start", tools=tools))
        for start in range(0, len(text), 3):
            reader.push(text[start : start + 3])
        for call in (part for part in reader.push("", final=True) if part.name):
            json.dumps(json.loads(call.text), ensure_ascii=False, allow_nan=False).encode()

    return run, [f"<think>a</think>{each.write('f', {'a': 1})}".encode() for each in formats]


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
    if chance.random() < 0.1:
        return copy.deepcopy(chance.choice(list(MEMBERS.values())))
    if isinstance(value, str) and chance.random() < 0.5:
        return atheris.Mutate(value.encode(errors="replace"), 2000).decode(errors="replace")
    return chance.choice(ODD_VALUES)


def main():
    targets = (
        *(converter, presets, foreign_presets, word_lists, ban_lists, grammars, schemas),
        *(text_files, prompt_sets, prompt_cache, hub_names, requests, replies),
    )
    target = {each.__name__: each for each in targets}.get("".join(sys.argv[1:2]))
    if target is None:
        sys.exit(f"{__doc__}\nThe targets: {', '.join(each.__name__ for each in targets)}.")
    folder = Path(tempfile.mkdtemp(prefix="fuzz-"))
    os.environ["LLAMA_CPP_LIB"] = str(open_library().path)  # So as not to search each time.
    StoredCosts.load = lambda _: LINEAR_COSTS  # Or every converted model would be timed.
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

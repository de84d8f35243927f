"""Tiny random models for the real library, and a NumPy forward pass to check them against."""

import json
import string

import gguf
import numpy as np

CONTROL = ["<|bos|>", "<|im_start|>", "<|im_end|>"]
BOS, IM_START, IM_END = 256, 257, 258
VOCAB_SIZE = 320
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "bos_token_id": BOS,
    "eos_token_id": IM_END,
}


def byte_alphabet():
    """Byte-level BPE's stand-in for each byte. Here a byte's token id is the byte."""
    hidden = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
    return [chr(256 + hidden.index(b) if b in hidden else b) for b in range(256)]


def make_weights(layers=2):
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (VOCAB_SIZE, 64), "lm_head": (VOCAB_SIZE, 64)}
    shapes["model.norm"] = (64,)
    for layer in range(layers):
        parts = {
            "input_layernorm": (64,),
            "post_attention_layernorm": (64,),
            "self_attn.q_proj": (64, 64),
            "self_attn.k_proj": (32, 64),
            "self_attn.v_proj": (32, 64),
            "self_attn.o_proj": (64, 64),
            "mlp.gate_proj": (96, 64),
            "mlp.up_proj": (96, 64),
            "mlp.down_proj": (64, 96),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    weights = {
        f"{name}.weight": (random.normal(size=shape) * 0.15 + (len(shape) == 1)).astype("f4")
        for name, shape in shapes.items()
    }
    weights["lm_head.weight"] *= 2
    weights["lm_head.weight"][ord("a") : ord("z")] *= 1.5  # So that it writes words.
    return weights


def write_safetensors(path, tensors, dtype="F32"):
    header, data = {}, b""
    for name, values in tensors.items():
        raw = values.astype({"F32": "<f4", "F16": "<f2"}[dtype]).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += raw
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def write_checkpoint(folder, *, template=TEMPLATE, add_bos=False, shards=1, dtype="F32", **config):
    folder.mkdir(parents=True, exist_ok=True)
    vocab = {symbol: byte for byte, symbol in enumerate(byte_alphabet())}
    vocab |= {f"Ġ{letter}": 259 + i for i, letter in enumerate(string.ascii_lowercase)}
    added = [{"id": BOS + i, "content": text, "special": True} for i, text in enumerate(CONTROL)]
    files = {
        "config.json": CONFIG | config,
        "tokenizer.json": {
            "added_tokens": added,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
            "model": {
                "type": "BPE",
                "vocab": vocab,
                "merges": [f"Ġ {letter}" for letter in string.ascii_lowercase],
            },
        },
        "tokenizer_config.json": {"chat_template": template, "add_bos_token": add_bos},
    }
    weights = make_weights(max(2, min(config.get("num_hidden_layers", 2), 4)))
    names = (
        [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {tensor: names[i % shards] for i, tensor in enumerate(weights)}
    for name in names:
        write_safetensors(folder / name, {t: weights[t] for t in homes if homes[t] == name}, dtype)
    if shards > 1:
        files["model.safetensors.index.json"] = {"weight_map": homes}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def forward(tokens, frequencies, *, tied=False, layers=2, without_rope=(), scores=None):
    """The last token's logits, as Transformers computes Llama's. `scores` gets each layer's."""
    w = {name.removesuffix(".weight"): v.astype("f8") for name, v in make_weights(layers).items()}
    count = len(tokens)
    angles = np.tile(np.outer(np.arange(count), frequencies), 2)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    def heads(x, name):
        x = (x @ w[name].T).reshape(count, -1, 16).transpose(1, 0, 2)
        return x.repeat(4 // len(x), axis=0)

    def rotate(x):
        return x * np.cos(angles) + np.concatenate([-x[..., 8:], x[..., :8]], -1) * np.sin(angles)

    x = w["model.embed_tokens"][tokens]
    for index in range(layers):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        q, k = (q, k) if index in without_rope else (rotate(q), rotate(k))
        if scores is not None:
            scores.append(q @ k.transpose(0, 2, 1) / 4)
        attention = np.tril(np.exp(q @ k.transpose(0, 2, 1) / 4))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        x = x + mixed.transpose(1, 0, 2).reshape(count, 64) @ w[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = h @ w[f"{layer}.mlp.gate_proj"].T, h @ w[f"{layer}.mlp.up_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm")[-1] @ w["model.embed_tokens" if tied else "lm_head"].T


def rewrite_gguf(source, target, *, fields=None, scale=1.0, **writer_options):
    """Copies a GGUF with other metadata, scaled weights, or split into parts."""
    reader = gguf.GGUFReader(source)
    writer = _writer_like(reader, target, fields, **writer_options)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data * np.float32(scale))
    return finish_gguf(writer, target)


def _writer_like(reader, target, fields, **writer_options):
    writer = gguf.GGUFWriter(target, "llama", **writer_options)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            value = (fields or {}).get(name, field.contents())
            writer.add_key_value(name, value, *field.types)
    for name in (fields or {}).keys() - reader.fields.keys():
        writer.add_key_value(name, fields[name], gguf.GGUFValueType.get_type(fields[name]))
    return writer


def with_fim_tokens(source, target, ids):
    reader = gguf.GGUFReader(source)
    writer = _writer_like(reader, target, None)
    for name, token in ids.items():
        writer.add_uint32(f"tokenizer.ggml.fim_{name}_token_id", token)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    return finish_gguf(writer, target)


def write_encoder_only(path):
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(512)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-5)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([f"t{i}" for i in range(128)])
    writer.add_token_type_count(2)
    shapes = {"token_embd.weight": (128, 32), "token_types.weight": (2, 32)}
    shapes["position_embd.weight"] = (512, 32)
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        shapes |= {f"{name}.weight": (32,), f"{name}.bias": (32,)}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
        shapes |= {f"blk.0.{name}.weight": (32, 32), f"blk.0.{name}.bias": (32,)}
    for name, shape in shapes.items():
        writer.add_tensor(name, np.ones(shape, "f4"))
    return finish_gguf(writer, path)


def write_adapter(path):
    """It adds a matrix of rank 2 to the output layer, which so moves the logits in proportion."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    chance = np.random.default_rng(0)
    for half, shape in (("a", (2, 64)), ("b", (VOCAB_SIZE, 2))):
        writer.add_tensor(f"output.weight.lora_{half}", chance.normal(size=shape).astype("f4"))
    return finish_gguf(writer, path)


def finish_gguf(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def pad_vocabulary(source, target, size):
    """Copies a GGUF with unused tokens added. Their rows of weights are zero."""
    reader = gguf.GGUFReader(source)
    tokens, kinds = (
        reader.fields[f"tokenizer.ggml.{n}"].contents() for n in ("tokens", "token_type")
    )
    spare = range(len(tokens), size)
    fields = {
        "llama.vocab_size": size,
        "tokenizer.ggml.tokens": [*tokens, *(f"[PAD{token}]" for token in spare)],
        "tokenizer.ggml.token_type": [*kinds, *[gguf.TokenType.UNUSED] * len(spare)],
    }
    writer = _writer_like(reader, target, fields)
    for tensor in reader.tensors:
        rows = len(spare) if tensor.name in ("token_embd.weight", "output.weight") else 0
        data = np.pad(tensor.data, ((0, rows), (0, 0))) if rows else tensor.data
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    return finish_gguf(writer, target)

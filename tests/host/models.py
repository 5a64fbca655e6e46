"""Makes the models that tests need and no hub offers in a small size."""

import gguf
import numpy as np

BYTE_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def read(path):
    """A model as its architecture, its fields with their types, and its tensors."""
    reader = gguf.GGUFReader(path)
    fields = {
        name: (field.contents(), field.types) for name, field in reader.fields.items() if not name.startswith("GGUF.")
    }
    architecture, _ = fields.pop("general.architecture")
    return architecture, fields, {tensor.name: tensor.data for tensor in reader.tensors}


def write(path, architecture, fields, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for name, (value, types) in fields.items():
        if value != []:
            writer.add_key_value(name, value, types[0], types[-1] if len(types) > 1 else None)
    for name, data in tensors.items():
        writer.add_tensor(name, np.asarray(data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def typed(value):
    kinds = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}
    if isinstance(value, list):
        return value, [gguf.GGUFValueType.ARRAY, kinds[type(value[0])]]
    return value, [kinds[type(value)]]


def numbers(architecture, values):
    return {f"{architecture}.{name}": typed(value) for name, value in values.items()}


def random_tensors(shapes, seed=1):
    """Matrices keep a vector's size, and vectors are norms."""
    dice = np.random.default_rng(seed)
    return {
        f"{name}.weight": np.ones(shape, np.float32)
        if isinstance(shape, int)
        else (dice.standard_normal(shape, np.float32) / shape[-1] ** 0.5).astype(np.float16)
        for name, shape in shapes.items()
    }


def llama(path, layers=2, heads=4, kv_heads=2, key_size=64, value_size=None, width=256, hidden=256, experts=0):
    value_size = value_size or key_size
    settings = {
        "context_length": 1 << 18,
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": key_size,
        "attention.value_length": value_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": key_size,
        **({"expert_count": experts, "expert_used_count": 2} if experts else {}),
    }
    fields = numbers("llama", settings) | {
        "tokenizer.ggml.model": typed("llama"),
        "tokenizer.ggml.tokens": typed(BYTE_TOKENS),
        "tokenizer.ggml.scores": typed([0.0] * len(BYTE_TOKENS)),
        "tokenizer.ggml.token_type": ([2, 3, 3] + [6] * 256, [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]),
    }
    each, suffix = ((experts,), "_exps") if experts else ((), "")
    block = {
        "attn_norm": width,
        "attn_q": (heads * key_size, width),
        "attn_k": (kv_heads * key_size, width),
        "attn_v": (kv_heads * value_size, width),
        "attn_output": (width, heads * value_size),
        "ffn_norm": width,
        f"ffn_gate{suffix}": (*each, hidden, width),
        f"ffn_up{suffix}": (*each, hidden, width),
        f"ffn_down{suffix}": (*each, width, hidden),
        **({"ffn_gate_inp": (experts, width)} if experts else {}),
    }
    shapes = {"token_embd": (len(BYTE_TOKENS), width), "output_norm": width, "output": (len(BYTE_TOKENS), width)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    return write(path, "llama", fields, random_tensors(shapes))


def with_hard_keys(source, path, pairs, gain, bias):
    """Gives a Llama keys like Qwen's: outlier channels that the queries undo, and a bias in a pair that is still."""
    architecture, fields, tensors = read(source)
    size, _ = fields["llama.rope.dimension_count"]
    pair_of = np.arange(size) // 2
    gains = np.where(np.isin(pair_of, pairs), gain, 1)
    for name, rows in list(tensors.items()):
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            factors = np.resize(gains if "attn_k" in name else 1 / gains, len(rows))
            tensors[name] = (rows * factors[:, None]).astype(rows.dtype)
        if name.endswith("attn_k.weight"):
            tensors[name.replace("weight", "bias")] = np.resize(np.float32(bias) * (pair_of == pair_of[-1]), len(rows))
    tensors["rope_freqs.weight"] = np.float32([1] * (size // 2 - 1) + [1e9])
    return write(path, architecture, fields, tensors)


def sharpened(source, path):
    """llama.cpp's test models have norms and scales near zero, which hide attention, and windows shorter than ours."""
    architecture, fields, tensors = read(source)
    for name, data in tensors.items():
        if name.endswith("scale") or (name.endswith("weight") and ("norm" in name or "scale" in name)):
            tensors[name] = np.full_like(data, 0.5)
    for name, (value, types) in fields.items():
        if name.endswith(".attention.sliding_window") and value:
            fields[name] = 700, types
    fields |= numbers(architecture, {"context_length": 4096} if "position_embd.weight" not in tensors else {})
    return write(path, architecture, fields, tensors)


def qwen35_with_mtp_head(source, path):
    architecture, fields, tensors = read(sharpened(source, path.with_suffix(".plain")))
    fields |= numbers(
        architecture, {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [1, 0, 0]}
    )
    tensors |= {name.replace("blk.1", "blk.2"): data for name, data in tensors.items() if name.startswith("blk.1.")}
    tensors |= random_tensors({"blk.2.nextn.eh_proj": (256, 512), "blk.2.nextn.enorm": 256, "blk.2.nextn.hnorm": 256})
    return write(path, architecture, fields, tensors)


def gemma4_assistant(target, path):
    """A drafter with no cache of its own: it attends to its target's."""
    _, target_fields, _ = read(target)
    architecture = "gemma4-assistant"
    fields = {name.replace("gemma4.", f"{architecture}."): field for name, field in target_fields.items()}
    settings = {"block_count": 2, "nextn_predict_layers": 2, "embedding_length": 128, "embedding_length_out": 256}
    settings |= {"attention.sliding_window_pattern": [1, 0], "embedding_length_per_layer_input": 0}
    fields |= numbers(architecture, settings)
    block = dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], 128)
    block |= {"attn_q": (256, 128), "attn_output": (128, 256), "attn_q_norm": 64, "layer_output_scale": 1}
    block |= {"ffn_gate": (384, 128), "ffn_up": (384, 128), "ffn_down": (128, 384)}
    shapes = {"token_embd": (128, 128), "output_norm": 128, "rope_freqs": 32}
    shapes |= {"nextn.pre_projection": (128, 512), "nextn.post_projection": (256, 128)}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    return write(path, architecture, fields, random_tensors(shapes))

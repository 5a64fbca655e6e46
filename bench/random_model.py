"""Writes a Llama of random Q4_0 weights, for timing. By default it is a quarter of Llama-3.1-8B: 8 of its 32 layers,
and a quarter of its vocabulary, so that every part takes its usual share of the time."""

import argparse

import gguf
import numpy as np

BLOCK, BLOCK_BYTES, LEVEL_RMS = 32, 18, 4.6
FULL_LAYERS, FULL_VOCABULARY = 32, 128256


def random_matrix(dice: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Q4_0 blocks that keep a vector's size. The scales take both signs, since the levels' mean is not 0."""
    count = rows * columns // BLOCK
    blocks = np.frombuffer(bytearray(dice.bytes(count * BLOCK_BYTES)), np.float16).reshape(count, -1)
    blocks[:, 0] = dice.choice(np.float16([-1, 1]), count) / np.float16(LEVEL_RMS * columns**0.5)
    return blocks.view(np.uint8).reshape(rows, -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    defaults = {"layers": 8, "heads": 32, "kv-heads": 8, "head-size": 128, "width": 4096, "hidden": 14336}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    shape = parser.parse_args()
    words = FULL_VOCABULARY * shape.layers // FULL_LAYERS
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2, 3, 3] + [6] * 256 + [1] * (words - len(tokens))
    tokens += [f"[{number}]" for number in range(len(tokens), words)]

    writer = gguf.GGUFWriter(shape.path, "llama")
    writer.add_context_length(1 << 18)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(500000)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * words)
    writer.add_token_types(kinds)

    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    block = {
        "attn_q": (queries, shape.width),
        "attn_k": (keys, shape.width),
        "attn_v": (keys, shape.width),
        "attn_output": (shape.width, queries),
        "ffn_gate": (shape.hidden, shape.width),
        "ffn_up": (shape.hidden, shape.width),
        "ffn_down": (shape.width, shape.hidden),
    }
    matrices = {"token_embd": (words, shape.width), "output": (words, shape.width)}
    matrices |= {f"blk.{layer}.{name}": size for layer in range(shape.layers) for name, size in block.items()}
    dice = np.random.default_rng(1)
    for name, size in matrices.items():
        writer.add_tensor(f"{name}.weight", random_matrix(dice, *size), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    norms = [f"blk.{layer}.{name}" for layer in range(shape.layers) for name in ("attn_norm", "ffn_norm")]
    for name in ("output_norm", *norms):
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()

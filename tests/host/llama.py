"""libllama and the plug-in in this process, for tests that need whole logits or exact control of sequences."""

import ctypes
import functools
import os
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p

import numpy as np
from harness import BUILD, MODEL, THREADS

OURS = ["turbo2", "turbo2.5", "turbo3", "turbo3.5", "turbo4", "q8_0", "f16"]
STOCK_TYPES = {"f16": 1, "q4_0": 2, "q4_1": 3, "iq4_nl": 20, "q5_0": 6, "q5_1": 7, "q8_0": 8}
SIGNATURES = {
    "ggml_backend_load": (c_void_p, c_char_p),
    "driver_load": (c_void_p, c_char_p, c_char_p),
    "driver_start": (c_void_p, c_void_p, c_int, c_int, c_int, c_bool, c_bool, c_int, c_int),
    "driver_decode": (c_int, c_void_p, c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p),
    "llama_set_causal_attn": (None, c_void_p, c_bool),
    "llama_free": (None, c_void_p),
    "llama_model_free": (None, c_void_p),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int, c_void_p),
    "llama_tokenize": (c_int, c_void_p, c_char_p, c_int, c_void_p, c_int, c_bool, c_bool),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_can_shift": (c_bool, c_void_p),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int, c_int, c_int),
    "llama_memory_seq_cp": (None, c_void_p, c_int, c_int, c_int, c_int),
    "llama_memory_seq_add": (None, c_void_p, c_int, c_int, c_int, c_int),
    "llama_memory_seq_pos_max": (c_int, c_void_p, c_int),
    "llama_state_seq_get_size": (c_size_t, c_void_p, c_int),
    "llama_state_seq_get_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int),
    "llama_state_seq_set_data": (c_size_t, c_void_p, c_char_p, c_size_t, c_int),
}


@functools.cache
def library():
    driver = ctypes.CDLL(str(BUILD / "lib/libdriver.so"), ctypes.RTLD_GLOBAL)
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(driver, name).restype = result
        getattr(driver, name).argtypes = arguments
    os.environ["TURBOQUANT_DEVICES"] = ",".join(["weights", *(f"{keys}-{values}" for keys in OURS for values in OURS)])
    assert driver.ggml_backend_load(bytes(BUILD / "lib/turboquant/libturboquant-plugin.so"))
    return driver


class Context:
    """`packed` is one of our types or the name of one of our devices; `stock` is the type that llama.cpp is told.
    $TEST_DEVICE, as in "@CUDA0", puts ours in front of a GPU."""

    def __init__(
        self, packed="", model=MODEL, cells=2048, batch=64, sequences=1, unified=True, flash=True, stock="f16"
    ):
        self.api = library()
        device = f"{packed}-{packed}" if packed in OURS else packed
        device += os.environ.get("TEST_DEVICE", "") if device else ""
        self.model = self.api.driver_load(bytes(model), device.encode())
        assert self.model
        self.context = self.api.driver_start(
            self.model, cells, batch, sequences, unified, flash, STOCK_TYPES[stock], THREADS
        )
        assert self.context
        self.memory = self.api.llama_get_memory(self.context)
        self.vocabulary = self.api.llama_model_get_vocab(self.model)
        self.vocabulary_size = self.api.llama_vocab_n_tokens(self.vocabulary)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.llama_free(self.context)
        self.api.llama_model_free(self.model)

    def tokenize(self, text):
        data = text.encode()
        tokens = np.zeros(len(data), np.int32)
        return tokens[
            : self.api.llama_tokenize(self.vocabulary, data, len(data), tokens.ctypes, len(tokens), False, False)
        ]

    def length(self, sequence=0):
        return self.api.llama_memory_seq_pos_max(self.memory, sequence) + 1

    def feed(self, tokens, outputs=1, sequence=0):
        """Appends tokens to a sequence, and returns the logits of the last ones."""
        return self.feed_together({sequence: tokens}, outputs)

    def feed_together(self, tokens_by_sequence, outputs):
        rows = [(i, s, token) for s, tokens in tokens_by_sequence.items() for i, token in enumerate(tokens)]
        starts = {sequence: self.length(sequence) for sequence in tokens_by_sequence}
        columns = np.array([(token, starts[s] + i, s) for i, s, token in sorted(rows)], np.int32).T.copy()
        logits = np.zeros((outputs, self.vocabulary_size), np.float32)
        status = self.api.driver_decode(
            self.context, len(rows), *(column.ctypes for column in columns), outputs, logits.ctypes
        )
        assert status == 0
        return logits

    def remove(self, first=-1, end=-1, sequence=0):
        assert self.api.llama_memory_seq_rm(self.memory, sequence, first, end)

    def probe(self, tokens, sequence=0):
        """The logits of tokens that are taken out again."""
        length = self.length(sequence)
        logits = self.feed(tokens, len(tokens), sequence)
        self.remove(length, sequence=sequence)
        return logits

    def copy(self, source, target):
        self.api.llama_memory_seq_cp(self.memory, source, target, -1, -1)

    def cut(self, first, end):
        """As a context shift does."""
        self.remove(first, end)
        self.api.llama_memory_seq_add(self.memory, 0, end, -1, first - end)

    def save(self, sequence=0):
        state = ctypes.create_string_buffer(self.api.llama_state_seq_get_size(self.context, sequence))
        assert self.api.llama_state_seq_get_data(self.context, state, len(state), sequence) == len(state)
        return state.raw

    def restore(self, state, sequence=0):
        return self.api.llama_state_seq_set_data(self.context, state, len(state), sequence) == len(state)


def log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True, dtype=np.float64))


def divergences(reference, logits):
    expected = log_softmax(reference)
    return (np.exp(expected) * (expected - log_softmax(logits))).sum(axis=-1)


def divergence(reference, logits):
    return float(divergences(reference, logits).mean())


def steady_divergence(reference, logits):
    """For ratios on a few hundred tokens, where a plain mean is set by the luck of the worst few."""
    return float(np.sqrt(np.abs(divergences(reference, logits))).mean() ** 2)


def relative_error(reference, logits):
    return float(np.linalg.norm(logits - reference) / np.linalg.norm(reference))

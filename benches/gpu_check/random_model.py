"""GGUF models of Llama's architecture with random weights. They take a real model's memory and time, and talk nonsense."""

from __future__ import annotations

import itertools
import math
import random
import string
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ALIGNMENT = 32
KV_HEADS = 8
# GGUF's numbers for the types of values, of tensors and of tokens.
UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY = 4, 5, 6, 7, 8, 9
F32, Q4_0 = 0, 2
NORMAL, CONTROL, BYTE = 1, 3, 6
# A block of Q4_0 is a 16-bit scale and 32 weights of four bits.
BLOCK_WEIGHTS, BLOCK_BYTES = 32, 18
# Tensors go round and round one pool of blocks. With a prime number of them, no two rows of a tensor are alike.
POOL_BLOCKS = 1_000_003
# The upper bytes of the scales 1/256 and -1/256.
SCALES = bytes([0x1C, 0x9C] * 128)

SPACE = "▁"
CONTROLS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LETTERS = [SPACE, *string.ascii_lowercase]
UNSPOKEN = len(CONTROLS) + len(BYTES) + len(LETTERS)
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Dimensions:
    name: str
    layers: int
    width: int
    hidden: int
    heads: int
    vocabulary: int


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]

    def is_norm(self) -> bool:
        return len(self.shape) == 1

    def size(self) -> int:
        weights = math.prod(self.shape)
        return weights * 4 if self.is_norm() else weights // BLOCK_WEIGHTS * BLOCK_BYTES


def tensors_of(model: Dimensions) -> Iterator[Tensor]:
    width, kv_width = model.width, model.width // model.heads * KV_HEADS
    yield Tensor("token_embd", (width, model.vocabulary))
    yield Tensor("output_norm", (width,))
    yield Tensor("output", (width, model.vocabulary))
    shapes: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (width, kv_width),
        "attn_v": (width, kv_width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (width, model.hidden),
        "ffn_up": (width, model.hidden),
        "ffn_down": (model.hidden, width),
    }
    for layer, (name, shape) in itertools.product(range(model.layers), shapes.items()):
        yield Tensor(f"blk.{layer}.{name}", shape)


def words() -> Iterator[str]:
    """Each one's beginnings come before it, so that a text of them is read back as the same tokens."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield SPACE + "".join(letters)


def encoded(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def metadata(model: Dimensions) -> dict[str, bytes]:
    def text(value: str) -> bytes:
        return struct.pack("<I", STRING) + encoded(value)

    def number(value: int) -> bytes:
        return struct.pack("<II", UINT32, value)

    def array(kind: int, items: bytes) -> bytes:
        return struct.pack("<IIQ", ARRAY, kind, model.vocabulary) + items

    tokens = itertools.islice(itertools.chain(CONTROLS, BYTES, LETTERS, words()), model.vocabulary)
    kinds = [CONTROL] * len(CONTROLS) + [BYTE] * len(BYTES)
    kinds += [NORMAL] * (model.vocabulary - len(kinds))
    return {
        "general.architecture": text("llama"),
        "llama.block_count": number(model.layers),
        "llama.context_length": number(131_072),
        "llama.embedding_length": number(model.width),
        "llama.feed_forward_length": number(model.hidden),
        "llama.attention.head_count": number(model.heads),
        "llama.attention.head_count_kv": number(KV_HEADS),
        "llama.attention.layer_norm_rms_epsilon": struct.pack("<If", FLOAT32, 1e-5),
        "llama.vocab_size": number(model.vocabulary),
        "tokenizer.chat_template": text(TEMPLATE),
        "tokenizer.ggml.model": text("llama"),
        "tokenizer.ggml.add_space_prefix": struct.pack("<I?", BOOL, False),
        "tokenizer.ggml.tokens": array(STRING, b"".join(map(encoded, tokens))),
        "tokenizer.ggml.token_type": array(INT32, struct.pack(f"<{len(kinds)}i", *kinds)),
    }


def header(model: Dimensions) -> bytes:
    keys = metadata(model)
    tensors = list(tensors_of(model))
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
    parts += [encoded(key) + value for key, value in keys.items()]
    offset = 0
    for tensor in tensors:
        rank, kind = len(tensor.shape), F32 if tensor.is_norm() else Q4_0
        parts.append(encoded(f"{tensor.name}.weight") + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, kind, offset))
        offset += tensor.size()
    unpadded = b"".join(parts)
    return unpadded + bytes(-len(unpadded) % ALIGNMENT)


def contents(tensor: Tensor, pool: bytes, dice: random.Random) -> Iterator[bytes]:
    if tensor.is_norm():
        yield struct.pack("<f", 1.0) * tensor.shape[0]
        return
    left = tensor.size()
    if tensor.name == "output":
        # With no score for the other tokens, a greedy answer is all words, and never ends by itself.
        zeros = UNSPOKEN * tensor.shape[0] // BLOCK_WEIGHTS * BLOCK_BYTES
        yield bytes(zeros)
        left -= zeros
    start = dice.randrange(POOL_BLOCKS) * BLOCK_BYTES
    while left:
        piece = pool[start : start + left]
        yield piece
        left -= len(piece)
        start = 0


def write_model(path: Path, model: Dimensions) -> None:
    dice = random.Random(1)
    pool = bytearray(dice.randbytes(POOL_BLOCKS * BLOCK_BYTES))
    pool[1::BLOCK_BYTES] = pool[1::BLOCK_BYTES].translate(SCALES)
    blocks = bytes(pool)
    with path.open("wb") as file:
        file.write(header(model))
        for tensor in tensors_of(model):
            file.writelines(contents(tensor, blocks, dice))

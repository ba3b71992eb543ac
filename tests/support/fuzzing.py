"""Seeded generators of malformed input for the project's own parsers."""

import io
import json
import random

import torch
from torch.utils.serialization import config as serialization_config

INTERESTING_BYTES = [
    b"",
    b"\0",
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\0\0\0\x80",
    b"(",
    b"R",
    b"h\x01",
]
JSON_TOKENS = [*'{}[],:"\\ \n', "null", "true", "NaN", "-Infinity", "1e999", "-0", "9" * 5000]
JSON_TOKENS += ["0.1", "1E+2", '"images"', '"\\ud800"', "é", "[" * 3000, '{"a":' * 300, "\ufeff"]
CAPTION_WORDS = (
    "a the man men he she they it his dog's cats and or , of on in with by to top side group two "
    "plate shirt is are has have there that which who riding sitting covered parked seen next "
    "building red skateboard front picture ' \" ( ) - . ! ? 3 é 人 😀 \0 \ud800 \u200b \n a/b.c"
)


def mutate_bytes(data, rng):
    """Flip, replace, insert, delete or repeat bytes at up to three offsets, or truncate."""
    for _ in range(rng.randint(1, 3)):
        offset, source = rng.randint(0, len(data)), rng.randint(0, len(data))
        choices = [rng.randbytes(1), rng.choice(INTERESTING_BYTES), data[source : source + 24]]
        replacement = rng.choice(choices)
        skipped = rng.choice([len(replacement)] * 6 + [0, 1, 8, len(data)])
        data = data[:offset] + replacement + data[offset + skipped :]
    return data


def build_checkpoint_seeds():
    """Return (suffix, bytes) of one small checkpoint in each of torch's containers."""
    tensors = torch.nn.BatchNorm1d(2).state_dict() | {"view": torch.ones(3, 2).T[1:]}
    content = {"model": tensors, "scheduler": {"steps": (1, 2.5, None)}, "iteration": 70000}
    seeds = []
    for is_zip, protocol in (False, 2), (False, 4), (True, 2):
        buffer = io.BytesIO()
        # Without checksums, a mutation reaches the pickle of an archive.
        with serialization_config.patch("save.compute_crc32", False):
            torch.save(
                content, buffer, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip
            )
        seeds.append((".pth", buffer.getvalue()))
    return seeds


def generate_json(rng: random.Random):
    """Return a predictions-like document with a few tokens inserted, as UTF-8."""
    records = [{"id": "a}", "scores": [[0.25, -1e-30], []]}, {"inner": {"x": None}}, 7, []]
    text = json.dumps(
        {"count": 1.5, "images": rng.sample(records, 3)}, indent=rng.choice([None, 1])
    )
    for _ in range(rng.randrange(3)):
        offset = rng.randint(1, len(text))
        text = text[:offset] + rng.choice(JSON_TOKENS) + text[offset + rng.randrange(2) :]
    return mutate_bytes(text.encode(), rng) if rng.random() < 0.2 else text.encode()


def generate_caption(rng: random.Random):
    """Return random words, or one phrase repeated up to and beyond the parser's word limit."""
    words = rng.choices(CAPTION_WORDS.split(" "), k=rng.randrange(16))
    if rng.random() < 0.05:
        words = words[:4] * rng.randrange(60)
    return rng.choice([" "] * 9 + [",", "-"]).join(words)


def corrupt_bytes(data, rng):
    """Insert up to two random bytes at one offset, and drop or repeat some of what follows."""
    offset = rng.randrange(len(data))
    tail = rng.choice([b"", data[offset + 1 :], data[offset + 9 :], data[offset // 2 :]])
    return data[:offset] + rng.randbytes(rng.randrange(3)) + tail

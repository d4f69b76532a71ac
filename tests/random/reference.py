"""The rules of docs/determinism.md, in Python integers and float64."""

import numpy as np

MASK = 0xFFFFFFFF


def philox(counter, key):
    (a, b, c, d), (key_0, key_1) = map(int, counter), map(int, key)
    for step in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        round_key = key_0 + step * 0x9E3779B9, key_1 + step * 0xBB67AE85
        mixed = q >> 32 ^ b ^ round_key[0], q, p >> 32 ^ d ^ round_key[1], p
        a, b, c, d = (word & MASK for word in mixed)
    return [a, b, c, d]


def to_words(number, count):
    return [number >> 32 * i & MASK for i in range(count)]


def words(stream, count, start=0):
    key, counter = np.asarray(stream.key), np.asarray(stream.counter)
    first = sum(int(word) << 32 * i for i, word in enumerate(counter))
    positions = range(start, start + count)
    return np.array([philox(to_words(first + i // 4, 4), key)[i % 4] for i in positions], np.uint32)


def child_words(stream, tag, index):
    key = np.asarray(stream.key) ^ np.frombuffer(tag, "<u4")
    digest = philox(np.asarray(stream.counter), key)
    return philox([*to_words(index, 2), *digest[2:]], digest[:2])


def uniform32(words):
    return words % 2**23 / 2**23


def uniform64(words):
    return words[::2] % 2**20 / 2**20 + words[1::2] / 2**52


def box_muller(uniforms):
    radius, angle = np.sqrt(-2 * np.log(uniforms[::2].clip(1e-7))), 2 * np.pi * uniforms[1::2]
    return np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1).ravel()

"""Damaging a file at the level of its structure, so that the damage gets past the first checks.

A mutator maps a random generator and a file's bytes to other bytes. Files nest, and so do they.
"""

import ast
import contextlib
import gzip
import io
import json
import math
import pickle
import pickletools
import re
import struct
import zipfile

import h5py
import numpy as np
from ruamel.yaml import YAML

EDGES = [0, 1, 2, 3, 7, 8, 31, 32, 33, 64, 255, 256, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**32]
EDGES += [2**40, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
TEXTS = ["", ".", "..", "/", "../x", "a\0b", "\ud800", "é²", "²", "0", "-1", "(", "{{", "x" * 5000]
TEXTS += ["9" * 5000, f"a.{'9' * 5000}.b", "~x/y", "a+b", "\n"]
VALUES = [None, True, False, -1, 0.5, 1e308, math.nan, math.inf, 10**400, [], {}, [[]], [None]]
VALUES += [
    [1, "a"],
    {"a": None},
    {"0": {}},
    [1] * 70,
    [0, 2**62],
    json.loads("[" * 400 + "]" * 400),
]
MARKS = [*"\"',;\t\r\n\0{}[]:#\\|&*!%@`?-\ufeff\xa0\u2028", "\\ud800", "1e999", "null", "```", ": "]
MARKS += ["<<: ", "&a ", "*a ", "? ", "--- ", "2001-02-30", "0o9", "%YAML 1.3\n---\n", "[" * 2000]
MARKS += [f"!!{tag} " for tag in ("int", "float", "bool", "set", "omap", "binary", "timestamp")]
DTYPE_BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F16": 2, "BF16": 2, "I32": 4, "F32": 4}
DTYPE_BYTES |= {"U32": 4, "I64": 8, "F64": 8}


def mutated(random, name, content):
    """One change: mostly to the structure, and sometimes to the bytes alone."""
    if random.random() < 0.8:
        for pattern, mutate in BY_NAME.items():
            if re.search(pattern, name):
                with contextlib.suppress(Exception):  # an earlier change may have broken it
                    return mutate(random, content)
    return raw(random, content)


def near(random, number):
    return random.choice([number + 1, number - 1, 2 * number, number // 2, random.choice(EDGES)])


def raw(random, content):
    """Half of the changes are to numbers: a small byte before a zero is likely to start one."""
    numbers = [match.start() for match in re.finditer(rb"[^\0]\0", content[:4096])]
    if numbers and random.random() < 0.5:
        at, width = random.choice(numbers), random.choice([2, 4, 8])
        number = near(random, int.from_bytes(content[at : at + width], "little")) % 256**width
        return content[:at] + number.to_bytes(width, "little") + content[at + width :]
    at = random.randrange(min(len(content), random.choice([256, 4096, len(content)])) + 1)
    before, after, count = content[:at], content[at:], random.choice([1, 1, 2, 8, 64])
    noise = random.randbytes(count)
    ends = [b"", noise + after[count:], noise + after, after[count:], after[:count] + after]
    return before + random.choices(ends, weights=[1, 6, 1, 1, 1])[0]


def value(random, node, whole=None):
    """A JSON value with one change. Parts of the `whole` document are good replacements."""
    whole = node if whole is None else whole
    if isinstance(node, dict | list) and node and (node is whole or random.random() < 0.85):
        copy = node.copy()
        key = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        roll = random.random()
        if roll < 0.85:
            copy[key] = value(random, copy[key], whole)
        elif roll < 0.93:
            del copy[key]
        elif isinstance(copy, list):
            copy.append(copy[key])
        else:
            copy[random.choice(TEXTS)] = copy.pop(key)
        return copy
    if isinstance(node, str) and node.startswith('{"') and random.random() < 0.9:
        return json.dumps(value(random, json.loads(node)))
    if type(node) is int and random.random() < 0.6:
        return near(random, node)
    if isinstance(node, str) and random.random() < 0.3:
        return re.sub(r"\d+", lambda digits: str(near(random, int(digits[0]))), node)
    return random.choice([random.choice(VALUES), random.choice(TEXTS), _some_part(random, whole)])


def _some_part(random, node):
    while isinstance(node, dict | list) and node and random.random() < 0.8:
        node = random.choice(list(node.values()) if isinstance(node, dict) else node)
    return node


def json_file(random, content):
    return json.dumps(value(random, json.loads(content))).encode()


def json_lines(random, content):
    lines = content.splitlines()
    at = random.randrange(len(lines))
    lines[at] = random.choice([json_file, text])(random, lines[at])
    return b"\n".join(lines)


def text(random, content):
    words = re.split(r"(\W)", content.decode())
    at = random.randrange(len(words))
    words[at : at + random.randrange(2)] = [random.choice(random.choice([MARKS, words]))]
    return "".join(words).encode(random.choice(["utf-8"] * 8 + ["utf-16", "cp1252"]), "replace")


def yaml_file(random, content):
    if random.random() < 0.4:
        return text(random, content)
    return json.dumps(value(random, YAML(typ="safe").load(content))).encode()


def gzipped(random, content):
    return gzip.compress(json_lines(random, gzip.decompress(content)), mtime=0)


def safetensors(random, content):
    """Changes the header, or one tensor in a way that leaves the file valid."""
    start = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:start]), content[start:]
    name = random.choice(list(header))
    if random.random() < 0.3 and "__metadata__" in header:
        header["__metadata__"] = value(random, header["__metadata__"])
    elif random.random() < 0.4 or name == "__metadata__":
        header = value(random, header)
    else:
        entry = header[name]
        stored = data[slice(*entry["data_offsets"])]
        if stored.startswith(b'{"'):
            stored = json_file(random, stored)
            entry["shape"] = [len(stored)]
        elif random.random() < 0.4:
            stored = raw(random, stored)
        elif random.random() < 0.4:
            entry["dtype"] = random.choice(list(DTYPE_BYTES))
        else:
            entry["shape"] = _reshaped(random, entry["shape"])
        size = math.prod(entry["shape"]) * DTYPE_BYTES[entry["dtype"]]
        entry["data_offsets"] = [len(data), len(data) + size]
        data += stored.ljust(min(size, 1 << 16), b"\1")
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


def _reshaped(random, shape):
    shape, count = list(shape), math.prod(shape)
    longer = [max(0, near(random, length)) if random.random() < 0.5 else length for length in shape]
    others = [[], [count], [count, 1], [1, *shape], [0, *longer], [*longer, 0], shape[::-1]]
    return random.choice([longer, longer, *others])


def zip_file(random, content):
    """Changes one entry, under a checksum that fits."""
    with zipfile.ZipFile(io.BytesIO(content)) as source:
        entries = {name: source.read(name) for name in source.namelist()}
    weights = [8 if re.search(r"\.(pkl|h5|npy|json)$", name) else 1 for name in entries]
    [name] = random.choices(list(entries), weights)
    if random.random() < 0.1:
        entries[random.choice(TEXTS) + random.choice(["", name[-4:]])] = entries.pop(name)
    else:
        entries[name] = mutated(random, name, entries[name])
    stream = io.BytesIO()
    method = random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    with zipfile.ZipFile(stream, "w") as target:
        for name, data in entries.items():
            target.writestr(zipfile.ZipInfo(name), data, method)
    return stream.getvalue()


def pickles(random, content):
    """Changes one opcode, among all the pickles that the file starts with."""
    stream, codes = io.BytesIO(content), []
    while content[stream.tell() : stream.tell() + 1] == pickle.PROTO:
        codes += [(found, at, stream.tell()) for _, found, at in pickletools.genops(stream)]
    found, start, end = random.choice(codes)
    if type(found) is int and content[start] in b"KMJ" and random.random() < 0.7:
        new = pickle.dumps(near(random, found), 2)[2:-1]
    else:
        other = content[slice(*random.choice(codes)[1:])]
        literal = pickle.dumps(random.choice(VALUES[:-1] + TEXTS), 2)[2:-1]
        bare = random.choice([op.code for op in pickletools.opcodes if not op.arg]).encode("latin1")
        new = random.choice([b"", other, literal, bare])
        # Popping a value and pushing another leaves the rest of the pickle making sense.
        new = random.choice([b"", content[start:end], content[start:end] + pickle.POP]) + new
    return content[:start] + new + content[end:]


def npy(random, content):
    end = 10 + int.from_bytes(content[8:10], "little")
    header = ast.literal_eval(content[10:end].decode())
    header = value(random, header | {"shape": list(header["shape"])})
    if isinstance(header.get("shape"), list):
        header["shape"] = tuple(header["shape"])
    if random.random() < 0.2:
        header["descr"] = random.choice([">f8", "O", "V0", "(2,)f4", "f4,f4", "U0", "g", [("a",)]])
    encoded = ascii(header).encode()
    return content[:8] + struct.pack("<H", len(encoded)) + encoded + content[end:]


def protobuf(random, content):
    """Changes one field at any depth, and the lengths around it."""
    fields = _fields(content)
    at = random.choice(range(len(fields)) if random.random() < 0.7 else range(len(fields))[-3:])
    tag, found = fields[at]
    roll = random.random()
    if roll < 0.1:
        fields[at : at + 1] = [fields[at]] * random.choice([0, 0, 2])
    elif roll < 0.2:
        fields[at] = random.randrange(1, 16) << 3 | tag & 7, found
    elif tag & 7 == 0:
        fields[at] = tag, near(random, found) % 2**64
    else:
        try:
            fields[at] = tag, protobuf(random, found)
        except (IndexError, KeyError):
            word = random.choice(TEXTS).encode(errors="surrogatepass")
            fields[at] = tag, random.choice([word, raw(random, found)])
    return b"".join(_varint(tag) + _field(tag, found) for tag, found in fields)


def _fields(message):
    fields, position = [], 0

    def number():
        nonlocal position
        start = position
        while message[position] >= 0x80:
            position += 1
        position += 1
        return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(message[start:position]))

    while position < len(message):
        if (tag := number()) & 7 == 0:
            fields.append((tag, number()))
            continue
        size = number() if tag & 7 == 2 else {1: 8, 5: 4}[tag & 7]
        if (position := position + size) > len(message):
            raise IndexError
        fields.append((tag, message[position - size : position]))
    return fields


def _field(tag, found):
    return _varint(found) if tag & 7 == 0 else _varint(len(found)) * (tag & 7 == 2) + found


def _varint(number):
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


def gguf(random, content):
    """Changes one value, or the shape, type or offset of one tensor. Each follows its name."""
    names = [
        match.end()
        for match in re.finditer(rb"(.)\0{7}([\w.]+\.[\w.]+)", content, re.DOTALL)
        if match[1][0] == len(match[2])
    ]
    at = random.choice(names)
    kind = int.from_bytes(content[at : at + 4], "little")
    roll = random.random()
    if roll < 0.15:
        return content[: at - 1] + b"_" + content[at:]
    if roll < 0.35 and kind in (4, 5, 6):  # among the types of four bytes
        return content[:at] + bytes([random.choice([4, 5, 6])]) + content[at + 1 :]
    if kind == 6:
        number = random.choice([0, -1, 1, 1e-45, 0.5, 3e38, math.inf, math.nan])
        return content[: at + 4] + struct.pack("<f", number) + content[at + 8 :]
    # The kind of a tensor is its number of axes.
    at += 4 if kind > 2 else random.choice([4, 8, 4 + 8 * kind - 8, 4 + 8 * kind, 8 + 8 * kind])
    at += random.choice([0, 4, 12, 20]) if kind in (8, 9) else 0
    number = near(random, int.from_bytes(content[at : at + 4], "little")) % 2**32
    return content[:at] + struct.pack("<I", number) + content[at + 4 :]


def hdf5(random, content):
    """Adds or replaces one object, through h5py."""
    stream = io.BytesIO(content)
    with h5py.File(stream, "r+") as root:
        names = ["vars", "optimizer/w", "model_weights", b"\xff"]
        root.visit(names.append)
        name = random.choice(names)
        if isinstance(name, str) and name in root:
            del root[name]
        kinds = [">f4", "V2", "S3", "?", "i1", "c8", "g", "f4,f4", "(2,)f4", h5py.string_dtype()]
        if random.random() < 0.3:
            links = [h5py.SoftLink("/"), h5py.ExternalLink("other.h5", "/"), root]
            root[name] = random.choice([*links, np.dtype("f4"), h5py.Empty("f4")])
        else:
            shape = [random.choice(EDGES[:9] * 3 + EDGES) for _ in range(random.randrange(4))]
            packing = random.choice([{}, {"chunks": True}, {"compression": "gzip"}])
            dataset = root.create_dataset(name, shape, random.choice(kinds), **packing)
            dataset.attrs["dtype"] = random.choice(["bfloat16", [1, 2]])
    return stream.getvalue()


BY_NAME = {
    r"\.json$": json_file,
    r"\.jsonl$": json_lines,
    r"\.yaml$": yaml_file,
    r"\.(csv|tsv|txt|jinja)$": text,
    r"\.gz$": gzipped,
    r"\.safetensors$": safetensors,
    r"\.(pt|npz|keras)$": zip_file,
    r"\.(pkl|bin)$": pickles,
    r"\.npy$": npy,
    r"\.(onnx|model)$": protobuf,
    r"\.gguf$": gguf,
    r"\.h5$": hdf5,
}

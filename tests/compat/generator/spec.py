"""The formats as the docs give them, without the product's code."""

import ctypes
import hashlib
import hmac
import re
import struct

_xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
_xxh3.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]
_xxh3.restype = ctypes.c_uint64


def xxh3(data, seed=0):
    return _xxh3(data, len(data), seed)


def u32(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def u64(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def field(value):
    data = value if isinstance(value, bytes) else str(value).encode()
    return u64(len(data)) + data


def sha256(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def envelope(name, record, version=1):
    checksum = xxh3(record, xxh3(name.encode(), version))
    return b"SCOB" + u32(version) + u64(len(record), checksum) + record


def salt_tag(salt):
    return sha256(field("salt"), field(salt))[:8]


def fleet_hash(secret, purpose, subject):
    return hmac.digest(secret.encode(), purpose.encode() + b"\0" + subject, "sha256")


def holder_of(secret, address):
    return fleet_hash(secret, "address", address.encode())[:8].hex()


def block_node(namespace, manifest, key):
    return prefix_key(namespace, manifest, {"tokens": [[0]], "salt": key, "marks": []}, 1, "block")


def prefix_key(namespace, manifest, prompt, length, kind="prefix"):
    key = sha256(*map(field, [kind, namespace, manifest_id(manifest), prompt["salt"]]))
    step = manifest.get("block_tokens", 256)
    for begin in range(0, length, step):
        block = range(begin, min(begin + step, length))
        tokens = u32(*(sequence[position] for position in block for sequence in prompt["tokens"]))
        marks = [u64(at, count) + field(digest) for at, count, digest in prompt["marks"] if at in block]
        key = sha256(key, field(tokens), u64(len(marks)), *marks)
    return key


def tensors_of(manifest):
    """With `layers` expanded, in the order of their numbers on the wire."""
    tensors = []
    for entry in manifest["tensors"]:
        layers = entry.get("layers", 1)
        for layer in range(layers) if isinstance(layers, int) else layers:
            tensors.append(entry | {"name": entry["name"].replace("{layer}", str(layer))})
    return sorted(tensors, key=lambda tensor: re.sub(r"\d+", lambda run: run[0].zfill(20), tensor["name"]))


def _axis(axis):
    if isinstance(axis, str):
        return axis
    ((kind, count),) = ({"fixed": axis} if isinstance(axis, int) else axis).items()
    return f"{kind}({count})"


def _bits(number):
    return number and struct.unpack("<Q", struct.pack("<d", number))[0]


def _storage_pairs(tensor, storage):
    if tensor["dtype"][0] in "iu" or tensor.get("store") == "exact":
        return []
    shared = {} if tensor["role"] == "state" else storage
    by_role = {"key": storage.get("cache_type_k"), "value": storage.get("cache_type_v")}
    bound = tensor.get("max_error", shared.get("max_error"))
    store = tensor.get("store") or by_role.get(tensor["role"]) or (bound and "q4_0")
    has_groups = store not in (None, "f32", "f16", "bf16")
    return [
        ("tensor.store", store),
        ("tensor.kv_storage", None if store else shared.get("kv_storage")),
        (
            "tensor.transform",
            "true" if has_groups and tensor.get("transform", shared.get("transform")) else None,
        ),
        ("tensor.max_error", _bits(bound)),
    ]


def manifest_id(manifest):
    identity, storage = manifest["identity"], manifest.get("storage", {})
    pairs = [
        ("statecache.manifest", 1),
        *((name, identity.get(name)) for name in ("weights", "engine", "adapter")),
    ]
    if isinstance(identity.get("precision"), dict):
        policy = identity["precision"]["policy"]
        pairs += [("precision.tier", policy.get("tier", "declared"))]
        pairs += [("precision.cap", cap) for cap in sorted(policy.get("caps", []))]
        for rule in policy.get("engine", []):
            pairs += [(f"precision.{name}", rule[name]) for name in ("match", "weight", "activation")]
    for axis, place in sorted(identity.get("topology", {}).items()):
        if place["size"] > 1:
            pairs += [
                ("topology.axis", axis),
                ("topology.size", place["size"]),
                ("topology.rank", place["rank"]),
            ]
    for name, value in sorted(identity.get("extra", {}).items()):
        pairs += [("extra.name", name), ("extra.value", value)]
    pairs += [("batch", manifest.get("batch", 1)), ("block_tokens", manifest.get("block_tokens", 256))]
    pairs += [(name, storage.get(name)) for name in ("kv_storage", "cache_type_k", "cache_type_v")]
    pairs += [("transform", "true" if storage.get("transform") else None)]
    pairs += [("max_error", _bits(storage.get("max_error")))]
    for tensor in tensors_of(manifest):
        presence = tensor.get("presence")
        pairs += [(f"tensor.{name}", tensor[name]) for name in ("name", "role", "dtype")]
        pairs += [("tensor.axis", _axis(axis)) for axis in tensor["shape"]]
        pairs += _storage_pairs(tensor, storage)
        pairs += [
            ("tensor.window", tensor.get("window")),
            ("tensor.presence", presence if presence == "optional" else None),
            ("tensor.prefix_at_least", presence["prefix_at_least"] if isinstance(presence, dict) else None),
        ]
    return sha256(*(field(tag) + field(value) for tag, value in pairs if value is not None))

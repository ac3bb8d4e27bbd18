"""Random damage to files, and a cap on the time and memory that reading them may take."""

import json
import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

CPU_SECONDS = 10
MEMORY_BYTES = 2**30

_NUMBERS = (0, 1, -1, 3, 4096, 10**6, 10**9, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1)
_NAMES = ("", ".", "x", "\0", "\ud800", "a" * 300)
_WORDS = (*_NAMES, *(f"{name}.safetensors" for name in _NAMES), "{0}%s", "F4", "U8", "int8")
_OTHERS = (
    None,
    True,
    False,
    0.5,
    float("nan"),
    float("inf"),
    10**30,
    [],
    {},
    [[]],
    [None],
    {"": {}},
)
_DTYPES = (
    torch.uint8,
    torch.int64,
    torch.bool,
    torch.float64,
    torch.float8_e4m3fn,
    torch.complex64,
)


@contextmanager
def capped():
    """The time is CPU time, so that a busy machine changes nothing."""
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("over the cap on time"))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY_BYTES, limits[1]))
    try:
        yield
    except Exception as error:
        # A reader may have put the allocator's error inside a refusal.
        cause = error
        while cause is not None:
            if isinstance(cause, MemoryError) or "allocate memory" in str(cause):
                pytest.fail("over the cap on memory")
            cause = cause.__context__
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def damage_bytes(random, path, header_bytes=None):
    """Each of these functions changes one thing, and says what."""
    data = bytearray(path.read_bytes())
    start = random.randrange(header_bytes or len(data))
    number = (random.choice(_NUMBERS) % 2**64).to_bytes(8, "little")
    end, new = random.choice(
        [
            (start + 1, random.randbytes(1)),
            (start + 1, bytes([random.randrange(13)])),
            (start + 4, number[:4]),
            (start + 8, number),
            (start + 1, b""),
            (start, random.randbytes(3)),
            (len(data), b""),
        ]
    )
    data[start:end] = new
    path.write_bytes(data)
    return f"{path.name}[{start}:{end}] = {new}"


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def damage_tree(random, tree, other_keys=()):
    holder, key = random.choice([*_places(tree), *((tree, key) for key in other_keys)])
    if key not in other_keys and random.random() < 0.1:
        del holder[key]
        return f"no {key!r}"
    other_holder, other_key = random.choice(list(_places(tree)))
    borrowed = json.loads(json.dumps(other_holder[other_key]))
    holder[key] = random.choice(random.choice([_NUMBERS, _NUMBERS, _WORDS, _OTHERS, [borrowed]]))
    return f"{key!r} = {holder[key]!r:.60}"


def damage_json(random, path, other_keys=()):
    tree = json.loads(path.read_text())
    change = damage_tree(random, tree, other_keys)
    path.write_text(json.dumps(tree))
    return f"{path.name}: {change}"


def damage_safetensors_header(random, path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    if random.random() < 0.3:
        return damage_bytes(random, path, end)
    tree = json.loads(data[8:end])
    change = damage_tree(random, tree)
    header = json.dumps(tree).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    return f"{path.name}: {change}"


def damage_tensors(random, tensors):
    """The file stays well formed, so this reaches the checks behind those of safetensors."""
    name, other = random.sample(sorted(tensors), 2)
    tensor = tensors.pop(name)
    parts = name.split(".")
    parts[random.randrange(len(parts))] = random.choice(["", "999999999", "-1", *other.split(".")])
    name, tensor = random.choice(
        [
            (".".join(parts), tensor),
            (name, tensors[other].clone()),
            (name, torch.ones(tensor.shape).to(random.choice(_DTYPES))),
            (name, tensor.reshape(random.choice([(-1,), (1, -1), (1, *tensor.shape)]))),
            (name, tensor.new_empty(random.choice([(0,), (0, 0), (2**40, 0), (0, 2**40)]))),
            (name, tensor.flatten()[0].clone()),
        ]
    )
    tensors[name] = tensor
    return f"{name} = {tensor.dtype} {list(tensor.shape)}"

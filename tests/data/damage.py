"""Seeded ways to spoil a file, for the tests that every reader gives a result or a message."""

import json

from energy_models.errors import InputError

ODD_VALUES = [
    None,
    True,
    "false",
    "",
    "x" * 300,
    0,
    -1,
    0.001,
    2**31 - 1,
    10**400,
    float("nan"),
    [],
    [0, 1],
    {},
    {"a": []},
]


def damaged(content, rng):
    if rng.random() < 0.3:
        return content[: rng.integers(len(content))]
    altered = bytearray(content)
    reach = min(len(content), rng.choice([24, 128, 1 << 20]))  # headers are where parsers fail
    for position in rng.integers(reach, size=rng.integers(1, 4)):
        altered[position] = rng.integers(256)
    return bytes(altered)


def mistyped(content, rng):
    """A slip that leaves text readable."""
    at = rng.integers(len(content))
    return content[:at] + bytes([rng.choice(list(b'019-.,;=[{\t\n "#a\\'))]) + content[at + rng.integers(2) :]


def revalued(content, rng):
    """Valid JSON in which one entry is missing, or has a value of another kind."""

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    found = list(places(root := json.loads(content)))
    node, key = found[rng.integers(len(found))]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return json.dumps(root).encode()


def refusals(path, read, rng, spoilers=(damaged, mistyped), trials=100):
    """The messages with which `read` refuses spoilt forms of a file. Any other exception fails the test."""
    content, messages = path.read_bytes(), []
    read()
    for trial in range(trials):
        path.write_bytes(spoilers[trial % len(spoilers)](content, rng))
        try:
            read()
        except InputError as error:
            messages.append(str(error))
    return messages


def assert_named(messages, name):
    assert messages
    assert [message for message in messages if str(name) not in message] == []

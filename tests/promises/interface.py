"""What the last release's README and guides show, with its signatures, and what has broken since.

At each release, `python -m tests.promises.interface` writes the snapshot anew.
"""

import argparse
import enum
import inspect
import json
import re
import sys
import types
from pathlib import Path
from typing import NamedTuple

import energy_models
from energy_models import cli, tasks
from energy_models.tasks.lookup import find_task
from energy_models.training.settings import flatten

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("interface.json")
RESULTS = {
    "em.Descent",
    "em.Problem",
    "em.Run",
    *(f"em.nn.{name}" for name in ("Broadcast", "Classification", "Encoded", "Reading", "Write")),
}
RETURNED = "Run Status Monotonicity StepRule Dataset Reading Census Curvature Barrier Plane Sweep Alignment Activations"
"""The manual uses these classes' members without naming the class."""
TUNED = ("em.AdamW", "em.Task", "em.tasks.")
"""Their defaults, and those of flags, may be tuned: a run stores every setting."""


class Break(NamedTuple):
    name: str
    argument: str
    fault: str


def public_names(module=energy_models, prefix="em"):
    for name in module.__all__:
        if isinstance(value := getattr(module, name), types.ModuleType):
            yield from public_names(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def _members(kind):
    """The public methods, properties and declared fields that a class has from this library."""
    ours = [parent for parent in kind.__mro__ if parent.__module__.startswith("energy_models")]
    names = {name for parent in ours for name in (*vars(parent), *inspect.get_annotations(parent))}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def _default(value):
    """Spelt the same under every version of Python and JAX."""
    plain = isinstance(value, bool | int | float | str | tuple | list | types.NoneType)
    return repr(value) if plain else getattr(value, "__name__", "...")


def parameters(function):
    """As in a `def`: "name", "name=default", "*" before the keyword-only ones, and "*args" or "**kwargs"."""
    found = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(word.startswith("*") for word in found):
            found.append("*")
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        found.append(stars + one.name + ("" if one.default is one.empty else f"={_default(one.default)}"))
    return [word for word in found if word != "self"]


def _users_make(name, kind):
    """The classes of results are public for their fields, and may gain more."""
    is_result = name in RESULTS or name.startswith("em.analysis.")
    return not (is_result or issubclass(kind, Exception) or getattr(kind, "_is_protocol", False))


def _python():
    for name, value in public_names():
        if isinstance(value, enum.EnumType):
            yield from ((f"{name}.{member.name}", [f"value={member.value}"]) for member in value)
        elif not isinstance(value, type):
            yield name, parameters(value) if callable(value) else []
        else:
            # Flax's metaclass hides a module's signature behind (*args, **kwargs).
            maker = value.__new__ if issubclass(value, tuple) else value.__init__
            words = [] if maker is object.__init__ else parameters(maker)
            words = [re.sub("=.*", "=...", word) if name.startswith(TUNED) else word for word in words]
            yield name, [word for word in words if word != "_cls"] if _users_make(name, value) else []
            for member in {"prepare", "terms"} & {*dir(value)} if name.startswith("em.tasks.") else _members(value):
                method = getattr(value, member, None)
                yield f"{name}.{member}", parameters(method) if inspect.isroutine(method) and callable(method) else []


def _commands():
    (commands,) = (action for action in cli.build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        flags = [(flag, action.required) for action in parser._actions for flag in action.option_strings]
        yield f"energy-models {name}", ["*", *(flag if required else f"{flag}=..." for flag, required in flags)]
    for name in (*tasks.BUILT_IN, "treat"):
        flags = [f"--{key.replace('_', '-')}=..." for key in flatten(find_task(name))]
        yield f"energy-models train {name}".replace("train treat", "treat RUN"), ["*", *flags]


def current():
    return dict(sorted([*_python(), *_commands()]))


def _code_words(text):
    """The names in a page's code, with dashes for underscores, and each dotted one also in its parts."""
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", text, re.DOTALL)).replace("_", "-")
    words = {re.sub(r"^-+|(?<![a-z])no-", "", word) for word in re.findall(r"[\w.-]+", code)}
    return words | {part for word in words for part in word.split(".")}


def _word(name):
    return name.replace("_", "-").lstrip("-*").partition("=")[0]


def shown(interface, manual):
    """The part of the interface that a manual names. A Python signature counts whole, and flags one by one."""
    words = _code_words(manual) | {"call--", "RUN", *RETURNED.split()}

    def is_shown(name):
        parts = [
            part for part in re.split(r"[ .]", name)[1:] if not inspect.ismodule(getattr(energy_models, part, None))
        ]
        return {*map(_word, parts)} <= words

    def arguments(name):
        by_keyword = name.startswith(("energy-models", "em.tasks.")) and "*" in interface[name]
        return [word for word in interface[name] if not by_keyword or word == "*" or _word(word) in words]

    return {name: arguments(name) for name in interface if is_shown(name)}


def breaks(old, new):
    """What would stop a program that was written against `old` from working with `new`."""
    found = [Break(name, "", "is gone") for name in old if name not in new]
    for name in old.keys() & new.keys():
        before, after = _by_position(old[name]), _by_position(new[name])
        found += [
            Break(name, word, "has another position") for at, word in enumerate(before) if after[at:][:1] != [word]
        ]
        # A required argument may gain a default, and a keyword may gain a position.
        kept = {"*", *new[name], *(word.partition("=")[0] for word in new[name])}
        found += [Break(name, word, "is gone or has changed") for word in old[name] if word not in kept]
        added = [word for word in new[name] if word not in old[name] and "=" not in word and word[0] != "*"]
        found += [Break(name, word, "is now required") for word in added]
    return sorted(found)


def _by_position(words):
    end = next((place for place, word in enumerate(words) if word.startswith("*")), len(words))
    return [word.partition("=")[0] for word in words[:end]]


def without_upgrade_step(found, changelog):
    """The breaks that no item or table row of the changelog's first section names, with their arguments, as code."""
    section = re.split(r"^## ", changelog, flags=re.MULTILINE)[1]
    steps = [_code_words(step) for step in re.split(r"\n(?=- | *\|)", section)]

    def names(one):
        return {
            _word(re.split(r"[ .]", one.name.removesuffix(" RUN").removesuffix(".__call__"))[-1]),
            _word(one.argument),
        } - {""}

    return [one for one in found if not any(names(one) <= step for step in steps)]


def unexplained_breaks():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    return without_upgrade_step(breaks(stored(), current()), changelog)


def stored():
    return json.loads(SNAPSHOT.read_text(encoding="utf-8"))


def write(pages):
    released = shown(current(), "\n".join(page.read_text(encoding="utf-8") for page in pages))
    lines = (f"{json.dumps(name)}: {json.dumps(words)}" for name, words in released.items())
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    if broken := unexplained_breaks():
        sys.exit("\n".join(["These breaks have no upgrade step in CHANGELOG.md:", *map(" ".join, broken)]))
    write([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])

"""Tells which of the files in a folder are the node table, the edge table and a table of labels."""

import contextlib
import dataclasses
import re

from energy_models.data import columns, tables
from energy_models.data.blobs import DECOMPRESSORS
from energy_models.data.files import Files
from energy_models.data.graphs import headers
from energy_models.data.graphs.rows import read_text
from energy_models.data.text import decode, visible
from energy_models.errors import InputError

TABLE_NAME = re.compile(r"(?:.*/)?([^/]*)\.(csv|tsv|tab|txt|edgelist|edges)(?:\.gz|\.xz|\.bz2)?", re.I)
MAX_SNIFFED = 32  # files whose names tell nothing and whose headers are read
ROLE_WORDS = {
    "edge": {"edges", "edge", "edgelist", "links", "relationships", "relations", "rels"},
    "label": {"labels", "label", "classes", "targets", "target"},
    "node": {"nodes", "node", "nodelist", "vertices", "vertex", "features"},
}
Found = dict[str, list[int]]  # the candidates for each role


@dataclasses.dataclass(frozen=True)
class _Candidate:
    index: int
    role: str | None  # by the file's name
    family: tuple[str, ...]  # the rest of its name


def find_tables(files: Files, beside_images: bool) -> Found | None:
    """The tables in a folder or archive, if one is of edges."""
    found = _roles(files, _candidates(files))
    if beside_images:  # links.txt may say where they came from
        found["edge"] = [index for index in found["edge"] if headers.names_ends(_head(files, index))]
    return found if found["edge"] else None


def find_partners(files: Files, name: str) -> Found | None:
    """The tables that belong with the file `name`: those named like it, or else those whose headers fit."""
    candidates = _candidates(files)
    own = next((candidate for candidate in candidates if files.paths[candidate.index] == name), None)
    if own is None:
        return None
    text = _head(files, own.index)
    if own.role not in ("node", "edge") and _has(text, columns.BAG_NAMES[0]):
        return None
    found = _roles(files, [other for other in candidates if other.family == own.family])
    if not (found["node"] and found["edge"]):
        paired = {other.family for other in candidates if other.role == own.role}
        found = _roles(files, [other for other in candidates if other is own or _may_belong(own, other, paired)])
    role = next((role for role, indices in found.items() if own.index in indices), None)
    if role is None or not found["edge"]:
        return {"node": [own.index], "edge": [], "label": []} if _is_lone_node_table(own, text) else None
    is_sure = own.role or headers.names_ends(text) or _has(text, headers.NODE_IDS)
    if not is_sure and _has(text, columns.BAG_NAMES[1]):
        return None
    return {**found, role: [own.index]}


def only(files: Files, found: Found, role: str) -> int | None:
    if len(found[role]) > 1:
        names = ", ".join(sorted(files.paths[index] for index in found[role])[:8])
        advice = "Join them, with a column 'relation' if they differ in kind" if role == "edge" else "Keep one"
        raise InputError(f"{files.name}: has several {role} tables ({names}). {advice}, or give the path of one.")
    if not found[role] and role != "label":
        other = files.describe((found["node"] or found["edge"])[0])
        raise InputError(f"{other}: has no {role} table beside it. Name the two alike, as nodes.csv and edges.csv.")
    return next(iter(found[role]), None)


def _may_belong(own: _Candidate, other: _Candidate, paired: set[tuple[str, ...]]) -> bool:
    """a_edges.csv is not for b_nodes.csv, but it may be for a plain nodes.csv, unless there is an a_nodes.csv."""
    if not (own.role and other.role):
        return True
    return other.role != "label" and other.family not in paired and not (own.family and other.family)


def _is_lone_node_table(own: _Candidate, text: str) -> bool:
    return own.role == "node" and _has(text, headers.NODE_IDS) and not _has(text, columns.BAG_NAMES[1])


def _candidates(files: Files) -> list[_Candidate]:
    candidates = []
    for index, path in enumerate(files.paths):
        if not (match := TABLE_NAME.fullmatch(path)):
            continue
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", f"{match[1]} {match[2]}").lower())
        role = next((role for role, names in ROLE_WORDS.items() if names.intersection(words)), None)
        role = role or ("label" if "graphs" in words else None)
        plain = {"graph", "graphs", "list", "csv", "tsv", "tab", "txt"}.union(*ROLE_WORDS.values())
        if role or match[2].lower() != "txt" or not re.search("readme|licen[cs]e", match[1], re.I):
            candidates.append(_Candidate(index, role, tuple(word for word in words if word not in plain)))
    return candidates


def _roles(files: Files, candidates: list[_Candidate]) -> Found:
    """By name. A role that no name claims goes to the tables whose headers fit it."""
    found: Found = {role: [one.index for one in candidates if one.role == role] for role in ROLE_WORDS}
    if found["node"] and found["edge"]:
        return found
    heads = {one.index: _head(files, one.index) for one in [one for one in candidates if not one.role][:MAX_SNIFFED]}
    found["edge"] = found["edge"] or [index for index, text in heads.items() if headers.names_ends(text)]
    rest = {index: text for index, text in heads.items() if not headers.names_ends(text)}
    if not found["node"]:
        known = [index for index, text in rest.items() if _has(text, headers.NODE_NAMES)]
        with_ids = [index for index in known if _has(rest[index], headers.NODE_IDS)]
        found["node"] = with_ids or known
        if with_ids and not found["label"]:
            found["label"] = [at for at in known if at not in with_ids and _has(rest[at], headers.GRAPH_IDS[0])]
    if not found["node"]:  # node_labels.csv may be all there is
        found["node"], found["label"] = found["label"] or (list(rest) if len(rest) == 1 else []), []
    return found


def _has(text: str, names: tuple[str, ...]) -> bool:
    wanted = set(map(tables.key, names))
    return any(keys & wanted for keys in headers.first_keys(text))


def _head(files: Files, index: int) -> str:
    """The start of a file, or nothing if it is not text."""
    with contextlib.suppress(InputError):
        content = files.head(index, tables.HEAD_BYTES)
        if content.startswith(tuple(DECOMPRESSORS)):
            return read_text(files, index)[: tables.HEAD_BYTES]
        for cut in range(4):  # it may end inside a character
            with contextlib.suppress(InputError):
                return visible(decode(content[: len(content) - cut], ""))
    return ""

"""Writes the API reference, and the tables of the results page. `make docs`."""

import re
from pathlib import Path

from docs import reference
from results.tables import TABLES

DOCS = Path(__file__).parent
_TABLE = re.compile(r"^<!-- table: (\w+) -->\n(?:\|.*\n)*", re.MULTILINE)


def pages() -> dict[Path, str]:
    """What each generated page should hold. In results.md, only the table under each marker is replaced."""
    results = (DOCS / "results.md").read_text(encoding="utf-8")
    results = _TABLE.sub(lambda found: f"<!-- table: {found[1]} -->\n{TABLES[found[1]]()}", results)
    return {DOCS / "api.md": reference.page(), DOCS / "results.md": results}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

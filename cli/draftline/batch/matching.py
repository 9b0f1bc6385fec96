"""Finds each row's stored result, even after the input has been sorted, corrected or shortened.

The index is a temporary SQLite database, so memory does not grow with the rows.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator

from draftline.batch import fingerprint
from draftline.batch.results import Result, ResultFile, Results
from draftline.batch.rows import Row

_TABLES = """
    CREATE TABLE stored(
        file, offset, hash UNIQUE, id, digest, question, source, is_first_release, row,
        PRIMARY KEY(file, offset)
    );
    CREATE INDEX by_row ON stored(row, file);
    CREATE INDEX by_digest ON stored(digest, row);
    CREATE INDEX by_question ON stored(question, row);
    CREATE INDEX by_source ON stored(source, row);
    CREATE INDEX by_id ON stored(row, id) WHERE source IS NULL;
    CREATE TABLE rows(number INTEGER PRIMARY KEY, digest, first_release_digest, question, source);
"""
_SAME_PLACE = "by_digest WHERE digest = :digest"
_LIKENESSES = (
    # The strongest first, so that rows with the same prompt keep their own answers. An answer that was
    # redone stands after the one that it replaces.
    (f"{_SAME_PLACE} AND (source IS NULL OR source = :source)", "DESC"),
    ("by_source WHERE source = :source", "ASC"),
    (_SAME_PLACE, "DESC"),
    ("by_digest WHERE digest = :first_release_digest AND is_first_release", "DESC"),
    ("by_question WHERE question = :question", "ASC"),
)
_REPLACED = 2


class Matching:
    """Gives each stored answer to at most one row. Rows are numbered from 1."""

    def __init__(self, results: Results) -> None:
        self._files = [results.ordered, results.early, results.replaced]
        self._index = sqlite3.connect("")
        self._index.row_factory = sqlite3.Row
        self._index.executescript(_TABLES)

    def close(self) -> None:
        self._index.close()

    def add(self, file: ResultFile, offset: int, result: Result, number: int | None = None) -> None:
        """Indexes a result. With a row's `number`, it takes the place of that row's earlier result."""
        source, given = result.get("source"), result.get("id")
        self._index.execute("UPDATE stored SET row = NULL WHERE row = ?", [number])
        self._index.execute(
            "INSERT OR IGNORE INTO stored VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                self._files.index(file),
                offset,
                None if number else hashlib.sha256(ascii(result).encode()).digest()[:16],
                given if isinstance(given, int) and abs(given) < 2**63 else None,
                result["fingerprint"].rpartition(":")[2],
                source and str(source).partition(":")[0],
                source and str(source),
                "tool_calls" not in result,
                number,
            ],
        )

    def match(self, rows: Iterable[Row]) -> None:
        for number, row in enumerate(rows, 1):
            if not row.error:
                digest, source = fingerprint.of_row(row, "").rpartition(":")[2], fingerprint.source_of(row)
                digests = digest, fingerprint.first_release_digest(row), source.partition(":")[0], source
                self._index.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", [number, *digests])
        for files in (f"file < {_REPLACED}", f"file = {_REPLACED}"):
            for likeness, order in _LIKENESSES:
                for unmatched in self._index.execute("SELECT * FROM rows"):
                    self._index.execute(
                        f"""UPDATE stored SET row = :number
                        WHERE NOT EXISTS (SELECT 1 FROM stored WHERE row = :number) AND rowid = (
                            SELECT rowid FROM stored INDEXED BY {likeness} AND row IS NULL AND {files}
                            ORDER BY rowid {order} LIMIT 1
                        )""",
                        dict(unmatched),
                    )
        self._match_renumbered(rows)

    def result_of(self, number: int) -> Result | None:
        found = self._index.execute("SELECT file, offset FROM stored WHERE row = ?", [number]).fetchone()
        return self._files[found["file"]].at(found["offset"]) if found else None

    def row_at(self, file: ResultFile, offset: int) -> int | None:
        """Returns the number of the row that has this result, if any does."""
        query = "SELECT row FROM stored WHERE file = ? AND offset = ?"
        found = self._index.execute(query, [self._files.index(file), offset]).fetchone()
        return found["row"] if found else None

    def left_over(self, file: ResultFile) -> Iterator[Result]:
        """Yields the file's answers that no row has."""
        query = "SELECT offset FROM stored WHERE row IS NULL AND file = ? ORDER BY offset"
        return (file.at(offset) for (offset,) in self._index.execute(query, [self._files.index(file)]))

    def _match_renumbered(self, rows: Iterable[Row]) -> None:
        """Matches results that have no `source`, whose digest depends on the number that their row had.

        Each free number is tried, starting after the last one that fitted. Even a million tries for one row
        take less time than answering it.
        """
        free = "SELECT rowid, id, digest FROM stored INDEXED BY by_id WHERE source IS NULL AND row IS NULL"
        if not self._index.execute(f"{free} AND id > 0").fetchone():
            return
        last = 0
        for number, row in enumerate(rows, 1):
            if row.error or self._index.execute("SELECT 1 FROM stored WHERE row = ?", [number]).fetchone():
                continue
            digest_as = fingerprint.digest_as_number(row)
            tries = (
                one
                for part in ("id > ? ORDER BY id", "id <= ? ORDER BY id DESC")
                for one in self._index.execute(f"{free} AND {part}", [last])
            )
            if found := next((one for one in tries if digest_as(one[1]) == one[2]), None):
                self._index.execute("UPDATE stored SET row = ? WHERE rowid = ?", [number, found[0]])
                last = found[1]

"""Reads the texts of .txt, .jsonl, .csv and .tsv files."""

import contextlib
import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from quantize.data.keys import looks_like_labels
from rewrites.errors import QuantizeError, quoted

TEXT_SUFFIXES = (".txt", ".jsonl", ".csv", ".tsv")

# The first of these sets of columns that a record has holds its text.
_TEXT_COLUMNS = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis")),
    *(("question1", "question2"), ("question", "sentence"), ("question", "context"), ("query", "passage")),
    *(("prompt", "completion"), ("prompt", "response"), ("instruction", "output")),
    *(("text",), ("sentence",), ("content",), ("messages",), ("prompt",), ("document",), ("question",)),
)
_DELIMITERS = ",\t;|"
# A title may stand above the header.
_ROWS_TO_SEARCH = 8
_LONGEST_FIELD = 1 << 30


@dataclass(frozen=True)
class Text:
    """One line or record. An encoder reads `pair` as its second segment."""

    text: str
    pair: str | None = None
    # The name of the column of labels, and the class.
    label: tuple[str, int] | None = None


def texts_in(path: Path) -> Iterator[Text]:
    read = {".txt": _lines, ".jsonl": _json_lines}.get(path.suffix.lower(), _table)
    try:
        with path.open(encoding="utf-8-sig") as file:
            for text in read(file, path):
                if "\0" in text.text:
                    raise UnicodeError
                yield text
    except UnicodeError:
        raise QuantizeError(f"'{path}' is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise QuantizeError(f"cannot read '{path}' ({error.strerror}); check the path") from None


def _lines(file: TextIO, _: Path) -> Iterator[Text]:
    return (Text(line.removesuffix("\n")) for line in file)


def _json_lines(file: TextIO, path: Path) -> Iterator[Text]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        where = f"line {number} of '{path}'"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise QuantizeError(f"{where} is not JSON ({error}); give one object on each line") from None
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, dict):
            raise QuantizeError(f'{where} is no object; write one such as {{"text": "..."}} on each line')
        yield _text_of({_plain(key): value for key, value in record.items()}, where)


def _plain(column: str) -> str:
    return column.strip().lower()


def _columns_among(names: Iterable[str]) -> tuple[str, ...]:
    present = set(names)
    return next((columns for columns in _TEXT_COLUMNS if present.issuperset(columns)), ())


def _text_of(record: Mapping[str, Any], where: str) -> Text:
    columns = _columns_among(record) or tuple(key for key, value in record.items() if isinstance(value, str))
    if len(columns) != 1 and columns not in _TEXT_COLUMNS:
        raise QuantizeError(f"{where} has the keys {quoted(list(record))}; call the one with the text 'text'")
    texts = [_as_text(record[column], f"'{column}' in {where}") for column in columns]
    labels = [(key, str(value).strip()) for key, value in record.items() if looks_like_labels(key)]
    numbers = [(key, int(value.removesuffix(".0"))) for key, value in labels if _is_class(value)]
    return Text(texts[0], texts[1] if len(texts) > 1 else None, numbers[0] if numbers else None)


def _is_class(value: str) -> bool:
    return value.removesuffix(".0").isdecimal() and len(value) < 12


def _as_text(value: object, what: str) -> str:
    if isinstance(value, list):  # The messages of a chat.
        parts = (each.get("content") if isinstance(each, dict) else each for each in value)
        return "\n".join(_as_text(part, what) for part in parts)
    if not isinstance(value, str | None):
        raise QuantizeError(f"{what} is {value!r:.40}; give text there")
    return value or ""


def _table(file: TextIO, path: Path) -> Iterator[Text]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    lines = file.readlines()
    for start, line in enumerate(lines[:_ROWS_TO_SEARCH]):
        for delimiter in _DELIMITERS:
            header = list(
                map(_plain, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            )
            if not _columns_among(header):
                continue
            for number, row in _rows(lines[start + 1 :], delimiter, len(header) > 1, path):
                where = f"line {start + 1 + number} of '{path}'"
                if len(header) == 1:
                    row = [delimiter.join(row)]
                if any(cell.strip() for cell in row[len(header) :]):
                    raise QuantizeError(f"{where} has more columns than the header; put its text in quotes")
                yield _text_of(dict.fromkeys(header, "") | dict(zip(header, row, strict=False)), where)
            return
    if any(map(str.strip, lines)):
        first = next(filter(None, map(str.strip, lines)))
        raise QuantizeError(f"'{path}' starts with {first!r:.60}; give it a header with a column 'text'")


def _rows(lines: list[str], delimiter: str, has_columns: bool, path: Path) -> list[tuple[int, list[str]]]:
    """Return the rows that are not empty, each with the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=has_columns)
    with contextlib.suppress(csv.Error):
        return [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    if delimiter != "\t":
        raise QuantizeError(
            f"'{path}' has a stray quote {reader.line_num} lines below its header; write it twice, or close it"
        )
    # In plain TSV, as that of GLUE, a quote is a character like any other.
    return [(number, line.rstrip("\n").split("\t")) for number, line in enumerate(lines, 1) if line.strip()]

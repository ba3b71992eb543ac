"""A streaming reader for a UTF-8 JSON object that is too large for memory.

It accepts the same syntax as `json.loads`. ijson 3.6 rejects NaN and a byte order mark, and reports
no line number for a syntax error; its compiled parser also rejects a lone surrogate in a file name.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO

from pydantic_core import from_json

from workbench.common.errors import WorkbenchError
from workbench.common.validation import convert_json_errors

CHUNK_SIZE = 1 << 22  # characters
MAX_TOKEN_LENGTH = 12  # an error this close to the end of the buffer may be a truncated token
_WHITESPACE_PATTERN = re.compile(r"[ \t\n\r]*")
_DECODER = json.JSONDecoder()


def iterate_json_members(
    path: Path, streamed_key: str | None = None
) -> Iterator[tuple[str, int | None, Any]]:
    """Iterate over the members of the top-level object of a JSON file.

    Args:
        path: A UTF-8 file, with or without a byte order mark.
        streamed_key: The lower-case key of a list to read element by element. It matches in any
            letter case.

    Yields:
        (key, None, value) for each member. For the streamed list, the value is an empty list, and
        (key, index, element) follows for each element.

    Raises:
        WorkbenchError: If the file cannot be read, or is not a valid JSON object.
    """
    with (
        convert_json_errors(path),
        path.open(encoding="utf-8-sig", errors="surrogatepass", newline="") as file,
    ):
        parser = _BufferedParser(file)
        if parser.peek_character() == "[":
            raise WorkbenchError(f"{path}, at the top level: it must be an object, not a list.")
        for _ in parser.iterate_entries("{", "}"):
            key = parser.read_key()
            if key.strip().lower() == streamed_key and parser.peek_character() == "[":
                yield key, None, []
                for index in parser.iterate_entries("[", "]"):
                    yield key, index, parser.read_value()
            else:
                yield key, None, parser.read_value()
        if parser.peek_character():
            parser.raise_syntax_error("Extra data", parser.offset)


class _BufferedParser:
    """A JSON parser that holds only the unparsed part of the last chunk in memory."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.buffer = ""
        self.offset = 0  # of the next character in the buffer
        self.line = 1  # of the buffer's first character in the file
        self.column = 1

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while True:
            whitespace = _WHITESPACE_PATTERN.match(self.buffer, self.offset)
            self.offset = whitespace.end()  # type: ignore[union-attr]
            if self.offset < len(self.buffer) or not self._refill_buffer():
                return self.buffer[self.offset : self.offset + 1]

    def iterate_entries(self, opening: str, closing: str) -> Iterator[int]:
        """Yield the index of each entry between two brackets. The caller reads the entry."""
        self._consume_delimiter(opening)
        index = 0
        while self.peek_character() != closing:
            if index:
                self._consume_delimiter(",")
            yield index
            index += 1
        self._consume_delimiter(closing)

    def read_key(self) -> str:
        """Read a member's key and its colon."""
        if self.peek_character() != '"':
            message = "Expecting property name enclosed in double quotes"
            self.raise_syntax_error(message, self.offset)
        key = self.read_value()
        self._consume_delimiter(":")
        return key

    def read_value(self) -> Any:
        """Read one complete JSON value."""
        if self.peek_character() == "{":
            # An object without nested objects ends at the first brace. This parses it 4x as fast.
            while not (end := self.buffer.find("}", self.offset) + 1) and self._refill_buffer():
                pass
            with suppress(ValueError, TypeError):
                value = from_json(self.buffer[self.offset : end])
                self.offset = end
                return value
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.offset)
            except json.JSONDecodeError as error:
                may_be_truncated = self._is_near_end(error.pos) or "Unterminated" in error.msg
                if not (may_be_truncated and self._refill_buffer()):
                    self.raise_syntax_error(error.msg, error.pos)
            except ValueError:  # too many digits for an integer, which may be a truncated float
                if not (self.buffer[-1] in "0123456789.eE+-" and self._refill_buffer()):
                    raise
            else:
                if not (self._is_near_end(end) and self._refill_buffer()):
                    self.offset = end
                    return value

    def raise_syntax_error(self, message: str, offset: int) -> NoReturn:
        """Raise a `ValueError` with the line and column of a buffer offset."""
        line, column = self._locate_offset(offset)
        raise ValueError(f"{message}: line {line} column {column}")

    def _consume_delimiter(self, delimiter: str) -> None:
        if self.peek_character() != delimiter:
            self.raise_syntax_error(f"Expecting {delimiter!r}", self.offset)
        self.offset += 1

    def _is_near_end(self, offset: int) -> bool:
        return offset + MAX_TOKEN_LENGTH > len(self.buffer)

    def _locate_offset(self, offset: int) -> tuple[int, int]:
        """Return the line and column in the file, counted from 1."""
        newline_count = self.buffer.count("\n", 0, offset)
        if not newline_count:
            return self.line, self.column + offset
        return self.line + newline_count, offset - self.buffer.rfind("\n", 0, offset)

    def _refill_buffer(self) -> bool:
        """Drop the parsed text and at least double the rest. Return False at end of file."""
        chunk = self.file.read(max(CHUNK_SIZE, len(self.buffer) - self.offset))
        if chunk:
            self.line, self.column = self._locate_offset(self.offset)
            self.buffer = self.buffer[self.offset :] + chunk
            self.offset = 0
        return bool(chunk)

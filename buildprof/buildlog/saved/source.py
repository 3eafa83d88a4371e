"""A log's lines, in bounded memory, however it was saved."""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Iterator
from typing import cast

from xopen import xopen

from buildprof.util.files import encoding_of

from .line_repair import LineRepair, cleaned, last_line_start

LONGEST_LINE = 1 << 20  # characters; the rest of a longer line is dropped
_CHUNK_BYTES = 1 << 20
_PIECE_BYTES = 1 << 12  # the read that meets the damage in a compressed file gives nothing


class Lines:
    """Iterates over lists of lines. At the end of the file, `wait` says whether to look for more."""

    def __init__(self, file: io.BufferedReader, wait: Callable[[], bool] = lambda: False) -> None:
        self.unfinished = ""  # what follows the last line end
        self.damaged = False  # a compressed file that was cut short or corrupt
        self.repair = LineRepair()
        self._file, self._wait = file, wait

    def __iter__(self) -> Iterator[list[str]]:
        for text in self._texts():
            # A log that was copied from a web page has no-break spaces.
            first, *lines = text.replace("\r", "\n").replace("\xa0", " ").split("\n")
            first = self.unfinished + first
            if len(first) > LONGEST_LINE and (cut := last_line_start(first)):  # a whole log that lost its line ends
                lines[:0] = first[:cut], first[cut : cut + LONGEST_LINE]
            else:
                lines.insert(0, first[:LONGEST_LINE])
            self.unfinished = lines.pop()
            if "\x1b" in text or "\x00" in text or "\ufeff" in text:
                lines = [cleaned(line) for line in lines]
            elif lines:
                lines[0] = cleaned(lines[0])
            self.repair.note_width([*lines, cleaned(self.unfinished)] if lines else [])
            yield self.repair.repaired(lines)
        rest = self.repair.repaired([cleaned(self.unfinished)] if self.unfinished else [], last=True)
        self.unfinished = rest.pop() if self.unfinished and rest else ""
        yield rest

    def _texts(self) -> Iterator[str]:
        head, decoder = b"", None
        for chunk in self._chunks():
            if decoder:
                yield decoder.decode(chunk)
            elif len(head := head + chunk) >= 4:
                decoder = codecs.getincrementaldecoder(encoding_of(head))("replace")
                yield decoder.decode(head)

    def _chunks(self) -> Iterator[bytes]:
        while not self._file.peek(1) and self._wait():
            pass
        unpacked = cast(io.BufferedIOBase, xopen(self._file, "rb", threads=0))
        if unpacked is self._file:
            read = self._file.read if self._file.seekable() else self._file.read1  # a pipe gives what it has
            while (chunk := read(_CHUNK_BYTES)) or self._wait():
                yield chunk
            return
        batch = bytearray()
        try:
            with unpacked:
                while piece := unpacked.read1(_PIECE_BYTES):
                    batch += piece
                    if len(batch) >= _CHUNK_BYTES:
                        yield bytes(batch)
                        batch.clear()
        except Exception:  # each format's library has errors of its own
            self.damaged = True
        yield bytes(batch)

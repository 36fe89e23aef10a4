"""HPACK (RFC 7541), HTTP/2's compression of headers. It uses the tables of the `hpack` library, which is too slow.

A header block names each field by its index in a table of recent fields, which both ends keep in step, or spells it
out, often in Huffman code. Behind a proxy every call brings new values, such as its request id, and the server reads
few of them. Decoding them would be the greatest cost of a small call, so a value stays coded until `text_of` is asked
for it.

The size of such a value is unknown, so this table drops an entry later than the client's does. Indices count from the
newest entry, so every index that a client may send means the same in both.
"""

from collections.abc import Sequence

from hpack.hpack import encode_integer
from hpack.table import HeaderTable

from despina.builtin.grpc.http2 import huffman
from despina.builtin.grpc.http2.frames import DEFAULT_TABLE, Code, Violation

Value = bytes | tuple[bytes]
"""A field's value, or its Huffman code in a tuple."""

ENTRY_OVERHEAD = 32
EMPTY_TABLE = b"\x20"
"""Tells the client that the table for our own headers has no room."""

_STATIC_COUNT = len(HeaderTable.STATIC_TABLE)
_NEWEST = -_STATIC_COUNT
_MOST_ENTRIES = _STATIC_COUNT + DEFAULT_TABLE // ENTRY_OVERHEAD
_LONGEST_SHORT = 126 * 8 // 5  # The most that a string with a one-byte length decodes to: a code has 5 bits or more.


def literal(name: bytes, value: bytes) -> bytes:
    """Encode a field without touching the client's table, so that any block can be sent at any time."""
    return b"".join((b"\0", encode_integer(len(name), 7), name, encode_integer(len(value), 7), value))


def text_of(value: Value) -> bytes:
    """Raises `Violation` if the code is faulty."""
    return huffman.decode(value[0]) if isinstance(value, tuple) else value


def most_bytes(names: Sequence[bytes], values: Sequence[Value]) -> int:
    """The greatest size that these fields can have once decoded."""
    size = ENTRY_OVERHEAD * len(names) + sum(map(len, names))
    for value in values:
        size += len(value[0]) * 8 // 5 if isinstance(value, tuple) else len(value)
    return size


class HpackDecoder:
    """Owns one connection's dynamic table, and so must see every header block in order."""

    def __init__(self) -> None:
        self._table: list[tuple[bytes, Value]] = list(reversed(HeaderTable.STATIC_TABLE))
        """Backwards, so that index `i` is at `-i`, and a new entry moves only the static ones."""
        self._capacity = DEFAULT_TABLE
        self._has_long_entry = False
        self.largest_field = ENTRY_OVERHEAD + 2 * _LONGEST_SHORT
        """No field of this connection has been larger, once decoded."""
        self.saw_forbidden_byte = False
        """Whether a value of this connection is known to have held NUL, CR or LF. The table may hold it still."""

    def decode(self, block: bytes) -> tuple[list[bytes], list[Value]]:
        """A block's names, and their values."""
        table = self._table
        names: list[bytes] = []
        values: list[Value] = []
        value: Value
        at, end = 0, len(block)
        try:
            while at < end:
                first = block[at]
                # The first byte says what follows. From 128 up, it is the index of a whole field.
                if first > 128 and first < 255:
                    name, value = table[128 - first]
                    names.append(name)
                    values.append(value)
                    at += 1
                    continue
                # Any other field is a name or the index of one, then a value. From 64 up, it joins the table.
                if first == 127 and block[at + 1] < 128:
                    name = table[-63 - block[at + 1]][0]
                    at += 2
                elif first > 64 and first < 127:
                    name = table[64 - first][0]
                    at += 1
                elif first < 32 or first in (64, 127):
                    name, at = self._name(block, at)
                else:
                    at = self._rare_field(block, at, names, values)
                    continue
                prefix = block[at]  # The top bit means Huffman code. The rest is the length, or 127 if more follows.
                if prefix & 127 == 127:
                    start, at = self._long_string(block, at, first >= 64)
                else:
                    start = at + 1
                    at = start + (prefix & 127)
                value = block[start:at]
                if prefix >= 128:
                    value = (value,)
                elif 10 in value or 13 in value or 0 in value:
                    self.saw_forbidden_byte = True
                if first >= 64:
                    table.insert(_NEWEST, (name, value))
                names.append(name)
                values.append(value)
        except IndexError:
            raise _corrupt("is cut short, or uses an index that is not in the table") from None
        if at > end:
            raise _corrupt("is cut short")
        # The Huffman codes of CR and LF are so long that each fills two bytes with ones.
        if 255 in block and block.find(b"\xff\xff") >= 0:
            odd = [value for value in set(values) if isinstance(value, tuple) and b"\xff\xff" in value[0]]
            self.saw_forbidden_byte |= any(10 in text or 13 in text for text in self.texts(odd))
        if self._has_long_entry:
            # Long entries are decoded at once, since only their true size tells which older ones they push out.
            self.texts([value for _, value in table if isinstance(value, tuple) and len(value[0]) > 126])
            self._evict()
        elif len(table) > _MOST_ENTRIES:
            del table[:-_MOST_ENTRIES]
        return names, values

    def texts(self, values: Sequence[Value]) -> list[bytes]:
        """The values, decoded. Raises `Violation`.

        One byte of a block can name a long entry, so the table keeps the texts too, and no entry is decoded twice.
        """
        coded = {value for value in values if isinstance(value, tuple)}
        decoded: dict[Value, bytes] = {value: huffman.decode(value[0]) for value in coded}
        if decoded:
            self._table[:] = [(name, decoded.get(value, value)) for name, value in self._table]
        return [decoded[value] if isinstance(value, tuple) else value for value in values]

    def _name(self, block: bytes, at: int) -> tuple[bytes, int]:
        """Read the name of a field that has a literal value."""
        indexed = block[at] >= 64
        mask = 63 if indexed else 15
        index, at = block[at] & mask, at + 1
        if index == mask:
            index, at = _integer(block, at, mask)
        if index:
            return self._table[-index][0], at
        prefix = block[at]
        start, end = at + 1, at + 1 + (prefix & 127)
        if prefix & 127 == 127:
            start, end = self._long_string(block, at, indexed)
        return huffman.decode(block[start:end]) if prefix >= 128 else block[start:end], end

    def _long_string(self, block: bytes, at: int, indexed: bool) -> tuple[int, int]:
        """Where a string starts and ends, if its length takes more than a byte."""
        size, start = _integer(block, at + 1, 127)
        self.largest_field = max(self.largest_field, ENTRY_OVERHEAD + 2 * (size * 8 // 5))
        self._has_long_entry |= indexed
        return start, start + size

    def _rare_field(self, block: bytes, at: int, names: list[bytes], values: list[Value]) -> int:
        """Read an index that takes more than a byte, or a new size for the table."""
        first = block[at]
        if first == 128:
            raise _corrupt("uses index 0")
        if first == 255:
            index, at = _integer(block, at + 1, 127)
            name, value = self._table[-index]
            names.append(name)
            values.append(value)
            return at
        if names:
            raise _corrupt("resizes the table after a field")
        return self._resize(first - 32, block, at + 1)

    def _resize(self, capacity: int, block: bytes, at: int) -> int:
        if capacity == 31:
            capacity, at = _integer(block, at, 31)
        if capacity > DEFAULT_TABLE:
            raise _corrupt(f"asks for a table of more than {DEFAULT_TABLE} bytes")
        self._capacity = capacity
        self._evict()
        return at

    def _evict(self) -> None:
        """Drop the entries that the client's table cannot hold, even if each coded value is as short as can be."""
        self._has_long_entry = False
        size = 0
        for index in reversed(range(len(self._table) - _STATIC_COUNT)):
            name, value = self._table[index]
            size += ENTRY_OVERHEAD + len(name) + (len(value[0]) // 4 if isinstance(value, tuple) else len(value))
            if size > self._capacity:
                del self._table[: index + 1]
                return


def _corrupt(fault: str) -> Violation:
    return Violation(f"a header block {fault}", Code.COMPRESSION_ERROR)


def _integer(block: bytes, at: int, value: int) -> tuple[int, int]:
    """Read the rest of an integer whose first byte was full and gave `value`. Return it, and where to go on."""
    for shift in (0, 7, 14, 21, 28):
        byte = block[at]
        at += 1
        if byte < 128:
            return value + (byte << shift), at
        value += (byte - 128) << shift
    raise _corrupt("holds too long an integer")

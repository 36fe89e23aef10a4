"""HPACK's Huffman code, on the table of the `hpack` library. That steps by four bits, and this by a whole byte."""

from typing import Any

from hpack.huffman_table import HUFFMAN_COMPLETE, HUFFMAN_EMIT_SYMBOL, HUFFMAN_FAIL, HUFFMAN_TABLE

from despina.builtin.grpc.http2.frames import Code, Violation

# A state is a plain list, which Python indexes fastest. At each byte it has the next state and the text so produced,
# or None until that step is first taken. Then come its number in the library's table, and whether a string may end.
_State = list[Any]
_NUMBER, _COMPLETE = 256, 257
_states: dict[tuple[int, bool], _State] = {}


def decode(coded: bytes) -> bytes:
    state = _START
    text = ""
    for byte in coded:
        state, symbols = state[byte] or _learn_step(state, byte)
        text += symbols
    if not state[_COMPLETE]:
        raise Violation("a header block holds a badly padded Huffman string", Code.COMPRESSION_ERROR)
    return text.encode("latin-1")


def _learn_step(state: _State, byte: int) -> tuple[_State, str]:
    number, symbols = state[_NUMBER], ""
    for nibble in (byte >> 4, byte & 15):
        number, flags, symbol = HUFFMAN_TABLE[number * 16 + nibble]
        if flags & HUFFMAN_FAIL:
            raise Violation("a header block holds a bad Huffman string", Code.COMPRESSION_ERROR)
        if flags & HUFFMAN_EMIT_SYMBOL:
            symbols += chr(symbol)
    step = state[byte] = _state(number, bool(flags & HUFFMAN_COMPLETE)), symbols
    return step


def _state(number: int, complete: bool) -> _State:
    return _states.setdefault((number, complete), [*[None] * 256, number, complete])


_START = _state(0, True)

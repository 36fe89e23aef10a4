"""Header blocks of one connection, against the decoder of the `hpack` library."""

import hpack
from support.http2 import request

from despina.builtin.grpc.http2.frames import Violation
from despina.builtin.grpc.http2.hpack import HpackDecoder, text_of

BETWEEN = b"\xfe\xfd\xfe"


def seeds():
    for huffman in (True, False):
        encoder = hpack.Encoder()
        blocks = [encoder.encode(request("Unary", ("grpc-timeout", f"{n}S")), huffman) for n in range(2)]
        encoder.header_table_size = 100
        blocks.append(encoder.encode([("a" * 130, "é", True), *request()], huffman))
        yield BETWEEN.join(blocks)


def check(data):
    ours, theirs = HpackDecoder(), hpack.Decoder(1 << 30)
    for block in data.split(BETWEEN):
        try:
            expected = theirs.decode(block, raw=True)
        except hpack.HPACKError:
            expected = None
        try:
            names, values = ours.decode(block)
            if expected is None:
                # A value stays coded until it is read, and an entry stays in the table for longer than it must.
                return "refused"
            found = list(zip(names, map(text_of, values), strict=True))
        except Violation as violation:
            # RFC 7541 lets a decoder limit an integer's length, and has it refuse each size that is too large.
            assert expected is None or "too long an integer" in str(violation) or "a table of more" in str(violation)
            return "refused"
        assert found == expected
        assert ours.saw_forbidden_byte or not any(b"\r" in value or b"\n" in value for _, value in found)
        assert all(32 + len(name) + len(value) <= ours.largest_field for name, value in found)
    return "accepted"

"""Triton reads a config with protobuf's C++ parser. This respells what that one takes and Python's does not."""

import re

_STRING = rb""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*\'"""
_COMMENT = rb"#[^\n]*"
_LONE_MINUS = rb"-(?:\s|#[^\n]*)+"
_HEXADECIMAL = rb"\b0[xX][0-9a-fA-F]+\b"
_TOKEN = re.compile(b"(%s)|(%s)|(%s)|(%s)" % (_STRING, _COMMENT, _LONE_MINUS, _HEXADECIMAL))
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)")
_LETTERS = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\"", strict=True))
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def respelled(content: bytes) -> str:
    """With each field on the line that it was on, so that an error names the right one."""
    return _TOKEN.sub(_respelled_token, content.removeprefix(_BYTE_ORDER_MARK)).decode(errors="replace")


def _respelled_token(match: re.Match[bytes]) -> bytes:
    string, comment, lone_minus, hexadecimal = match.groups()
    if comment:  # it may be in any encoding
        return b""
    if lone_minus:
        return b"\n" * lone_minus.count(b"\n") + b"-"
    if hexadecimal:
        return b"%d" % int(hexadecimal, 16)
    text = _as_text(_ESCAPE.sub(_unescaped, string[1:-1]))
    for special, escape in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n")):
        text = text.replace(special, escape)
    return f'"{text}"'.encode()


def _unescaped(match: re.Match[bytes]) -> bytes:
    code = match.group(1)
    if code[0] in b"01234567":
        return bytes([int(code, 8) % 256])
    if len(code) == 1:
        return bytes([_LETTERS[code[0]]]) if code[0] in _LETTERS else match.group()
    number = int(code[1:], 16)
    if code.startswith(b"x"):
        return bytes([number])
    return chr(number).encode(errors="surrogatepass")


def _as_text(content: bytes) -> str:
    """Python's messages hold only text, so what is not UTF-8 is read as Latin-1."""
    try:
        halves = content.decode(errors="surrogatepass")  # an emoji may be written as two \u escapes
        return halves.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        return content.decode("latin-1")

"""How byte-level vocabularies spell bytes: a printable one as itself, and the others as the characters from U+0100."""

_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}
CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}

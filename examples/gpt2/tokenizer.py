"""GPT-2's byte-pair encoding."""

import itertools
import json
import re

WORDS = re.compile(r"'(?:s|t|re|ve|m|ll|d)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")
# The vocabulary spells each byte as a printable character.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
OTHERS = [byte for byte in range(256) if byte not in PRINTABLE]
LETTERS = {byte: chr(byte) for byte in PRINTABLE} | {
    byte: chr(256 + n) for n, byte in enumerate(OTHERS)
}
BYTES = {letter: byte for byte, letter in LETTERS.items()}


class Tokenizer:
    def __init__(self, folder):
        self.numbers = json.loads((folder / "vocab.json").read_text(encoding="utf-8"))
        self.pieces = {number: piece for piece, number in self.numbers.items()}
        merges = (folder / "merges.txt").read_text(encoding="utf-8").splitlines()[1:]
        self.ranks = {tuple(line.split()): rank for rank, line in enumerate(merges)}

    def encode(self, text):
        return [self.numbers[piece] for word in WORDS.findall(text) for piece in self.split(word)]

    def split(self, word):
        pieces = [LETTERS[byte] for byte in word.encode()]
        while known := [
            (self.ranks[p], n) for n, p in enumerate(itertools.pairwise(pieces)) if p in self.ranks
        ]:
            _, at = min(known)
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return pieces

    def decode(self, tokens):
        return bytes(BYTES[letter] for token in tokens for letter in self.pieces[token]).decode(
            errors="replace"
        )

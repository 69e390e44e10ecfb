"""Generates text with GPT-2, greedily, using hlotext alone."""

import argparse
import sys
import time
from pathlib import Path

import checkpoint
import numpy as np
from tokenizer import Tokenizer

import hlotext


def greedy(prefill, decode, prompt, count, prompt_length):
    """The new tokens, and the seconds that a decode step took on average."""
    padded = np.array(prompt + [0] * (prompt_length - len(prompt)), np.int32)
    token, *cache = prefill(padded, np.int32(len(prompt)))
    tokens, start = [int(token)], time.perf_counter()
    for position in range(len(prompt), len(prompt) + count - 1):
        token, *cache = decode(cache, np.int32(tokens[-1]), np.int32(position))
        tokens.append(int(token))
    return tokens, (time.perf_counter() - start) / max(count - 1, 1)


def compile_modules(folder, weights, device):
    """The two steps with the weights built in, the longest prompt, and the most tokens in all."""
    frozen = {f"arg{number}": array for number, array in enumerate(weights)}
    prefill = hlotext.compile(hlotext.load(folder / "prefill.hlo"), device)
    decode = hlotext.compile(
        hlotext.load(folder / "decode.hlo"), device, frozen=frozen, donate=True
    )
    sizes = prefill.signature.parameters[-2][1].dims[0], prefill.signature.results[-1].dims[1]
    return lambda *args: prefill(weights, *args), decode, *sizes


def read_flags(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument(
        "--model", default=checkpoint.DEFAULT, help="a name on the hub, or a folder"
    )
    parser.add_argument("--modules", type=Path, default=Path("gpt2-hlo"), help="from export.py")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def main():
    flags = read_flags(__doc__)
    folder = checkpoint.find(flags.model)
    tokenizer = Tokenizer(folder)
    prompt = tokenizer.encode(flags.prompt)
    prefill, decode, longest, context = compile_modules(
        flags.modules, checkpoint.read_weights(folder), flags.device
    )
    if not 0 < len(prompt) <= longest or len(prompt) + flags.tokens > context:
        sys.exit(
            f"these modules take a prompt of 1 to {longest} tokens, and {context} in all; "
            "export them again"
        )
    tokens, seconds = greedy(prefill, decode, prompt, flags.tokens, longest)
    print(flags.prompt + tokenizer.decode(tokens))
    print(f"{1 / seconds:.1f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except hlotext.HloError as error:
        sys.exit(str(error))

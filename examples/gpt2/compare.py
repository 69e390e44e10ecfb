"""Generates with hlotext and with JAX in turn: the tokens must be equal. Shows both speeds."""

import functools
import sys

import checkpoint
import export
import generate
import jax
from tokenizer import Tokenizer

ROUNDS = 3


def main():
    flags = generate.read_flags(__doc__)
    folder = checkpoint.find(flags.model)
    weights, prompt = checkpoint.read_weights(folder), Tokenizer(folder).encode(flags.prompt)
    *ours, longest, context = generate.compile_modules(flags.modules, weights, flags.device)
    resident = jax.device_put(weights)
    theirs = [
        functools.partial(step, resident)
        for step in export.model(checkpoint.read_config(folder), context)
    ]
    tokens, seconds = {}, {"hlotext": [], "XLA": []}
    for _ in range(ROUNDS):
        for name, steps in (("hlotext", ours), ("XLA", theirs)):
            tokens[name], time = generate.greedy(*steps, prompt, flags.tokens, longest)
            seconds[name].append(time)
    if tokens["hlotext"] != tokens["XLA"]:
        sys.exit(f"the tokens differ: {tokens}")
    print(f"the {flags.tokens} tokens are equal")
    gigabytes = sum(array.nbytes for array in weights) / 1e9
    for name, times in seconds.items():
        print(
            f"{name}: {1 / min(times):.1f} tokens a second, reading weights at "
            f"{gigabytes / min(times):.1f} GB/s"
        )
    print(f"ratio: {min(seconds['XLA']) / min(seconds['hlotext']):.2f}x")


if __name__ == "__main__":
    main()

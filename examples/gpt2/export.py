"""Writes GPT-2's prefill and cached decode step as HLO text, with JAX."""

import argparse
from pathlib import Path

import checkpoint
import jax
import jax.numpy as jnp


def model(config, context):
    """The jitted prefill and decode step. Each gives the next token, greedily, and the cache."""
    names, heads = list(checkpoint.weight_shapes(config)), config["n_head"]

    def forward(weights, cache, tokens, start):
        w = dict(zip(names, weights, strict=True))

        def linear(x, part):
            return x @ w[f"{part}.weight"] + w[f"{part}.bias"]

        def norm(x, part):
            x = x - x.mean(-1, keepdims=True)
            x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config["layer_norm_epsilon"])
            return x * w[f"{part}.weight"] + w[f"{part}.bias"]

        places = start + jnp.arange(len(tokens))
        x, new_cache = w["wte.weight"][tokens] + w["wpe.weight"][places], []
        for n, old in enumerate(zip(cache[::2], cache[1::2], strict=True)):
            mixed = linear(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn")
            q, *new = (
                y.reshape(len(tokens), heads, -1).swapaxes(0, 1) for y in jnp.split(mixed, 3, -1)
            )
            k, v = (
                jax.lax.dynamic_update_slice(a, b, (0, start, 0))
                for a, b in zip(old, new, strict=True)
            )
            scores = q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5
            attention = jax.nn.softmax(
                jnp.where(jnp.arange(context) <= places[:, None], scores, -1e9)
            )
            x += linear((attention @ v).swapaxes(0, 1).reshape(x.shape), f"h.{n}.attn.c_proj")
            x += linear(
                jax.nn.gelu(linear(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")), f"h.{n}.mlp.c_proj"
            )
            new_cache += [k, v]
        return norm(x, "ln_f"), new_cache

    def best_token(weights, x):
        return jnp.argmax(weights[0] @ x)

    def prefill(weights, tokens, length):
        empty = jnp.zeros((heads, context, config["n_embd"] // heads))
        x, cache = forward(weights, [empty] * 2 * config["n_layer"], tokens, 0)
        return best_token(weights, x[length - 1]), *cache

    def decode(weights, cache, token, position):
        x, cache = forward(weights, cache, token[None], position)
        return best_token(weights, x[0]), *cache

    return jax.jit(prefill), jax.jit(decode, donate_argnums=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default=checkpoint.DEFAULT, help="a name on the hub, or a folder"
    )
    parser.add_argument("--prompt-length", type=int, default=32, help="the most tokens in a prompt")
    parser.add_argument("--context", type=int, default=256, help="the most tokens in all")
    parser.add_argument(
        "--modules", type=Path, default=Path("gpt2-hlo"), help="the folder to write"
    )
    flags = parser.parse_args()

    config = checkpoint.read_config(checkpoint.find(flags.model, ["config.json"]))
    prefill, decode = model(config, flags.context)
    weights = [
        jax.ShapeDtypeStruct(dims, "float32") for dims in checkpoint.weight_shapes(config).values()
    ]
    tokens = jax.ShapeDtypeStruct((flags.prompt_length,), "int32")
    number = jax.ShapeDtypeStruct((), "int32")
    _, *cache = prefill.eval_shape(weights, tokens, number)
    flags.modules.mkdir(exist_ok=True)
    (flags.modules / "prefill.hlo").write_text(
        prefill.lower(weights, tokens, number).as_text("hlo")
    )
    (flags.modules / "decode.hlo").write_text(
        decode.lower(weights, cache, number, number).as_text("hlo")
    )
    print(f"wrote prefill.hlo and decode.hlo in {flags.modules}")


if __name__ == "__main__":
    main()

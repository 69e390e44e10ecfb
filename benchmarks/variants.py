"""Models beyond the fixed workloads, on awkward sizes. JAX lowers them when they are needed."""

import jax
import jax.numpy as jnp
from jax import lax

jax.config.update("jax_enable_x64", True)
VARIANTS = {}


def variant(name, dtype="float32", /, **parameters):
    """A parameter is its sizes, or its sizes and a type. Weights are named w_..."""

    def register(function):
        VARIANTS[name] = function, dtype, parameters
        return function

    return register


def lowered(name):
    function, dtype, parameters = VARIANTS[name]
    specs = [
        jax.ShapeDtypeStruct(*(spec if spec and isinstance(spec[-1], str) else (spec, dtype)))
        for spec in parameters.values()
    ]
    return jax.jit(function).lower(*specs).as_text("hlo")


def convolve(x, w, stride=1, order=("NHWC", "HWIO", "NHWC"), groups=1):
    return lax.conv_general_dilated(
        x, w, (stride, stride), "SAME", dimension_numbers=order, feature_group_count=groups
    )


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def descend(loss, weights):
    return [w - 0.01 * g for w, g in zip(weights, jax.grad(loss)(weights), strict=True)]


@variant("matmul_odd", x=(777, 1031), w_1=(1031, 513))
@variant("matmul_f64", "float64", x=(640, 640), w_1=(640, 640))
@variant("matmul_bf16", "bfloat16", x=(1024, 1024), w_1=(1024, 1024))
@variant("matmul_deep", x=(96, 20011), w_1=(20011, 80))
@variant("matmul_few_rows", x=(8, 2048), w_1=(2048, 4100))
@variant("matmul_batched", x=(96, 50, 70), w_1=(96, 70, 50))
@variant("matmul_tiny_batched", x=(20000, 4, 4), w_1=(20000, 4, 4))
@variant("matrix_vector", x=(3001, 2050), w_1=(2050,))
def matmul(x, w_1):
    return x @ w_1


@variant("matmul_transposed", x=(900, 700), y=(800, 900))
def matmul_transposed(x, y):
    return x.T @ y.T


@variant("matmul_s8", "int8", x=(512, 1024), y=(1024, 512))
def matmul_s8(x, y):
    return jnp.dot(x, y, preferred_element_type="int32")


@variant("conv_nchw", x=(4, 48, 45, 45), w_1=(3, 3, 48, 72))
def conv_nchw(x, w_1):
    return jax.nn.relu(convolve(x, w_1, order=("NCHW", "HWIO", "NCHW")))


@variant("conv_stem", x=(2, 224, 224, 3), w_1=(7, 7, 3, 64))
def conv_stem(x, w_1):
    y = jax.nn.relu(convolve(x, w_1, 2))
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


@variant("conv_depthwise", x=(4, 57, 57, 96), w_1=(3, 3, 1, 96), w_2=(1, 1, 96, 24))
def conv_depthwise(x, w_1, w_2):
    return convolve(jax.nn.relu6(convolve(x, w_1, groups=96)), w_2)


@variant("conv_transposed", x=(4, 32, 32, 128), w_1=(4, 4, 128, 64))
def conv_transposed(x, w_1):
    return lax.conv_transpose(x, w_1, (2, 2), "SAME")


@variant("conv_training", x=(16, 32, 32, 3), w_1=(3, 3, 3, 32), w_2=(3, 3, 32, 64), w_3=(4096, 10))
def conv_training(x, w_1, w_2, w_3):
    def loss(weights):
        y = x
        for w in weights[:2]:
            y = jax.nn.relu(convolve(y, w))
            y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return -jax.nn.log_softmax(y.reshape(16, -1) @ weights[2])[:, 0].mean()

    return descend(loss, [w_1, w_2, w_3])


@variant("batch_norm", x=(16, 37, 37, 72), scale=(72,))
def batch_norm(x, scale):
    return jax.nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * scale)


@variant("gru", x=(50, 24, 100), w_1=(100, 600), w_2=(200, 600))
def gru(x, w_1, w_2):
    def step(h, token):
        (a, b, c), (d, e, f) = jnp.split(token @ w_1, 3, -1), jnp.split(h @ w_2, 3, -1)
        keep = jax.nn.sigmoid(b + e)
        h = keep * h + (1 - keep) * jnp.tanh(c + jax.nn.sigmoid(a + d) * f)
        return h, h

    return lax.scan(step, jnp.zeros((24, 200), x.dtype), x)[1]


@variant("swiglu", x=(200, 576), w_1=(576, 1536), w_2=(576, 1536), w_3=(1536, 576))
@variant(
    "swiglu_bf16", "bfloat16", x=(4, 1024), w_1=(1024, 2816), w_2=(1024, 2816), w_3=(2816, 1024)
)
def swiglu(x, w_1, w_2, w_3):
    y = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return x + (jax.nn.silu(y @ w_1) * (y @ w_2)) @ w_3


@variant("attention_odd", q=(2, 197, 6, 80), k=(2, 197, 6, 80), v=(2, 197, 6, 80))
@variant("attention_long", q=(1, 2100, 2, 128), k=(1, 2100, 2, 128), v=(1, 2100, 2, 128))
def attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


@variant("transformer_training", x=(4, 100, 192), w_1=(192, 576), w_2=(192, 768), w_3=(768, 192))
def transformer_training(x, w_1, w_2, w_3):
    def loss(weights):
        parts = jnp.split((layer_norm(x) @ weights[0]).reshape(4, 100, 12, 48), 3, 2)
        y = x + attention(*parts).reshape(x.shape)
        return ((y + jax.nn.gelu(layer_norm(y) @ weights[1]) @ weights[2]) ** 2).mean()

    return descend(loss, [w_1, w_2, w_3])


@variant("cross_entropy", x=(257, 10007), labels=((257,), "int32"))
def cross_entropy(x, labels):
    def loss(x):
        return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None] % 10007, 1).mean()

    return jax.value_and_grad(loss)(x)


@variant("softmax_short_rows", x=(200003, 10))
@variant("softmax_f64", "float64", x=(1001, 1003))
def softmax(x):
    return jax.nn.softmax(x)


@variant("softmax_columns", x=(1500, 1501))
def softmax_columns(x):
    return jax.nn.softmax(x, 0)


@variant("stencil", "float64", x=(514, 515))
def stencil(x):
    def step(_, u):
        return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)

    return lax.fori_loop(0, 20, step, x)


@variant("stencil_periodic", x=(96, 97, 98))
def stencil_periodic(x):
    def step(_, u):
        return 0.4 * u + 0.1 * sum(jnp.roll(u, by, axis) for axis in range(3) for by in (1, -1))

    return lax.fori_loop(0, 10, step, x)


@variant("k_means", x=(20000, 33), centres=(50, 33))
def k_means(x, centres):
    nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
    return jax.ops.segment_sum(x, nearest, 50)


@variant("argmax", x=(301, 10001))
def argmax(x):
    return x.argmax(1)


@variant("top_k", x=(64, 32003))
def top_k(x):
    return lax.top_k(x, 40)


@variant("top_two", x=(10000, 64))
def top_two(x):
    return lax.top_k(x, 2)


@variant("sort_short_rows", x=(8000, 33))
@variant("sort", x=(500009,))
def sort(x):
    return jnp.sort(x)


@variant("cumulative_sum", x=(300, 5003))
def cumulative_sum(x):
    return jnp.cumsum(x, 1)


@variant("graph_messages", x=(10000, 64), source=((80000,), "int32"), target=((80000,), "int32"))
def graph_messages(x, source, target):
    return jax.ops.segment_sum(jnp.tanh(x[source % 10000]), target % 10000, 10000)


@variant("histogram", x=(2000003,))
def histogram(x):
    return jnp.zeros(256, "int32").at[(x * 30 + 128).astype("int32")].add(1)


@variant("permute_axes", x=(33, 65, 47, 31))
def permute_axes(x):
    return x.transpose(0, 3, 1, 2) * 2


@variant("rotary", x=(4, 301, 16, 64), angle=(301, 1, 32))
def rotary(x, angle):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)


@variant("dropout", x=(1000, 1003), key=((2,), "uint32"))
def dropout(x, key):
    return jnp.where(jax.random.bernoulli(key, jnp.float32(0.9), x.shape), x / 0.9, 0)


@variant("special_f64", "float64", x=(1000003,))
def special(x):
    return jnp.log1p(jnp.exp(x)) * jnp.sin(x) + jax.scipy.special.erf(x) + abs(x) ** 1.5


@variant("runge_kutta", "float64", x=(3,))
def runge_kutta(x):
    def slope(u):
        return jnp.stack([u[1], -jnp.sin(u[0]) - 0.1 * u[1], u[0] * u[1] - u[2]])

    def step(u, _):
        u += 0.01 * slope(u + 0.005 * slope(u))
        return u, u

    return lax.scan(step, x, length=5000)[1]


@variant("conjugate_gradient", "float64", w_1=(600, 600), b=(600,))
def conjugate_gradient(w_1, b):
    return jax.scipy.sparse.linalg.cg(lambda v: w_1.T @ (w_1 @ v) + v, b, maxiter=30, tol=0)[0]


@variant("spectrum_prime", x=(300, 1009))
@variant("spectrum", x=(200, 4096))
def spectrum(x):
    return abs(jnp.fft.rfft(x)) ** 2


@variant("spectral_steps", u=(128, 96))
def spectral_steps(u):
    def step(_, u):
        return u - 1e-3 * jnp.fft.irfft2(jnp.fft.rfft2(u * u))

    return lax.fori_loop(0, 20, step, u)


@variant("small_eigenvalues", x=(1000, 3, 3))
def small_eigenvalues(x):
    return jnp.linalg.eigvalsh(x)


@variant("small_choleskys", "float64", x=(3000, 4, 4))
def small_choleskys(x):
    return jnp.linalg.cholesky(x @ x.mT + jnp.eye(4))


@variant("small_solves", x=(1000, 6, 6), y=(1000, 6, 2))
def small_solves(x, y):
    return jnp.linalg.solve(x + 8 * jnp.eye(6, dtype=x.dtype), y)


@variant("medium_solves", "float64", x=(20, 130, 130), y=(20, 130, 1))
def medium_solves(x, y):
    return jnp.linalg.solve(x + 30 * jnp.eye(130), y)


@variant("image_filter", x=(500, 501), w_taps=(5, 5))
def image_filter(x, w_taps):
    return jax.scipy.signal.convolve2d(x, w_taps, "same")


@variant("kalman_filter", "float64", seen=(1000, 3), w_motion=(6, 6), w_sensor=(6, 3))
def kalman_filter(seen, w_motion, w_sensor):
    def step(state, y):
        mean, spread = w_motion @ state[0], w_motion @ state[1] @ w_motion.T + jnp.eye(6)
        shared = spread @ w_sensor
        gain = jnp.linalg.solve(w_sensor.T @ shared + jnp.eye(3), shared.T).T
        mean, spread = mean + gain @ (y - mean @ w_sensor), spread - gain @ shared.T
        return (mean, (spread + spread.T) / 2), mean

    return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), seen)[1]

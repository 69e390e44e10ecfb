"""Writes keras_step.hlo and keras_step.npz. It needs TensorFlow, so no test runs it.

The stored files are from TensorFlow 2.22.0 and Keras 3.16.0.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
layers = keras.layers
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(4, 3, padding="same", activation="relu"),
        layers.BatchNormalization(),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(3),
    ]
)
loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
optimizer.build(model.trainable_variables)


@tf.function(jit_compile=True)
def step(x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(y, model(x, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


x, y = tf.random.normal((6, 8, 8, 1)), tf.constant([0, 1, 2, 2, 1, 0])
text = step.experimental_get_compiler_ir(x, y)(stage="hlo")
text = text.replace(str(Path(tf.__file__).parent), "tensorflow")
# The module takes the captured variables after its arguments, and gives back those it changed.
by_handle = {id(v.handle): v for v in (x.value for x in [*model.variables, *optimizer.variables])}
variables = [by_handle[id(handle)] for handle in step.get_concrete_function(x, y).captured_inputs]
before = [v.numpy() for v in variables]
loss = step(x, y)
changed = [v for v in variables if v is not optimizer.learning_rate.value]
arrays = {f"arg{n}": a for n, a in enumerate([x.numpy(), y.numpy(), *before])}
arrays |= {f"out{n}": a.numpy() for n, a in enumerate([loss, *changed])}
np.savez_compressed(Path(__file__).with_name("keras_step.npz"), **arrays)
Path(__file__).with_name("keras_step.hlo").write_text(text)
print("TensorFlow", tf.__version__, "and Keras", keras.__version__)

"""TensorFlow models, as objects and as files."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


def dense():
    return keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, "relu"), layers.Dropout(0.5), layers.Dense(3, "softmax")]
    )


def two_inputs():
    image, ids = keras.Input((8, 8, 3), name="image"), keras.Input((5,), dtype="int32", name="ids")
    seen = layers.GlobalAveragePooling2D()(layers.BatchNormalization()(layers.Conv2D(4, 3)(image)))
    both = layers.Concatenate()([seen, layers.LSTM(4)(layers.Embedding(9, 4)(ids))])
    return keras.Model({"image": image, "ids": ids}, {"score": layers.Dense(1)(both)})


class Own(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2)

    def call(self, features, training=False):
        return self.dense(features) * (5 if training else 1)


def saved(name, save):
    save(dense(), name)
    return name


weight = tf.Variable(X[:4])
MODELS = {
    "keras file": lambda: saved("m.keras", keras.Model.save),
    "h5 file": lambda: saved("m.h5", keras.Model.save),
    "saved model": lambda: saved("folder", keras.Model.export),
    "loaded saved model": lambda: tf.saved_model.load(saved("folder", keras.Model.export)),
    "function": lambda: tf.function(lambda x: tf.nn.tanh(x @ weight)),
    "plain function": lambda: lambda x: {"y": tf.nn.tanh(x @ weight)},
    "subclass": Own,
    "two inputs": two_inputs,
}


def get_model(which: str):
    keras.utils.set_random_seed(0)
    return MODELS[which]()


def get_dataloader(which: str):
    rng = np.random.default_rng(0)
    if which == "two inputs":
        return [
            {"image": rng.random((n, 8, 8, 3), "float32"), "ids": rng.integers(9, size=(n, 5), dtype="int32")}
            for n in (1, 2)
        ]
    return tf.data.Dataset.from_tensor_slices(X).batch(2) if which == "function" else [X[:2], X[2:]]

"""A program that writes folders for the TensorFlow backend into the repository `old`."""

from pathlib import Path

import numpy as np

WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2) / 10
GRAPHDEF = """
platform: "tensorflow_graphdef"
max_batch_size: 8
input { name: "in/x" data_type: TYPE_FP32 dims: 3 }
output { name: "y" data_type: TYPE_FP32 dims: 2 }
"""
SECOND_SIGNATURE = """
backend: "tensorflow"
parameters { key: "TF_SIGNATURE_DEF" value { string_value: "hashed" } }
input { name: "word" data_type: TYPE_STRING dims: -1 }
"""


def main():
    import tensorflow as tf

    module = tf.Module()
    module.weights = tf.Variable(WEIGHTS)
    # As it is saved in training: with variables that a plain tf.saved_model.load cannot make.
    module.optimizer = tf.compat.v1.train.AdamOptimizer()
    module.optimizer.apply_gradients([(tf.zeros_like(WEIGHTS), module.weights)])

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([None], name="scale")])
    def scored(x, scale):
        y = tf.tanh(x @ module.weights) * scale[:, None]
        return {"y": y, "best": tf.reduce_max(y, 1)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="word")])
    def hashed(word):
        return {"code": tf.strings.substr(tf.io.encode_base64(word), 0, 4)}

    for name in ("saved", "words"):
        tf.saved_model.save(module, f"old/{name}/2/model.savedmodel", {"serving_default": scored, "hashed": hashed})
    Path("old/words/config.pbtxt").write_text(SECOND_SIGNATURE)

    with tf.Graph().as_default() as graph:
        tf.tanh(tf.compat.v1.placeholder(tf.float32, [None, 3], "in/x") @ WEIGHTS, name="y")
    Path("old/frozen/1").mkdir(parents=True)
    Path("old/frozen/1/model.graphdef").write_bytes(graph.as_graph_def().SerializeToString())
    Path("old/frozen/config.pbtxt").write_text(GRAPHDEF)


if __name__ == "__main__":
    main()

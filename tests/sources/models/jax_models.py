"""JAX functions and Flax modules, each with the shape of a row."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

KEY, W = jax.random.key(0), np.random.default_rng(0).normal(size=(6, 6)).astype("float32") / 2


class Images(nn.Module):
    @nn.compact
    def __call__(self, image):
        x = nn.max_pool(nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3))(image))), (2, 2), (2, 2))
        x = nn.avg_pool(nn.ConvTranspose(3, (2, 2), (2, 2))(x), (3, 3), padding="SAME")
        return {"logits": nn.Dense(5)(x.reshape(x.shape[0], -1))}


class Text(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(50, 8)(ids) + jnp.sin(jnp.arange(ids.shape[1]))[:, None]
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(ids)))
        return nn.RNN(nn.GRUCell(4))(nn.gelu(x))[:, -1]


class Small(nnx.Module):
    def __init__(self, rngs):
        self.first, self.drop = nnx.Linear(6, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return jax.nn.log_softmax(self.drop(jax.nn.softplus(self.first(x))))


def indexing(x):
    x = x.at[:, 1].set(2.0).at[:, 2:4].add(x[:, :2])
    order = jnp.argmax(x, 1)[:, None]
    return (
        jnp.take_along_axis(x, order, 1),
        jnp.sort(x)[:, ::2],
        jax.lax.top_k(x, 2)[0],
        jnp.pad(x, ((0, 0), (1, 2))).cumsum(1),
    )


def control(x):
    def row(values):
        halved = jax.lax.while_loop(lambda v: jnp.abs(v).max() > 1, lambda v: v / 2, values)
        return jnp.einsum("i,ij->j", halved, W)

    return jax.lax.cond(W.sum() > 0, jnp.tanh, jnp.negative, jax.lax.map(row, x))


def rows(*shape):
    return [np.random.default_rng(n).normal(size=(n, *shape)).astype("float32") for n in (1, 2, 3)]


IDS = [np.random.default_rng(n).integers(50, size=(2, n), dtype="int32") for n in (3, 5, 8)]
MODELS = {
    "jitted": lambda: (jax.jit(lambda x: jnp.tanh(x @ W)), rows(6)),
    "indexing": lambda: (indexing, rows(6)),
    "control": lambda: (control, rows(6)),
    "linen with variables": lambda: ((Images(), Images().init(KEY, rows(8, 8, 3)[0])), rows(8, 8, 3)),
    "linen bound": lambda: (Text().bind(Text().init(KEY, IDS[0])), IDS),
    "linen applied": lambda: (functools.partial(nn.Dense(3).apply, nn.Dense(3).init(KEY, W)), rows(6)),
    "nnx": lambda: (Small(nnx.Rngs(0)), rows(6)),
}


def get_model(which: str):
    model, get_model.samples = MODELS[which]()
    return model


def get_dataloader():
    return get_model.samples

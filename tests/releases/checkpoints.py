"""Layers of every kind, saved and restored as each framework's users do it.

Stored checkpoints are restored into these, so add layers and change none.
"""

import importlib
import io

import jax
import numpy as np

X = np.sin(np.arange(30, dtype=np.float32)).reshape(2, 5, 3)
RECURRENT = {
    "lstm": ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2, "dropout": 0.5}),
    "gru": ("GRU", {"num_layers": 2}),
    "rnn": ("RNN", {"activation": "relu", "use_bias": False}),
}
LAYERS = [*RECURRENT, "conv_transpose"]


class Linen:
    def __init__(self, name, seed):
        layers = importlib.import_module("jax_cudnn.linen")
        if name in RECURRENT:
            kind, options = RECURRENT[name]
            self.layer = getattr(layers, kind)(4, deterministic=True, **options)
        else:
            self.layer = layers.ConvTranspose(4, (3,), (2,), bias_init=jax.nn.initializers.normal())
        self.variables = self.layer.init(jax.random.key(seed), X)

    def save(self):
        from flax import serialization

        return serialization.to_bytes(self.variables)

    def restore(self, data):
        from flax import serialization

        self.variables = serialization.from_bytes(self.variables, data)

    def run(self):
        return self.layer.apply(self.variables, X)


class Nnx:
    def __init__(self, name, seed):
        from flax import nnx

        layers, rngs = importlib.import_module("jax_cudnn.nnx"), nnx.Rngs(seed)
        if name in RECURRENT:
            kind, options = RECURRENT[name]
            self.layer = getattr(layers, kind)(3, 4, deterministic=True, **options, rngs=rngs)
        else:
            bias_init = jax.nn.initializers.normal()
            self.layer = layers.ConvTranspose(3, 4, (3,), (2,), bias_init=bias_init, rngs=rngs)

    def _state(self):
        from flax import nnx

        return nnx.to_pure_dict(nnx.state(self.layer))

    def save(self):
        from flax import serialization

        return serialization.to_bytes(jax.tree.map(_without_key, self._state()))

    def restore(self, data):
        from flax import nnx, serialization

        def like(old, new):
            return jax.random.wrap_key_data(new) if _is_key(old) else new

        state = self._state()
        nnx.update(self.layer, jax.tree.map(like, state, serialization.from_bytes(state, data)))

    def run(self):
        return self.layer(X)


class Equinox:
    def __init__(self, name, seed):
        layers, key = importlib.import_module("jax_cudnn.equinox"), jax.random.key(seed)
        if name in RECURRENT:
            kind, options = RECURRENT[name]
            self.layer = getattr(layers, kind)(3, 4, inference=True, **options, key=key)
        else:
            self.layer = layers.ConvTranspose(1, 5, 4, 3, 2, key=key)

    def save(self):
        import equinox

        equinox.tree_serialise_leaves(file := io.BytesIO(), self.layer)
        return file.getvalue()

    def restore(self, data):
        import equinox

        self.layer = equinox.tree_deserialise_leaves(io.BytesIO(data), self.layer)

    def run(self):
        return jax.vmap(self.layer)(X)


FRAMEWORKS = {"linen": Linen, "nnx": Nnx, "equinox": Equinox}


def _is_key(array):
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _without_key(array):
    return jax.random.key_data(array) if _is_key(array) else array


def results_of(model):
    """The outputs and final states, as one vector."""
    with jax.default_matmul_precision("highest"):
        return np.concatenate([np.ravel(each) for each in jax.tree.leaves(model.run())])

"""A small decoder-only transformer for packed batches, in plain JAX and Optax."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

Batch = Mapping[str, Any]
Params = dict[str, Any]


class TrainState(NamedTuple):
    params: Params
    optimizer: Any


@dataclasses.dataclass(frozen=True)
class Model:
    """The model's shape and its optimizer's settings, under MaxText's names."""

    vocab_size: int = 258
    base_emb_dim: int = 64
    base_mlp_dim: int = 256
    base_num_query_heads: int = 2
    base_num_decoder_layers: int = 2
    learning_rate: float = 5e-3
    learning_rate_schedule_steps: int = 300
    warmup_steps_fraction: float = 0.05
    init_weights_seed: int = 0

    @property
    def optimizer(self) -> Any:
        steps, peak = max(self.learning_rate_schedule_steps, 2), self.learning_rate
        warmup = min(int(steps * self.warmup_steps_fraction), steps - 1)
        rate = optax.warmup_cosine_decay_schedule(peak / 10, peak, warmup, steps, peak / 10)
        return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))

    def init(self) -> TrainState:
        width, hidden, depth = self.base_emb_dim, self.base_mlp_dim, self.base_num_decoder_layers
        shapes = {
            "embedding": (self.vocab_size, width),
            "qkv": (depth, width, 3 * width),
            "attention_out": (depth, width, width),
            "mlp_in": (depth, width, hidden),
            "mlp_out": (depth, hidden, width),
        }
        draw = np.random.default_rng(self.init_weights_seed).standard_normal  # needs no compiling
        params = {name: 0.02 * draw(shape, np.float32) for name, shape in shapes.items()}
        return TrainState(params, self.optimizer.init(params))

    def logits(self, params: Params, batch: Batch) -> jax.Array:
        """A token attends only to earlier tokens of its own segment."""
        segments, positions = batch["inputs_segmentation"], batch["inputs_position"]
        mask = (segments[:, :, None] == segments[:, None, :])[:, None]
        x = params["embedding"][batch["inputs"]]
        for layer in range(self.base_num_decoder_layers):
            qkv = _norm(x) @ params["qkv"][layer]
            q, k, v = jnp.unstack(
                qkv.reshape(*x.shape[:2], 3, self.base_num_query_heads, -1), axis=2
            )
            q, k = _rotate(q, positions), _rotate(k, positions)
            attended = jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)
            x += attended.reshape(x.shape) @ params["attention_out"][layer]
            x += jax.nn.gelu(_norm(x) @ params["mlp_in"][layer]) @ params["mlp_out"][layer]
        return jnp.dot(_norm(x), params["embedding"].T)

    @functools.partial(jax.jit, static_argnums=0)
    def token_losses(self, params: Params, batch: Batch) -> jax.Array:
        """The loss at each place of the batch, and 0 where it has no target."""
        logits = self.logits(params, batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return jnp.where(batch["targets_segmentation"] > 0, losses, 0)

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array, jax.Array]:
        """The next state, the mean loss, and the loss at each place."""

        def mean_loss(params: Params) -> tuple[jax.Array, jax.Array]:
            losses = self.token_losses(params, batch)
            return losses.sum() / jnp.maximum((batch["targets_segmentation"] > 0).sum(), 1), losses

        (loss, losses), gradients = jax.value_and_grad(mean_loss, has_aux=True)(state.params)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.params)
        return TrainState(optax.apply_updates(state.params, updates), optimizer), loss, losses

    def fit(self, batches: Iterable[Batch]) -> list[float]:
        """Trains from the start on all of `batches`, and gives the loss of each."""
        state, losses = jax.jit(self.init)(), []
        for batch in batches:
            state, loss, _ = self.step(state, batch)
            losses.append(float(loss))
        return losses


def _norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary position embedding, of [rows, tokens, heads, width]."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] / 10_000 ** (jnp.arange(half) / half)
    first, second, sin, cos = x[..., :half], x[..., half:], jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

import numpy as np

import grainmix
from grainmix import pack
from scripts.model import Model
from tests.support import take
from tests.tools.pack.tools import sums


def test_100_steps_give_finite_falling_loss_packed_and_not(tmp_path):
    mixture, shape = sums(tmp_path), {"global_batch_size": 1, "seq_len": 256}
    packed = pack(mixture, seq_len=256, size=3000, tokenizer="bytes")["train"]
    model = Model(
        base_emb_dim=32,
        base_mlp_dim=32,
        base_num_query_heads=1,
        base_num_decoder_layers=1,
        learning_rate_schedule_steps=100,
    )
    for loader in (
        grainmix.Loader(packed.path, **shape),
        grainmix.Loader(mixture, packing="none", tokenizer="bytes", **shape),
    ):
        with iter(loader) as batches:
            losses = model.fit(take(batches, 100))
        assert len(losses) == 100
        assert np.isfinite(losses).all()
        assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 2

import json

import numpy as np
import pytest

import grainmix
from tests.sources.test_fields import LENGTHS, QUALITY, TOPICS, documents, loader, pool, texts

__all__ = ["pool", "texts"]


def test_the_members_cover_the_source_and_have_its_exact_sizes(cli, write, pool, tmp_path):
    file = write({"web": pool | {"filter": [["quality", "<", 3]], "max_epochs": 1}})
    out = tmp_path / "elsewhere" / "by.json"
    out.parent.mkdir()
    cli("weights", file, "--by", "topic,quality", "--unit", "tokens", "--out", out)
    members = json.loads(out.read_text())["sources"]["web"]["sources"]
    assert members["web/law/1"] == {
        "filter": [["topic", "==", "law"], ["quality", "==", 1]],
        "tokens": LENGTHS[(TOPICS == "law") & (QUALITY == 1)].sum(),
    }
    assert sorted(documents(loader(out))) == np.flatnonzero(QUALITY < 3).tolist()


def test_a_rule_weighs_the_members_and_leaves_other_sources_alone(cli, write, texts):
    file = write({"web": texts | {"weight": 3}, "other": {"tokens": 5, "weight": 1}})
    with pytest.raises(grainmix.GrainmixError, match="--source"):
        cli("weights", file, "--by", "meta.topic")
    arguments = "weights", file, "--by", "meta.topic", "--source", "web", "--temperature", 2
    assert "--fields meta.topic" in cli(*arguments).stderr
    assert "meta.topic" in cli("index", file, "--fields", "meta.topic").stdout
    done = cli(*arguments)
    assert "--fields" not in done.stderr
    roots = {topic: (topic == TOPICS).sum() ** 0.5 for topic in set(TOPICS.tolist())}
    wanted = {f"web/{topic}": 0.75 * root / sum(roots.values()) for topic, root in roots.items()}
    shares = grainmix.load_mixture(json.loads(done.stdout)).shares()
    assert {n: float(s) for n, s in shares.items()} == pytest.approx(wanted | {"other": 0.25})


def test_a_plan_counts_a_members_tokens_from_its_fields(cli, write, pool):
    file = write({"law": pool | {"filter": [["topic", "==", "law"]]}})
    done = cli.json("plan", file, "--tokens", 100_000, "--sample", 3)
    assert done["sources"]["law"]["size"] == LENGTHS[TOPICS == "law"].sum()


def test_a_misspelled_field_gets_a_suggestion(cli, write, pool):
    with pytest.raises(grainmix.GrainmixError, match=r'Did you mean "topic"'):
        cli("weights", write({"web": pool}), "--by", "topc")

"""Writes the samples of the installed release, once: they stand for what users have stored.

    python -m tests.stored.write  # needs PyTorch

The archive has data files, what `index`, `pack` and `convert` made of them, and the checkpoints of
some runs. For each run, `runs/NAME.json` has the arguments, the tokens that the last checkpoint
still owes, and the held-out tokens. Look at it with `tar -xf`.
"""

import contextlib
import gzip
import itertools
import json
import logging
import os
import shutil
import tarfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq

import grainmix
from tests.formats import writers
from tests.stored.runs import cut_before, dataset, delivered, restored
from tests.support import lengths, take, write_array_record

RELEASE = version("grainmix").rpartition(".")[0]
ARCHIVE = Path(__file__).with_name(f"release-{RELEASE}.tar.xz")
FOLDER = Path("/tmp/stored")
"""Checkpoints record the paths of their files, so the samples are written at a neutral one."""
SEPARATOR = 7
_unused = itertools.count(1000)


def documents(count, mean=8):
    """No id occurs twice in all the documents."""
    return [take(_unused, length) for length in lengths(count, mean, seed=next(_unused))]


def table(prefix, count):
    docs = enumerate(documents(count))
    return [{"id": f"{prefix}-{n}", "score": n % 5, "text": ids} for n, ids in docs]


def put(path, text, encoding="utf-8"):
    return writers.put(path, text.encode(encoding))


def jsonl(path, records):
    return put(path, "".join(json.dumps(record) + "\n" for record in records))


def write_data():
    for k in range(3):
        jsonl(f"web/{k}.jsonl", table(f"web{k}", 60))
        jsonl(f"growing/{k}.jsonl", table(f"new{k}", 50))
        Path("tables").mkdir(exist_ok=True)
        rows = pa.Table.from_pylist(table(f"row{k}", 50))
        pq.write_table(rows, f"tables/{k}.parquet", row_group_size=10)
    lines = "".join(json.dumps(record) + "\n" for record in table("zip", 90))
    writers.put("zipped/0.jsonl.gz", gzip.compress(lines.encode()))
    write_array_record("code/0.array_record", ({"text": ids} for ids in documents(120)))
    writers.megatron("megatron/short", documents(300, 3))
    writers.megatron("megatron/long", documents(90, 30))
    writers.bare("bounded/ids", [[SEPARATOR, *ids, SEPARATOR] for ids in documents(100)])
    writers.npy("bounded/array", [[SEPARATOR, *ids, SEPARATOR] for ids in documents(60)])
    for name in ("olmo", "datatrove", "arrow", "tfrecord"):
        Path(name).mkdir()
        getattr(writers, name)(f"{name}/0", documents(30))
    jsonl("splits/train.jsonl", table("train", 120))
    jsonl("splits/valid.jsonl", table("valid", 30))
    jsonl("texts.jsonl", ({"text": f"Page {n}. " * (1 + n % 4)} for n in range(100)))
    for name, most in (("fitting", 1), ("long", 12)):
        answers = [f"It is {2 * n}." * (1 + n % most) for n in range(120)]
        turns = [(("user", f"{n}+{n}?"), ("assistant", text)) for n, text in enumerate(answers)]
        chats = [[{"role": role, "content": text} for role, text in chat] for chat in turns]
        jsonl(f"chats-{name}.jsonl", ({"messages": chat} for chat in chats))
        votes = ({"q": f"{n}+{n}?", "good": a, "bad": f"No {n}."} for n, a in enumerate(answers))
        jsonl(f"pairs-{name}.jsonl", votes)
    keys = ["id", *(f'"web0-{n}"' for n in range(0, 60, 4)), "", " web2-5 ", "web2-5"]
    put("keys.txt", "\r\n".join(keys), "utf-16")
    put("places.txt", "# leaked\n" + "".join(f"2.parquet:{n}\n" for n in range(0, 50, 3)))


def write_products():
    grainmix.index("web/*.jsonl", "web.index.json")
    grainmix.index("tables/*.parquet", "tables.index.json")
    chats = {"chats": {"path": "chats-fitting.jsonl", "messages": "messages"}}
    grainmix.pack(chats, "packed-chats", seq_len=160, tokenizer="bytes")
    grainmix.pack({"code": {"path": "code"}}, "packed-ids", seq_len=16)
    grainmix.convert("texts.jsonl", out="converted-tokens", tokenizer="bytes")
    grainmix.convert("chats-fitting.jsonl", out="converted-chats", messages="messages")
    masked = ({"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in documents(90))
    grainmix.convert(jsonl("masked.jsonl", masked), out="converted-masks", field="input_ids")


def source(path, weight=None, **keys):
    return {"path": path, **keys} | ({} if weight is None else {"weight": weight})


def once(top=None, **sources):
    return {"max_epochs": 1, **(top or {}), "sources": sources}


def freeze(name, mixture, steps=5, *, before=None, history=None, then=None, first=None, **options):
    """Saves a run after `steps` steps, and notes what the release delivers from there on.

    Args:
        before: A mixture that the run has for its first three steps.
        history: A function that is called with the iterator before the last two steps.
        then: A mixture with an end, to which a run without an end is updated after its restore.
        first: Arguments of the saved run that its resume does not have.
    """
    file = mixture if isinstance(mixture, str) else put(f"{name}.json", json.dumps(mixture))
    options |= {"mixture": file, "seed": 5}
    with ocp.CheckpointManager(Path("runs", name).resolve()) as manager:

        def save(step):
            manager.save(step, args=ocp.args.Composite(data=grainmix.MixtureSave(batches)))
            manager.wait_until_finished()

        batches = iter(dataset(**options | (first or {}) | {"mixture": before or file}))
        if before:
            take(batches, 3)
            save(3)
            batches = restored(name, iter(dataset(**options | (first or {}))))
        take(batches, steps - 2 - 3 * bool(before))
        if history:
            history(batches)
        take(batches, 2)
        save(getattr(batches, "step", steps))
    note(name, options, batches, then)


def ledger(elements):
    """What is delivered, wherever records are cut: a last token may come only as a target."""
    elements = list(elements)
    rows = [e for e in elements if isinstance(e, dict) and "inputs" in e]
    inputs, targets = (
        Counter(str(token) for e in rows for token in e[key][e["inputs_segmentation"] > 0])
        for key in ("inputs", "targets")
    )
    del targets["0"]  # which follows a record's last token
    return delivered(elements) + ((targets - inputs) & cut_before(elements))


def note(name, options, unbroken, then=None):
    loader = dataset(**options)
    batches = restored(name, iter(loader))
    if then:
        batches.update(then)
        unbroken.update(then)
    has_holdout = "holdout" in Path(options["mixture"]).read_text()
    held = ledger(loader.validation()) if has_holdout else None
    owed = ledger(batches)
    assert owed, name
    assert owed == ledger(unbroken), name
    run = {"arguments": options, "then": then, "holdout": held, "owed": owed}
    put(f"runs/{name}.json", json.dumps(run, sort_keys=True))


def freeze_owed(name, mixture, **options):
    """A `mix()` of which every third record was not acknowledged."""
    options |= {"mixture": put(f"{name}.json", json.dumps(mixture)), "kind": "mix"}
    drawn = take(draws := iter(dataset(**options, acknowledge=True)), 24)
    draws.acknowledge(draw.id for k, draw in enumerate(drawn) if k % 3)
    state = {"grainmix_state": json.dumps(draws.get_state())}
    put(f"runs/{name}/state_dict.json", json.dumps(state))
    note(name, options, itertools.chain(drawn[::3], draws))


def freeze_torch(name, mixture, **options):
    import grainmix.torch

    options |= {"mixture": put(f"{name}.json", json.dumps(mixture)), "seed": 5}
    loader = grainmix.torch.DataLoader(**options, global_batch_size=4, seq_len=16)
    take(loader, 5)
    put(f"runs/{name}/state_dict.json", json.dumps(loader.state_dict()))
    note(name, options, loader.arrays)


def write_runs():
    web, code, tables = source("web", 3), source("code", 2), source("tables", 1)
    trio = once(web=web, code=code, tables=tables)
    by_tokens = {**trio, "unit": "tokens"}
    blocks = {"shuffle": "blocks"}
    freeze("best-fit", trio)
    freeze("concat", by_tokens, packing="concat")
    freeze("second-pass", {**trio, "max_epochs": 2.5}, 70)
    freeze("even-end", trio, lanes=4)
    freeze("even-end-begun", once(code=code), 13, lanes=4)
    freeze("redealt", by_tokens, 6, before=by_tokens, lanes=2, first={"lanes": 4})
    freeze("blocks", once(blocks, web=web, tables=tables, zipped=source("zipped", 2)), lanes=2)
    freeze("holdout", once({"holdout": 9}, web=web | blocks, code=code | {"slice": "10%:"}))
    freeze("rare", once({"unit": "tokens"}, web=web, long=source("megatron/long", 0.02)), 12)
    freeze("skipped", trio, history=lambda batches: batches.skip(2))
    shares = {"web": 0.1, "code": 0.5, "tables": 0.4}
    freeze("shares", by_tokens, history=lambda batches: batches.set_shares(shares))
    freeze("parked", trio, history=lambda b: b.update(once(web=web, tables=tables)), then=trio)
    freeze("renamed", once(pages=web, code=code), 6, before=once(web=web, code=code))

    by_key = {"exclude": {"records": "keys.txt", "key": "id", "files": ["1.jsonl"]}}
    by_place = {"exclude": {"records": "places.txt"}, "filter": [["score", ">=", 1]]}
    inline = {"exclude": {"records": ["0.array_record:3", "0.array_record:77"]}}
    selected = once(web=web | by_key, code=code | inline, tables=tables | by_place)
    freeze("selected", selected)
    freeze("selected-later", selected, 6, before=trio, lanes=2)

    def add_file(batches):
        Path("2.jsonl").rename("growing/2.jsonl")
        batches.update()

    for name, keys in (("adopted", {}), ("adopted-blocks", blocks)):
        Path("growing/2.jsonl").rename("2.jsonl")
        growing = source("growing", 2, new_files="adopt", holdout=6, **keys)
        freeze(name, once(growing=growing, code=code), history=add_file, lanes=2)

    group = {"weight": 2, "keep_share": True, "sources": {"code": code, "tables": tables}}
    schedule = [
        {"tokens": 128, "global_batch_size": 8},
        {"tokens": 256, "weights": {"web": 1, "more": 4}, "ramp": 1000},
        {"tokens": 2000, "seq_len": 24},
    ]
    freeze("schedule", once({"unit": "tokens", "schedule": schedule}, web=web, more=group))
    caps = {"web": 0.5, "code": 1, "tables": 3}
    freeze("no-weights", {"sources": {n: source(n, max_epochs=cap) for n, cap in caps.items()}})
    prefixes = ("megatron/short", "megatron/long")
    blend = put("blend.txt", "".join(f"0.5 {prefix}\n" for prefix in prefixes))
    freeze("megatron-blend", blend, then=once(**{path: source(path, 0.5) for path in prefixes}))

    ids = source("bounded/ids.bin", dtype="uint16", separator=SEPARATOR, holdout=8)
    freeze("separators", once(ids=ids, array=source("bounded/array.npy", separator=SEPARATOR)))
    freeze("formats", once(**{n: source(n) for n in ("olmo", "datatrove", "arrow", "tfrecord")}))
    indexed = {name: source(name, index=f"{name}.index.json") for name in ("web", "tables")}
    freeze("indexed", once(**indexed))

    text = {"tokenizer": "bytes"}
    freeze("text", once(texts=source("texts.jsonl")), **text)
    for name, cut in (("fitting", {}), ("long", {"overflow": "truncate"})):
        chats = source(f"chats-{name}.jsonl", messages="messages")
        freeze(f"chats-{name}", once(chats=chats), seq_len=96, **cut, **text)
        pairs = source(f"pairs-{name}.jsonl", prompt="q", chosen="good", rejected="bad")
        freeze(f"pairs-{name}", once(pairs=pairs), seq_len=64, **cut, **text)
        freeze(f"joined-{name}", once(pairs=pairs), seq_len=64, pair_layout="joined", **cut, **text)
    freeze("packed-ids", once(rows=source("packed-ids/train.parquet")))
    freeze("packed-chats", once(rows=source("packed-chats/train.parquet")), seq_len=160)
    freeze("converted-tokens", once(texts=source("converted-tokens")))
    freeze("converted-masks", once(ids=source("converted-masks", field="input_ids")), 2, seq_len=64)
    chats = source("converted-chats", messages="messages")
    freeze("converted-chats", once(chats=chats), seq_len=96, **text)

    good, poor = ({"filter": [["score", test, 3]]} for test in (">=", "<"))
    split = once(good=web | good, poor=web | poor | {"weight": 1}, code=code)
    freeze("split", split, 8, before=once(web=web, code=code), lanes=2)
    freeze("merged", once(blocks, web=web, code=code), 8, before=split | blocks)
    freeze("reshuffled", trio | {"reshuffle": 1}, 8, before=trio, lanes=2)
    freeze("restarted", once(web=web | {"restart": 1}, code=code), 8, before=trio)
    freeze("late-holdout", trio | {"holdout": 9}, 8, before=trio)
    freeze("sampled", once(web=web | {"sample": 70}, tables=tables | blocks | {"sample": "40%"}))
    freeze("balanced", by_tokens, 6, balance_steps=4, lanes=2)
    freeze("padded", trio, pad_documents_to=4)
    stage = {"step": 9, "name": "late", "replace": True, "weights": {"code": 1}}
    freeze("stages", trio | {"schedule": [{"step": 7, "skip": 1}, stage]})
    freeze_owed("owed", trio, **text)
    freeze("mix", trio, 45, kind="mix", **text)
    freeze("mix-selected", {**selected, "unit": "tokens"}, 45, kind="mix", **text)
    freeze("mix-window-shuffle", trio, 45, kind="window", **text)
    freeze("budget", by_tokens, kind="budget", **text)
    freeze_torch("torch", once({"holdout": 9}, web=web, code=code), lanes=2)


def anonymous(member):
    kept = not member.name.endswith(".lock")
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False) if kept else None


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    FOLDER.mkdir()
    os.environ["GRAINMIX_CACHE"] = str(FOLDER / "cache")
    with contextlib.chdir(FOLDER):
        write_data()
        write_products()
        write_runs()
    shutil.rmtree(FOLDER / "cache")
    with tarfile.open(ARCHIVE, "x:xz") as archive:
        for path in sorted(FOLDER.iterdir()):
            archive.add(path, path.name, filter=anonymous)
    shutil.rmtree(FOLDER)

"""Stores ArrayRecord files of text as Megatron or OLMo files, in the "bytes" tokenizer's ids.

python scripts/store_as_tokens.py megatron tokens/prose data/prose/*.array_record
"""

import argparse
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from bench.token_files import write_megatron, write_olmo

from grainmix.formats.example import Example

WRITERS = {"megatron": write_megatron, "olmo": write_olmo}
BOS, EOS = 256, 257


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=WRITERS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    for file in args.files:
        examples = map(Example.FromString, ArrayRecordReader(str(file)).read_all())
        texts = (example.features.feature["text"].bytes_list.value[0] for example in examples)
        WRITERS[args.format](args.folder / file.stem, [np.array([BOS, *t, EOS]) for t in texts])


if __name__ == "__main__":
    main()

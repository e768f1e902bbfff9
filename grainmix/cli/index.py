"""`grainmix index`."""

import dataclasses
import json
from typing import Annotated, Any

import typer

import grainmix
from grainmix.cli.output import AsJson, print_json, say
from grainmix.cli.shared import Split, flag, option
from grainmix.errors import listing
from grainmix.tools.cluster import connect
from grainmix.tools.words import count

FormatName = Annotated[str | None, option("The files' format, if their names do not tell.", "NAME")]
Dtype = Annotated[str | None, option("For bare token files: the type of an id.", "NAME")]
Separator = Annotated[int | None, option("For bare token files: a document's last id.", "ID")]
Scheduler = Annotated[str | None, option("Run on the workers of this Dask scheduler.", "ADDRESS")]


def field_names(given: list[str] | None) -> list[str]:
    """The names in an option that may be repeated, and may list several with commas."""
    names = (name.strip() for text in given or () for name in text.split(","))
    if given and not (given := list(dict.fromkeys(filter(None, names)))):
        raise typer.BadParameter("give the name of a field.")
    return given or []


def index(
    inputs: Annotated[
        list[str], typer.Argument(help="A mixture, or one source's files, folders or patterns.")
    ],
    out: Annotated[str | None, option("Index all of the input into this file.", "FILE")] = None,
    fields: Annotated[
        list[str] | None, option("Also store these fields, for filters and keys.", "FIELD,...")
    ] = None,
    format: FormatName = None,
    dtype: Dtype = None,
    separator: Separator = None,
    split: Split = None,
    recount: Annotated[
        bool, flag("--recount", "Also count the files that have not changed.")
    ] = False,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Count a corpus once, so that hosts start without opening each file.

    Without --out, it writes the file that each source names as its "index". Run it again after
    adding or changing files: only those are counted.

    \b
    Examples:
      grainmix index mixture.json
      grainmix index mixture.json --fields language,score
      grainmix index 's3://corpus/web/*.parquet' --out s3://corpus/web.index.json
    """
    keys = {"format": format, "dtype": dtype, "separator": separator}
    mixture: Any = inputs[0]
    if len(inputs) > 1 or any(value is not None for value in keys.values()):
        mixture = {"sources": {inputs[0]: {"path": inputs, **keys}}}
    with connect(scheduler) as executor:
        written = grainmix.index(
            mixture,
            out,
            fields=field_names(fields),
            split=split,
            recount=recount,
            executor=executor,
        )
    if as_json:
        print_json([dataclasses.asdict(done) for done in written])
        return
    for done in written:
        size = f"{count(done.records, 'record')} in {count(done.files, 'file')}"
        stored = f" Its fields are {listing(done.fields, 20)}." * bool(done.fields)
        say(f"{done.path}: {size}, {done.counted:,} of them counted now.{stored}")
    if out:
        say(f'Add this to the source: "index": {json.dumps(written[0].path)}')

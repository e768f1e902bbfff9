"""A JSON Schema of the mixture file, made from the models that parse it."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from grainmix.recipe.lists import SPLITS
from grainmix.recipe.load import OPTIONS
from grainmix.recipe.mixture import Mixture


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def mixture_schema() -> dict[str, Any]:
    """The models describe the long form. The other forms are put around it.

    A rule that spans entries, such as unique names, is beyond a schema and left to the parser.
    """
    model = Mixture.model_json_schema(schema_generator=_Plain)
    definitions = model.pop("$defs")
    fields = definitions["Source"]
    fields["description"] = fields["description"].partition("\n")[0]  # the rest is about Python
    path = {"anyOf": fields["properties"]["path"]["anyOf"][:-1]}  # all but null
    definitions["SourceFields"] = fields
    definitions["Source"] = _either({"type": "object"}, _ref("SourceFields"), path)

    has_records = [{"required": [key]} for key in ("path", "sources", "tokens")]
    pointer = {"$schema": {"type": "string"}}
    long_keys = {key: {"type": "object", **_ref("Source")} for key in OPTIONS}
    model["properties"]["sources"]["minProperties"] = 1
    definitions["LongForm"] = model | {
        "description": "The sources, and options for all of them.",
        "properties": pointer | model["properties"],
    }
    definitions["ShortForm"] = {
        "description": "MaxText's form: the sources by name.",
        "minProperties": 1,
        "properties": {**pointer, **long_keys},
        "additionalProperties": {**_ref("Source"), "anyOf": has_records},
    }
    word = {"type": ["string", "number"]}
    pair = {"type": "array", "items": word, "minItems": 2, "maxItems": 2}
    definitions["Manifest"] = {
        "description": "Megatron's form: for each split, paths, with or without weights.",
        "required": [SPLITS[0]],
        "propertyNames": {"enum": list(SPLITS)},
        "additionalProperties": {
            "type": ["array", "string", "null"],
            "items": {"anyOf": [word, pair]},
        },
    }
    named_sources = {"required": ["path"], "properties": {"path": {"type": ["string", "array"]}}}
    is_long = {
        "required": ["sources"],
        "properties": {"sources": {"not": {"type": "object", **named_sources}}},
    }
    others = _either(_ref("Manifest"), {}, _ref("ShortForm"))
    return {
        "$schema": _Plain.schema_dialect,
        "title": "grainmix mixture",
        "type": "object",
        **_either(is_long, _ref("LongForm"), others),
        "$defs": dict(sorted(definitions.items())),
    }


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}


def _either(test: Any, then: Any, otherwise: Any) -> dict[str, Any]:
    """Editors point at the very key with this, and at the whole file with "anyOf"."""
    return {"if": test, "then": then, "else": otherwise}

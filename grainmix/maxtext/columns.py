"""The keys of a source that a job config's columns, `use_sft` and `use_dpo` stand for."""

from typing import Any

from grainmix.errors import listing, printable
from grainmix.maxtext.model import DataKeys
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.text import parse_json, read_text

_TURNS = (("prompt", "completion"), ("question", "answer"))


def with_columns(mixture: Mixture, keys: DataKeys, split: str) -> Mixture:
    """Fills in the fields and the chat keys of each source. What a source says itself wins.

    `split` is "train" or "eval".
    """
    if not keys.has_token_files:
        bare = [name for name, source in mixture.leaves.items() if not source.names_fields]
        if bare and (fields := _fields(keys, split)):
            mixture = mixture.with_keys(dict.fromkeys(bare, fields))
    if keys.allow_unused:
        unset = [name for name, source in mixture.leaves.items() if not source.allow_unused]
        mixture = mixture.with_keys({name: {"allow_unused": keys.allow_unused} for name in unset})
    if not keys.use_sft or keys.use_dpo:
        return mixture
    defaults = {} if keys.sft_train_on_completion_only else {"train_on": "all"}
    if template := _template(keys):
        defaults["chat_template"] = template
    return mixture.with_keys(
        {
            name: {key: defaults[key] for key in defaults.keys() - source.model_fields_set}
            for name, source in mixture.leaves.items()
            if source.has_answers
        }
    )


def _fields(keys: DataKeys, split: str) -> dict[str, Any]:
    key = f"{split}_data_columns"
    columns, is_text = getattr(keys, key), getattr(keys, f"tokenize_{split}_data")
    if keys.use_dpo:
        if len(columns) in (2, 3):
            return dict(
                zip(("prompt", "chosen", "rejected")[-len(columns) :], columns, strict=True)
            )
        remedy = "With use_dpo, name [chosen, rejected] or [prompt, chosen, rejected]."
    elif keys.use_sft and (is_text or len(columns) > 1):
        if columns == ("messages",):
            return {"messages": "messages"}
        for prompt, completion in _TURNS:
            if set(columns) == {prompt, completion}:
                return {"prompt": prompt, "completion": completion, "as_chat": is_text or None}
        remedy = (
            "With use_sft, name [messages], [prompt, completion] or [question, answer], or name "
            "the fields of each source in the mixture."
        )
    elif len(columns) == 1:
        return {} if columns == ("text",) else {"field": columns[0]}
    else:
        remedy = "Name one, or set use_sft or use_dpo."
    count = f"{len(columns)} column{'s' * (len(columns) > 1)}"
    raise keys.fault(key, f"{key}: names {count} ({listing(columns)}). {remedy}")


def _template(keys: DataKeys) -> str:
    """The Jinja text of `chat_template`, or else of the file at `chat_template_path`."""
    if keys.chat_template or not keys.chat_template_path:
        return keys.chat_template
    file = keys.path("chat_template_path")
    if not file.endswith(".json"):
        return read_text(file)
    fields = parse_json(read_text(file), printable(file)).value
    if not (isinstance(fields, dict) and isinstance(fields.get("chat_template"), str)):
        raise keys.fault(
            "chat_template_path", f'{printable(file)} has no "chat_template". Add the Jinja text.'
        )
    return str(fields["chat_template"])

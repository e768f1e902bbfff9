"""The chat template that a source gives in its `chat_template` key, as text or as a file."""

from grainmix.errors import GrainmixError, printable, quote, shown
from grainmix.formats.records import BadRecord
from grainmix.recipe.fields import FieldKeys
from grainmix.recipe.text import parse_json, read_text
from grainmix.storage.paths import locate
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.tokenizers.interface import Tokenizer

_REMEDY = "Give the text of a Jinja template, its file, or a tokenizer_config.json that holds one."


def template_of(
    source: FieldKeys, tokenizer: Tokenizer | None, name: str, folder: str | None
) -> ChatTemplate | None:
    """The template for the chats of source `name`: the source's own, or else the tokenizer's."""
    if tokenizer is None or source.chat_template is None:
        return tokenizer.chat if tokenizer else None
    try:
        return _load(source.chat_template, tokenizer, folder)
    except GrainmixError as error:
        raise GrainmixError(f'source {quote(name)}: "chat_template": {error}') from error


def _load(given: str, tokenizer: Tokenizer, folder: str | None) -> ChatTemplate:
    """Refuses a faulty template at the start, so that the error does not blame a record."""
    where = ""
    text: object = given
    if not _is_jinja(given):
        try:
            path = locate(given, folder)
            where, content = f"{printable(path)}: ", read_text(path)
        except GrainmixError as error:
            if "." in given and "\n" not in given:
                raise
            raise GrainmixError(
                f"{shown(given)} is neither Jinja nor a readable file. {_REMEDY}"
            ) from error
        text = content
        if path.lower().endswith(".json"):
            config = parse_json(content, printable(path)).value
            text = config.get("chat_template") if isinstance(config, dict) else None
    try:
        template = tokenizer.template(text)
    except (KeyError, TypeError):  # a list whose entries have no "name" and "template"
        template = None
    if template is None or not _is_jinja(template.source):
        raise GrainmixError(f"{where}the file holds no template. {_REMEDY}")
    try:
        template.check_syntax()
    except BadRecord as error:
        raise GrainmixError(f"{where}{error}") from None
    return template


def _is_jinja(text: object) -> bool:
    return isinstance(text, str) and ("{{" in text or "{%" in text)

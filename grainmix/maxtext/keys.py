"""The keys of a job config, from its YAML file, the files that it inherits and its overrides."""

import enum
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import yaml

from grainmix.errors import GrainmixError, printable, quote
from grainmix.limits import MAX_NESTING
from grainmix.maxtext.installed import BASE, find_config
from grainmix.recipe.text import read_text
from grainmix.storage.paths import expand

MAX_CHARACTERS = 1 << 20
MAX_VALUES = 100_000
"""The limit on values in one file, with aliases expanded. MaxText's base.yml has a few thousand."""

MAPPING = "the job config"
"""What messages call a config that is not a file."""
PREFIX = "grainmix."
"""Marks our own keys on a command line that MaxText also reads."""

_MAX_BASES = 20
_DERIVED = "global_batch_size_to_train_on"
"""A key that MaxText works out, and so a sign that MaxText has filled in a mapping."""


class Given(NamedTuple):
    """The value of a key, and where it was given."""

    value: Any
    where: str
    """The file and line, or the override, for messages."""
    folder: str = ""
    """The folder of the file that gives the key, or "" if no file does."""
    is_own: bool = True
    """False for a key of MaxText's base.yml, or of a config that MaxText has filled in."""


def read_keys(
    config: str | os.PathLike[str] | Mapping[str, Any], overrides: Iterable[str]
) -> dict[str, Given]:
    """Overrides win over the file or mapping, and a file over its `base_config`."""
    keys = read_overrides(overrides)
    if isinstance(config, Mapping):
        is_own = _DERIVED not in config
        given = {str(k): Given(_plain(value), MAPPING, "", is_own) for k, value in config.items()}
        return _flattened(given) | keys
    file = expand(config)
    for _ in range(_MAX_BASES):
        own = _flattened(read_file(file))
        base = own.pop("base_config", Given(None, ""))
        if os.path.basename(file) == BASE and own.get("dataset_type", base).value == "synthetic":
            del own["dataset_type"]  # MaxText's default, which a job that names files does not mean
        keys = own | keys
        if not base.value:
            return keys
        name = expand(str(base.value))
        if not (found := find_config(name, base.folder)):
            if os.path.basename(name) == BASE:
                return keys  # MaxText's own, whose defaults are ours
            raise GrainmixError(
                f"{base.where}: base_config {printable(os.path.join(base.folder, name))} is "
                "missing. Give its full path, or set MAXTEXT_CONFIGS_DIR."
            )
        file = found
    raise GrainmixError(
        f"{base.where}: base_config goes in a circle, or over {_MAX_BASES} files deep. Remove one."
    )


def _plain(value: Any) -> Any:
    """MaxText's resolved config holds enums and tuples where its files have strings and lists."""
    if isinstance(value, enum.Enum):
        return value.value
    return list(value) if isinstance(value, tuple) else value


def _flattened(keys: dict[str, Given]) -> dict[str, Given]:
    """Drops our prefix, and adds the nested keys that bear on data under dotted names."""
    keys = {key.removeprefix(PREFIX): given for key, given in keys.items()}
    for name in ("dpo", "student_overrides"):
        if (group := keys.get(name)) and isinstance(group.value, Mapping):
            keys |= {f"{name}.{k}": group._replace(value=item) for k, item in group.value.items()}
    return keys


def read_file(file: str) -> dict[str, Given]:
    """The keys of one YAML file, without those that it inherits."""
    origin, text = printable(file), read_text(file)
    if len(text) > MAX_CHARACTERS:
        raise GrainmixError(f"{origin} is over the limit of 1 MB. Give the job's config.")
    value, lines = _parse(text, origin)
    if not isinstance(value, dict):
        found = "is empty" if value is None else "is not a mapping of keys"
        raise GrainmixError(f"{origin} {found}. Write one `key: value` a line.")
    folder, name = os.path.dirname(file) or ".", os.path.basename(file)
    return {
        str(key): Given(item, f"{origin}, line {lines.get(str(key), 1)}", folder, name != BASE)
        for key, item in value.items()
    }


def read_overrides(overrides: Iterable[str]) -> dict[str, Given]:
    """The keys of `key=value` arguments."""
    keys: dict[str, Given] = {}
    for override in overrides:
        where = f"override {quote(override)}"
        key, equals, text = (part.strip() for part in str(override).partition("="))
        if not (equals and re.fullmatch(r"[\w.]+", key)):
            raise GrainmixError(f"{where} cannot be read. Write key=value.")
        if (key := key.removeprefix(PREFIX)) in keys:
            raise GrainmixError(f"{where}: {key} is given twice. Remove one.")
        if key == "base_config":
            raise GrainmixError(f"{where}: only a file can inherit. Set base_config there.")
        # A path such as *.array_record or "run #2/a" is not YAML, and means itself.
        is_yaml = re.fullmatch(r"[\w.+~-]+|[\[{'\"].*[\]}'\"]", text)
        keys[key] = Given(_parse(text, where)[0] if is_yaml else text, where)
    return keys


def _parse(text: str, origin: str) -> tuple[Any, dict[str, int]]:
    """The value of a YAML text, and the line of each of its top keys."""
    try:
        parser = _Parser(text)
        root = parser.get_single_node()
        value = root and parser.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        begun = error.context_mark and f" {error.context} from line {error.context_mark.line + 1}"
        raise GrainmixError(
            f"{origin}, line {mark.line + 1 if mark else 1}: {printable(error.problem)}"
            f"{begun or ''}. {error.note or 'Check the indentation, quotes and brackets there.'}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise GrainmixError(f"{origin}, line {line}: a control character. Remove it.") from None
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    return value, {key.value: key.start_mark.line + 1 for key, _ in pairs}


class _Parser(yaml.SafeLoader):
    """Safe YAML with limits, in which a key may not be given twice and 1e-3 is a number."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        if self._depth > MAX_NESTING:
            raise _fault(mark, f"nested over {MAX_NESTING} deep", "Flatten it.")
        before = self._values
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias of a node that is not finished contains itself, and so has no end.
        self._values += self._sizes.get(id(node), MAX_VALUES) if is_alias else 1
        self._sizes.setdefault(id(node), self._values - before)
        if self._values > MAX_VALUES:
            raise _fault(mark, f"over the limit of {MAX_VALUES:,} values", "Use fewer aliases.")
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), dict[str, Any]()
        for key, _ in node.value:
            first = seen.setdefault(key.value, key) if isinstance(key, yaml.ScalarNode) else key
            if first is not key:
                twice = f"is given twice, here and on line {first.start_mark.line + 1}"
                raise _fault(key.start_mark, f"{quote(key.value)} {twice}", "Remove one.")
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):  # such as 2026-13-45
            what = f"{quote(str(node.value)[:60])} is no {node.tag.rpartition(':')[2]}"
            raise _fault(node.start_mark, what, "Correct it, or put it in quotes.") from None


_Parser.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _fault(mark: Any, problem: str, remedy: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark, note=remedy)

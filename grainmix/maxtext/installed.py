"""Finding configs and tokenizers in the places where MaxText looks for them."""

import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

BASE = "base.yml"

_ASSET_PREFIXES = ("src/maxtext/assets/", "maxtext/src/maxtext/assets/", "assets/")
_MODEL_FOLDERS = ("models", "../models", "models/deprecated", "../models/deprecated")
_DEFAULT_TOKENIZER = "assets/tokenizers/tokenizer.llama2"


def find_config(name: str, folder: str) -> str | None:
    """The file that `base_config: name` means, in a config that lies in `folder`."""
    if "://" in (beside := os.path.join(folder, name)):
        return beside
    candidates = (os.path.join(top, name) for top in (folder, *_config_folders(folder)))
    return next(filter(os.path.isfile, candidates), None)


def find_model_config(model_name: str, folder: str) -> str | None:
    """The file that describes a model, for a job config that lies in `folder`."""
    name = f"{model_name.replace('-Instruct', '')}.yml"
    found = (find_config(f"{models}/{name}", folder) for models in _MODEL_FOLDERS)
    return next((file for file in found if file and os.path.isfile(file)), None)


def find_tokenizer(path: str, folder: str) -> str:
    """`path`, or the tokenizer among MaxText's assets that it names."""
    if not path or "://" in path or os.path.isabs(path) or os.path.exists(path):
        return path
    name = path.rstrip("/")
    prefix = next((prefix for prefix in _ASSET_PREFIXES if name.startswith(prefix)), "")
    name = name.removeprefix(prefix)
    if "/" in name and not (prefix or name.startswith("tokenizers/")):
        return path  # a name on the Hugging Face hub
    roots = [os.environ.get("MAXTEXT_ASSETS_ROOT")]
    roots += [os.path.join(os.path.dirname(top), "assets") for top in _config_folders(folder)]
    candidates = (os.path.join(r, sub, name) for r in roots if r for sub in ("tokenizers", ""))
    return next(filter(os.path.exists, candidates), path)


def default_tokenizer(model_name: str) -> str:
    """The tokenizer that MaxText uses for a model if none is named, or "" without MaxText."""
    if not _package_folder():
        return ""
    known = getattr(importlib.import_module("maxtext.utils.globals"), "HF_IDS", {})
    return str(known.get(model_name, _DEFAULT_TOKENIZER))


def _config_folders(folder: str) -> Iterator[str]:
    """The top of MaxText's configs: as set, as found above `folder`, and as installed."""
    if named := os.environ.get("MAXTEXT_CONFIGS_DIR"):
        yield named
    start = Path(os.path.abspath(folder))
    yield from (str(top) for top in (start, *start.parents) if _is_top(top))
    if package := _package_folder():
        yield os.path.join(package, "configs")


def _is_top(folder: Path) -> bool:
    return folder.name == "configs" and os.path.isfile(folder / BASE)


def _package_folder() -> str | None:
    spec = importlib.util.find_spec("maxtext")
    return os.path.dirname(spec.origin) if spec and spec.origin else None

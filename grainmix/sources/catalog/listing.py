from grainmix.recipe.source import Source
from grainmix.sources.catalog.paths import UNFINISHED, excluded, matching, path_of, roots_of
from grainmix.sources.catalog.source_files import list_source

__all__ = ["UNFINISHED", "is_excluded", "list_source", "matching", "path_of", "roots_of"]


def is_excluded(source: Source, name: str) -> bool:
    return bool(excluded(source, None, [name]))

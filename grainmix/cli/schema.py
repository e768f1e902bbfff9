"""`grainmix schema`."""

from grainmix.cli.output import AsJson, print_json


def schema(as_json: AsJson = False) -> None:
    """Print the JSON Schema of the mixture file, for editors.

    Name it in a mixture as "$schema" to get completion and checks as you type.

    \b
    Example:
      grainmix schema > mixture.schema.json
    """
    from grainmix.recipe.schema import mixture_schema

    print_json(mixture_schema())

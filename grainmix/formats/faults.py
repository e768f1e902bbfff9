"""The limit on bad records, which the loader, `convert` and `pack` share."""

from grainmix.errors import GrainmixError
from grainmix.formats.records import Fault


def check_skippable(fault: Fault, skipped: int, limit: int, scope: str, cli: bool = False) -> None:
    """Raises the fault, unless its record may be skipped after `skipped` others.

    Args:
        limit: How many records may be skipped. With 0, none may.
        scope: What the limit applies to, such as " in one source".
        cli: Whether the remedy names a command's options, and not a function's arguments.
    """
    if not (fault.skippable and limit):
        option = "--on-bad-record skip" if cli else 'on_bad_record="skip"'
        remedy = f" To pass over such records, use {option}." * fault.skippable
        raise GrainmixError(fault.message + remedy) from fault.cause
    if skipped >= limit:
        raise GrainmixError(
            f"{fault.message} That is over the limit of {limit:,} bad records{scope}. Mend the "
            f"data, or raise {'--max-bad-records' if cli else 'max_bad_records'}."
        )

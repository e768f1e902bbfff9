"""Keeping a message from forging a turn by spelling one of the template's turn tokens.

Such a spelling gets a `BREAK` inside it before the chat is rendered. The text on the two sides of
a break is tokenized apart, so the spelling gives ordinary tokens with any tokenizer.
"""

import re
from typing import Any

BREAK = "<zq7xbreak>"

_LAST_WORD = re.compile(r".*[^\W_](?=.)|.", re.DOTALL)
"""Ends after a token's last letter, where tokenizers split ordinary text anyway."""


def escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    """JSON data with a `BREAK` in each match of `tokens`, which must match `BREAK` too."""
    if isinstance(value, str):
        return tokens.sub(_broken, value)
    if isinstance(value, dict):
        return {escaped(key, tokens): escaped(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item, tokens) for item in value]
    return value


def may_spell(part: dict[str, Any], tokens: re.Pattern[str]) -> bool:
    """False only if `escaped` would change no value of `part`. This is much quicker."""
    try:
        return bool(tokens.search("\n".join(part.values())))
    except TypeError:  # a value is not text
        return True


def _broken(token: re.Match[str]) -> str:
    return _LAST_WORD.sub(lambda start: start[0] + BREAK, token[0], count=1)

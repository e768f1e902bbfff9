"""Typed messages among hosts. Work that fails on one host fails on all."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from grainmix.errors import GrainmixError, printable
from grainmix.hosts.processes import Agree, has_coordinator, side_meeting

Result = TypeVar("Result")
Message = TypeVar("Message")


@dataclass(frozen=True)
class Peers:
    """The hosts that this host can exchange messages with. All must make the same calls.

    Each call names its `occasion`, such as "a restore", so that hosts that are out of step get an
    error, and not each other's messages.
    """

    index: int = 0
    count: int = 1
    agree: Agree | None = None
    """None if hosts cannot communicate. This host then hears only itself."""

    @classmethod
    def of_processes(cls, topic: str, is_shared: bool) -> "Peers":
        """The JAX processes, for one call on any thread. If not `is_shared`, this process alone."""
        import jax

        if is_shared and has_coordinator():
            return cls(jax.process_index(), jax.process_count(), side_meeting(topic))
        return cls()

    def exchange(
        self,
        occasion: str,
        work: Callable[[], Result],
        say: Callable[[Result], Message],
        kind: type[Message],
    ) -> tuple[Result, list[Message]]:
        """This host's result of `work`, and what every host has to `say` of its own result."""
        if self.agree is None:
            result = work()
            return result, [say(result)]
        try:
            result = work()
            own = f"{occasion}={encode(say(result))}"
        except Exception as error:
            self.agree(f"!{error}")
            raise
        heard = list(self.agree(own))
        if len(heard) != self.count or heard[self.index] != own:
            raise GrainmixError(
                f"agree gave host {self.index} of {self.count} a list of {len(heard)} without its "
                "own message in its place. Return every host's, in the order of their indices."
            )
        for host, text in enumerate(heard):
            if text.startswith("!"):
                raise GrainmixError(f"host {host} failed: {text[1:]}")
        for host, text in enumerate(heard):
            if not text.startswith(f"{occasion}="):
                raise GrainmixError(
                    f"host {self.index} is at {occasion} and host {host} is not. Restore on all "
                    "hosts or on none, and make the same calls at the same step on all."
                )
        return result, [decode(text[len(occasion) + 1 :], kind) for text in heard]

    def gather(
        self, occasion: str, work: Callable[[], Message], kind: type[Message]
    ) -> list[Message]:
        """Every host's result of `work`."""
        return self.exchange(occasion, work, lambda result: result, kind)[1]

    def together(self, occasion: str, work: Callable[[], Result]) -> Result:
        """This host's result of `work`, once the work has succeeded on every host."""
        return self.exchange(occasion, work, lambda _: True, bool)[0]


def encode(message: Any) -> str:
    """A message as JSON text. Unlike msgspec, `json` takes file names that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(message), separators=(",", ":"))


def decode(text: str, kind: type[Message]) -> Message:
    return msgspec.convert(json.loads(text), kind, str_keys=True)


def check_alike(descriptions: Sequence[Any]) -> None:
    """Refuses hosts that describe their states differently. An empty description matches any."""
    given = [(host, description) for host, description in enumerate(descriptions) if description]
    for host, description in given:
        if description != given[0][1]:
            raise GrainmixError(
                f"host {given[0][0]} is at {printable(given[0][1])} and host {host} at "
                f"{printable(description)}. Give all hosts the same mixture, data, settings and "
                "checkpoint."
            )

"""The arguments of a `Loader` or of `mix()`, and the plan that they make of a mixture."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from grainmix.engine.catalog import open_sources
from grainmix.engine.feed import Piece
from grainmix.engine.lane import Lane
from grainmix.engine.pool import Row
from grainmix.engine.reader import Reader
from grainmix.engine.source import OpenSource
from grainmix.errors import one_of, quote, whole_number
from grainmix.loader.hosts import Hosts
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import Run, Settings, State
from grainmix.state.target import Recipe, Target, Wanted, file_digest
from grainmix.text.decode import Reading


def tokenizer_settings(reading: Reading) -> dict[str, Any]:
    """The fields of `Settings` that say how text became tokens."""
    if reading.tokenizer is None:
        return {}
    return {
        "tokenizer": reading.tokenizer.identity,
        "tokenizer_name": reading.tokenizer.name,
        "add_bos": bool(reading.add_bos),
        "add_eos": bool(reading.add_eos),
    }


class Packer(Protocol):
    def step(self) -> list[Row]: ...

    def pending(self) -> Iterable[Piece]: ...


class Plan(NamedTuple):
    """The mixture in force, with its sources open."""

    mixture: Mixture
    given: Mixture
    """The loader's own mixture, as last read. It differs after an `update()`."""
    target: Target
    sources: Mapping[str, OpenSource]


@dataclass(frozen=True)
class Job:
    """See `Loader` for the fields."""

    mixture: Mixture
    settings: Settings
    """With the lanes of a new run."""
    hosts: Hosts
    reading: Reading
    packer: Callable[[Lane, Settings], Packer]
    deliver: Callable[[list[Row]], Any]
    """Makes an element of this host's rows."""
    threads: int | None
    workers: int
    on_bad_record: str
    max_bad_records: int
    fixed_lanes: bool = True
    prefetch: int = 0
    watch: int | None = None
    complete: Callable[[Mixture], Mixture] | None = None
    reread: dict[str, Mixture] = field(default_factory=dict)
    """By its digest, the file as an iterator last read it. Another that takes over needs that."""

    def __post_init__(self) -> None:
        one_of("on_change", self.settings.on_change, ("allow", "add_only", "strict"))
        one_of("on_bad_record", self.on_bad_record, ("raise", "skip"))
        whole_number("max_bad_records", self.max_bad_records)
        for name in ("threads", "workers", "prefetch"):
            whole_number(name, getattr(self, name) or 0, least=0)

    def load(self, mixture: MixtureLike, split: str | None = None) -> Mixture:
        loaded = load_mixture(mixture, split=split)
        return self.complete(loaded) if self.complete and loaded is not mixture else loaded

    def lane_count(self, saved: Run | None) -> int:
        if saved is None or self.fixed_lanes:
            return self.settings.lanes
        return self.hosts.default_lanes(saved.settings.lanes)

    def lanes_to_restore(self, saved: Run) -> Iterable[int]:
        """This host's own, unless they are to be dealt anew."""
        count = saved.settings.lanes
        return self.hosts.lanes(count) if self.lane_count(saved) == count else range(count)

    def plan(
        self,
        mixture: Mixture,
        given: Mixture,
        state: State | None,
        reader: Reader,
        opened: Mapping[str, OpenSource] | None = None,
    ) -> Plan:
        """Opens the sources that `mixture` needs from the step of `state` on."""
        step, known = (state.step, state.run.sources) if state else (0, {})
        saved = {n: s.fingerprint for n, s in known.items() if state and state.run.is_bound(n)}
        names = mixture.needed(step)
        if self.settings.kind == "records":  # a host that is behind may need more, and must agree
            needed = set(names)
            names = [name for name in mixture.needed() if name in needed or name not in known]
        sources = open_sources(mixture, names, self.reading, reader, saved, opened)
        wanted = {
            name: Wanted(
                source.fingerprint,
                mixture.cap(name, source.fingerprint.size),
                None
                if self.reading.whole
                else source.overflow(mixture.leaves[name].overflow, self.settings.overflow),
            )
            for name, source in sources.items()
        }
        new = (s for name, s in sources.items() if s is not (opened or {}).get(name))
        barred = (
            f"source {quote(name)} gives nothing: its max_epochs comes to less than one record."
            for name, source in wanted.items()
            if source.cap == 0
        )
        target = Target(
            replace(self.settings, lanes=self.lane_count(state.run if state else None)),
            "records" if mixture.is_union else mixture.unit,
            mixture.stop,
            wanted,
            Recipe.of(mixture),
            file_digest(given),
            (*(warning for source in new for warning in source.warnings), *barred),
        )
        return Plan(mixture, given, target.at(step, mixture), sources)

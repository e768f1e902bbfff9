"""The state of a run. It holds references to data, never data, and is immutable.

Snapshots share whatever did not change, so every prefetched batch can carry one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from grainmix.order.eras import Era
from grainmix.order.positions import Order
from grainmix.order.sample import Sample
from grainmix.recipe.mixture import Stop, Unit
from grainmix.state.fingerprint import Fingerprint, digest_of
from grainmix.state.progress import Progress
from grainmix.state.progress import Span as Span
from grainmix.state.progress import Stride as Stride
from grainmix.state.settings import Settings

Pending = tuple[str, int, int, int]
"""A piece that is planned for a later step: a source's name, then a `Span`."""

ENDLESS = 1 << 62
"""Above every position, length and count."""


class Cause(StrEnum):
    """Why a run was planned anew."""

    START = "start"
    IMPORT = "import"
    RESUME = "resume"
    UPDATE = "update"
    WATCH = "watch"
    SET_SHARES = "set_shares"
    SCHEDULE = "schedule"
    SKIP = "skip"

    @property
    def opens_run(self) -> bool:
        """Whether a loader begins here, with its own mixture and arguments."""
        return self in (Cause.START, Cause.RESUME)

    @property
    def keeps_mixture(self) -> bool:
        """Whether the mixture stays as it is, and only what is in force under it changes."""
        return self in (Cause.SCHEDULE, Cause.SET_SHARES)


class Counts(NamedTuple):
    """What became of a source's records. A record counts when its last token is settled."""

    records: int = 0
    tokens: int = 0
    truncated_records: int = 0
    truncated_tokens: int = 0
    dropped_records: int = 0
    dropped_tokens: int = 0
    bad_records: int = 0
    excluded_records: int = 0
    filtered_records: int = 0

    def nonzero(self) -> dict[str, int]:
        return {key: count for key, count in zip(self._fields, self, strict=True) if count}

    @property
    def settled(self) -> int:
        """Records that were delivered, dropped or skipped."""
        skipped = self.bad_records + self.excluded_records + self.filtered_records
        return self.records + self.dropped_records + skipped


def add_counts(counts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))


class Cursor(NamedTuple):
    """What a lane has yet to read of a source: `pieces`, then `strides`, then `next` onwards."""

    next: int
    """The lane's next fresh position. The one after it is `next + lanes`."""
    pieces: tuple[Span, ...] = ()
    """What is left of the records that were begun. The open records come first, in their line."""
    strides: tuple[Stride, ...] = ()
    credit: int = 0
    """Granted by the mixer and not yet spent. Negative is a debt."""
    counts: Counts = Counts()
    needs: int = 0
    """The credit at which the next piece is due, or 0 if that piece has not been measured."""
    stream: str = ""
    """For a sequential source, JSON of a position and of the stream's own state there."""
    bad_pass: int = 0
    bad_in_pass: int = 0
    """The last pass in which the lane skipped a bad record, and how many it skipped there."""


class LaneState(NamedTuple):
    """Where one lane stands after `step` batches."""

    step: int
    picks: tuple[int, ...]
    """The index of the mixer, then that of each mixer nested in it, at a block's start."""
    pending: tuple[Pending, ...]
    """The pieces that are planned for later steps, under `balance_steps` or `acknowledge`."""
    cursors: Mapping[str, Cursor]
    ended: bool = False
    """Whether the lane's host reached the end of the data. Later steps do not change the lane."""
    turn: int = 0
    """How many turns were taken from the block that begins at `picks`."""
    places: tuple[tuple[int, int, int, int], ...] = ()
    """For each pending piece: its row counted on from the next step, its charge, its size, and the
    tokens that truncation cuts."""


@dataclass(frozen=True)
class Lineage:
    """Where a source's present view of its records comes from. See `ledger`."""

    restart: int = 0
    reshuffle: int = 0
    """These two are as in the mixture."""
    number: int = 0
    """`Run.former_count` when the view began, if it replaced or inherited any, for its seed."""
    inherits: tuple[int, ...] = ()
    """The ids of the former views whose deliveries count as this view's own."""
    follows: int | None = None
    """The source's own last view. For the records that it had, only that view counts."""
    joined_at: int = 0
    """The first pass of records that have fewer behind them, in a source that has no cap."""
    ceiling: int = 0
    """The first pass in which no record is left out for having been delivered."""
    offset: int = 0
    """The position at which the view began, less the source's `Counts.settled` then."""
    is_handed_over: bool = False
    """Whether the source is parked, and its view is among the former ones."""


@dataclass(frozen=True)
class SourceState:
    """What all lanes know of one source."""

    id: int
    seed: int | None
    """None for a source that is not shuffled."""
    fingerprint: Fingerprint
    share: float = 0.0
    """0 for a source that is parked, or that the schedule has not yet brought in."""
    started: bool = False
    """Whether the source has ever had a share."""
    cap: int | None = None
    overflow: str | None = None
    """The source's own rule. A source that has one other than "split" is never cut."""
    totals: Counts = field(default_factory=Counts)
    """The counts of lanes that a re-deal replaced."""
    inherited: tuple[int, int] | None = None
    eras: tuple[Era, ...] = ()
    blocks: str = ""
    """See `Order` for these three."""
    selection: str = ""
    """A digest of the source's exclusions and filter, or empty if it has none."""
    is_guarded: bool = False
    """Whether nobody has asked for answers to be cut, so that one that does not fit is refused."""

    sample: Sample | None = None
    """The records that have positions, if the source began with a `sample`. It never shrinks."""
    filter: str = ""
    """JSON of a filter that every delivered record passes. Older formats have none."""
    lineage: Lineage = Lineage()

    @property
    def size(self) -> int:
        """The positions in a pass that begins from now on."""
        return self.eras[-1].size if self.eras else self.fingerprint.size

    @property
    def in_blocks(self) -> bool:
        """Whether passes that begin from now on are in block order."""
        return bool(self.eras and self.eras[-1].window)

    @cached_property
    def order(self) -> Order:
        records = range(self.fingerprint.start, self.fingerprint.stop)
        return Order(records, self.seed, self.inherited, self.eras, self.blocks, self.sample)


@dataclass(frozen=True)
class View:
    """A source as it was up to `step`, and how far it had read."""

    id: int
    name: str
    step: int
    source: SourceState
    progress: Progress
    is_void: bool = False
    """Whether a `restart` has set its deliveries aside, so that no view inherits them."""

    @property
    def open_passes(self) -> range:
        """The passes that were begun and not finished. All before them were finished."""
        passes, progress = self.source.order.passes, self.progress
        first = passes.place(progress.lowest)[0]
        return range(first, max(first, passes.place(progress.frontier - 1)[0] + 1))

    @cached_property
    def estimates(self) -> dict[object, Any]:
        """Where `passes` keeps its results."""
        return {}


@dataclass(frozen=True)
class Change:
    """An entry of the log. Each is complete, so a run can be replayed from any of them."""

    step: int
    cause: Cause
    summary: str
    mixture: str
    """The mixture in force from here on, as JSON text."""
    file: str | None
    """The mixture's file, whose folder its relative paths start from."""
    settings: Settings
    """With the loader's own batch size and length, which the schedule may override."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """From old name to new."""
    skipped: int = 0
    """Batches, from `step` on."""
    adopted: Mapping[str, int] = field(default_factory=dict)
    """How many files each source gained."""
    selected: Mapping[str, str] = field(default_factory=dict)
    """The new `selection` of each source whose exclusions or filter changed."""
    shares: str = ""
    """`Run.shares` from here on."""
    at_tokens: int = 0
    """The token count at `step`, if the mixture's schedule goes by tokens."""
    redrawn: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each source that replaced its view or inherited records, the names it inherits from."""
    after_end: bool = False
    """Whether the lanes had looked for batch `step` and found the end, which moves cursors too."""


@dataclass(frozen=True)
class Run:
    """The part of the state that is the same in every lane."""

    settings: Settings
    unit: Unit
    stop: Stop
    sources: Mapping[str, SourceState]
    recipe: str
    """A digest of the mixture in force, without its paths."""
    file_digest: str
    """A digest of the mixture as last read from its file. `update()` holds until that changes."""
    log: tuple[Change, ...]
    token_offset: int = 0
    """The token count less `step * settings.positions`."""
    shares: str = ""
    """The shares from `set_shares`, if any. See `steering.encode_shares`."""
    extra: str = ""
    """The iterator's `extra` as JSON text, in a state that was saved."""
    upgraded_from: str = ""
    upgraded_at: int = 0
    """The earlier release whose checkpoint this run was read from, and that checkpoint's step."""
    formers: tuple[View, ...] = ()
    """The views that were replaced or handed over, oldest first. See `pruning`."""
    former_count: int = 0
    """How many there have been, and so the id of the next."""

    def tokens(self, step: int) -> int:
        """The token count at `step`, which must not be before the last change of batch shape."""
        return self.token_offset + step * (self.settings.positions or 0)

    @property
    def arguments(self) -> Settings:
        """The settings with the loader's own batch size and length, not the schedule's."""
        own = self.log[-1].settings
        return replace(self.settings, global_batch_size=own.global_batch_size, seq_len=own.seq_len)

    @cached_property
    def digest(self) -> str:
        """Equal on all hosts of one run. It leaves out paths, and what a schedule moves."""
        in_step, essential = self.settings.is_in_step, self.settings.essential
        sources = {
            name: [s.id, s.seed, s.fingerprint.digest, s.totals.nonzero(), s.inherited]
            + [s.cap, s.overflow] * in_step
            + [s.eras, s.blocks, s.selection] * bool(s.eras or s.selection)
            + [list(s.sample or ())] * bool(s.sample)
            for name, s in self.sources.items()
        }
        # Defaults are left out, here as in the totals, so that a later release can add one.
        values = ((field, getattr(essential, field.name)) for field in fields(Settings))
        settings = {field.name: value for field, value in values if value != field.default}
        history = [change.step * in_step for change in self.log]
        parts = [settings, self.unit, self.stop, sources, self.recipe, history]
        return digest_of(parts + [self.shares] * bool(self.shares))

    @cached_property
    def written(self) -> list[str]:
        """Where `codec` keeps this run's JSON text."""
        return []

    @cached_property
    def prunings(self) -> dict[frozenset[str], "Run"]:
        """Where `pruning` keeps its results."""
        return {}

    @cached_property
    def source_rows(self) -> dict[str, int]:
        """The place of each source in `sources`."""
        return {name: row for row, name in enumerate(self.sources)}

    def overflow_of(self, source: SourceState) -> str:
        """What becomes of a record that does not fit a row, unless it is refused."""
        if source.is_guarded or not self.settings.width:
            return "split"
        return source.overflow or str(self.settings.overflow)

    def is_bound(self, name: str) -> bool:
        """Whether a lane may have read the source, so that its fingerprint must hold.

        Under `mix()`, another host may be further on in the schedule.
        """
        source = self.sources.get(name)
        return source is not None and (source.started or not self.settings.is_in_step)

    def limit(self, source: SourceState) -> int:
        """The first position that may not be read."""
        if source.cap is not None:
            return min(source.cap, ENDLESS)
        return source.order.passes.start(1) if self.stop == "first_exhausted" else ENDLESS

    @cached_property
    def is_finite(self) -> bool:
        """Whether lanes can run out under the shares in force."""
        capped = (s.cap is not None for s in self.sources.values() if s.share)
        return self.stop != "never_exhausted" or all(capped)


class State(NamedTuple):
    """A run, and those of its lanes that one host runs (or all of them, once merged)."""

    run: Run
    lanes: Mapping[int, LaneState]

    @property
    def step(self) -> int:
        return max(lane.step for lane in self.lanes.values())

    @property
    def is_whole(self) -> bool:
        return len(self.lanes) == self.run.settings.lanes

    def ended_at(self, step: int) -> "State":
        lanes = {k: lane._replace(step=step, ended=True) for k, lane in self.lanes.items()}
        return State(self.run, lanes)

    def only(self, lanes: Iterable[int]) -> "State":
        return State(self.run, {k: self.lanes[k] for k in lanes})

    def counts(self, name: str) -> Counts:
        """The counts of these lanes. With lane 0, they include those from before a re-deal."""
        earlier = self.run.sources[name].totals if 0 in self.lanes else Counts()
        return add_counts([earlier, *(lane.cursors[name].counts for lane in self.lanes.values())])

    def progress(self, name: str, settled: int) -> int:
        """Records settled in the whole run, given those in these lanes: exact if all are here."""
        scaled = settled * self.run.settings.lanes // len(self.lanes)
        source = self.run.sources[name]
        return max(0, source.totals.settled + source.lineage.offset + scaled)

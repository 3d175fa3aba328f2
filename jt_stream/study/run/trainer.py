"""The training loop. A checkpoint holds its whole state, so a resumed run repeats exactly.

Under MPI the ranks share out the cases of each step, and only rank 0 reports and writes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import cachetools
import jittor as jt
import numpy as np

from ...loop.loop import Batch, Loop, Optimise
from ...ops import ranks
from ...ops.function import from_numpy
from ...ops.threads import inferring
from ..data.samples import Augmentation, Sample
from .folder import BEST, LAST, Arrays
from .prepare import PreparedRun
from .progress import Case, Reporter

MOMENTS = ("m", "values")  # as Jittor's AdamW names them
#: Crops come from this many scenes at a time, so that each is opened once in an epoch.
OPEN_SCENES = 8
#: Norms that will be frozen average their statistics over about this many cases.
AVERAGED = 50


@dataclasses.dataclass
class Progress:
    """Counts whole epochs, the steps done in the next one, and the sum of those steps' losses."""

    epoch: int = 0
    step: int = 0
    loss: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)


def _seed(key: object) -> None:
    """Seed Jittor by a hash, as it gives equal numbers for 0 and 1, and related ones nearby."""
    jt.set_global_seed(zlib.crc32(repr(key).encode()) >> 1, different_seed_for_mpi=False)


class Training:
    """Trains one run or one fold, from its start or from its last checkpoint."""

    def __init__(self, prepared: PreparedRun) -> None:
        self.prepared, self.folder = prepared, prepared.folder
        description = prepared.description
        self.settings, self.preprocessing = description.settings, description.preprocessing
        self.task, self.cases = description.task, prepared.cases("train")
        self.steps = prepared.steps
        self.progress = Progress()
        self._spacing = self.preprocessing.reader(self.settings.choices).spacing
        self._most_open = min(OPEN_SCENES, len(prepared.infos)) if self.settings.crop else 1
        self._opened = cachetools.LRUCache[int, Any](self._most_open)

    def run(self) -> list[dict[str, float]]:
        # No rank writes before all have seen the folder as it was.
        resumed = self.folder.has(LAST)
        if len(set(ranks.gather(resumed))) > 1:
            raise FileNotFoundError(
                f"only some ranks see {self.folder.path}. Put it on a shared disk."
            )
        with contextlib.ExitStack() as stack:
            if not jt.rank:
                stack.enter_context(self.folder.held())
            self._set_up(resumed)
            self.reporter = None
            if not jt.rank:
                self._describe()
                state = self.progress.epoch, self._done(), self._is_out_of_patience
                self.reporter = Reporter(self.prepared, *state)
                stack.enter_context(self.reporter).write(self.progress.history)
                self._say_how_norms_work()
            if not resumed:
                self._save(LAST)
            while self.progress.epoch < self.settings.epochs and not self._is_out_of_patience:
                self._train_epoch()
                self._validate()
            if self.reporter and self.progress.epoch < self.settings.epochs:
                self.reporter.say(
                    f"Stopped after epoch {self.progress.epoch}, as {self.settings.patience} in a "
                    "row did not lower the validation loss. Resume with more --patience to go on."
                )
            ranks.gather(None)  # so that every rank returns to a finished folder
        return self.progress.history

    def _set_up(self, resumed: bool) -> None:
        settings, description = self.settings, self.prepared.description
        _seed(settings.seed)
        spec = description.model_spec(settings.model, with_weights=not resumed)
        self.learner = self.task.learner(spec)
        is_trained = bool(spec.weights) or self.learner.is_pretrained
        self.pretrained = description.pretrained if resumed else is_trained
        if not self.preprocessing.mean:
            mean, std = self.learner.encoder.normalisation
            self.preprocessing = dataclasses.replace(self.preprocessing, mean=mean, std=std)
        arrays: Arrays = {}
        if resumed:
            arrays, progress = self.folder.load(LAST)
            self.progress = Progress(**progress)
            self.learner.restore(arrays)
        self.tile = self._bind()
        self._start_stage(arrays)
        ranks.gather(None)  # all have read the checkpoint
        self.saved_at = time.monotonic()

    def _describe(self) -> None:
        settled: dict[str, Any] = {"preprocessing": self.preprocessing, "tile": self.tile}
        settled |= {"backbone": self.learner.encoder.config, "pretrained": self.pretrained}
        self.folder.describe(dataclasses.replace(self.prepared.description, **settled))

    def _bind(self) -> int | list[int]:
        """Bind the learner, and return one tile for all items. Refuses a run that cannot fit."""
        prepared, description = self.prepared, self.prepared.description
        resources = self.settings.resources | {"tile": description.tile or self.settings.tile}
        mean, std = self.preprocessing.mean, self.preprocessing.std
        cache = description.cache(prepared.cache, writes=True)
        self.learner.bind(mean, std, cache, dtype=self.settings.dtype, **resources)
        self.learner.set_mode(True, self._live_norms, True)
        self._has_live_norms = bool(self.learner.live_norms)
        cases = [*self.cases, *prepared.cases("validation")]
        largest = max((prepared.shape(s, True) for case in cases for s in case), key=math.prod)
        share = max(prepared.work(case, True) for case in cases) / math.prod(largest[1:])
        held = self._most_open * max(info.cache_bytes for info in prepared.infos.values())
        return self.learner.encoder.reserve(largest, held, share)

    def _say_how_norms_work(self) -> None:
        assert self.reporter
        if 0 < self._live_epochs < self.settings.epochs:
            self.reporter.say(
                f"Norms use each image's statistics for {self._live_epochs} epoch(s), and then "
                "their averages, as predictions do"
            )
        self.learner.set_mode(False, False)
        if self.settings.crop and self.learner.encoder.takes_statistics:
            warnings.warn(
                f"{self.settings.model} takes statistics of its input, as InstanceNorm does, and a "
                "whole image's differ from a crop's. Pass --crop none, or use BatchNorm.",
                stacklevel=2,
            )

    @property
    def _live_epochs(self) -> int:
        """The epochs after which live norms freeze, or 0 if there are none or they never do."""
        return (self.settings.live_epochs or 0) * self._has_live_norms

    @property
    def _live_norms(self) -> bool:
        """Whether the backbone's norms use each image's statistics, as random weights must."""
        return self.settings.norms == "live" if self.settings.norms else not self.pretrained

    @property
    def _warm_epochs(self) -> int:
        """The epochs in which only the head learns. A random or frozen backbone needs none."""
        parts = {name.partition(".")[0] for name in self.learner.learned}
        return self.settings.warmup if self.pretrained and len(parts) > 1 else 0

    @property
    def _is_out_of_patience(self) -> bool:
        """Whether the loss has not fallen for `patience` epochs of the run's last stage."""
        patience = self.settings.patience
        losses = [row["val_loss"] for row in self.progress.history]
        if not (patience and losses):
            return False
        since = max(int(np.argmin(losses)) + 1, self._warm_epochs, self._live_epochs)
        return len(losses) - since >= patience

    def _start_stage(self, arrays: Arrays) -> None:
        """Make an optimiser for the warm-up or for what follows. `arrays` may hold its state."""
        learned, warming = self.learner.learned, self.progress.epoch < self._warm_epochs
        rates = {"head.": self.settings.head_lr}
        if not warming:
            rates["backbone."] = self.settings.lr
        parts = {part: [name for name in learned if name.startswith(part)] for part in rates}
        self.names = [names for names in parts.values() if names]
        self.rates = [rate for part, rate in rates.items() if parts[part]]
        for name, parameter in learned.items():
            parameter.requires_grad = not warming or name.startswith("head.")
        groups = [{"params": [learned[name] for name in names]} for names in self.names]
        self.optimizer = jt.optim.AdamW(groups, 0, weight_decay=self.settings.weight_decay)
        for key, moment in self._moments().items():
            moment.update(from_numpy(arrays.get(key, np.zeros(tuple(moment.shape))), "float32"))

    def _moments(self) -> dict[str, jt.Var]:
        return {
            f"optimizer.{kind}.{name}": moment
            for names, group in zip(self.names, self.optimizer.param_groups, strict=True)
            for kind in MOMENTS
            for name, moment in zip(names, group[kind], strict=True)
        }

    def _order(self) -> list[int]:
        """Return the epoch's draws. Draw `i` is case `i % len(cases)`, and has its own seed."""
        rng = np.random.default_rng([self.settings.seed, self.progress.epoch])
        count, draws = len(self.cases), self.prepared.draws
        passes = [rng.permutation(count) + start for start in range(0, draws, count)]
        order: list[int] = np.concatenate(passes)[:draws].tolist()
        if self.settings.crop:
            rows = rng.permutation(sorted({case[0].row for case in self.cases})).tolist()
            # Norms freeze on the statistics of the last group, so that must not be a small one.
            even = len(rows) / math.ceil(len(rows) / OPEN_SCENES)
            size = even if self.settings.live_epochs else OPEN_SCENES
            groups = {row: (place + 0.5) // size for place, row in enumerate(rows)}
            order.sort(key=lambda index: groups[self.cases[index % count][0].row])
        return order

    def _drawn(self, draws: Sequence[int]) -> list[Case]:
        return [self.cases[index % len(self.cases)] for index in draws]

    def _done(self) -> list[Case]:
        return self._drawn(self._order()[: self.progress.step * self.settings.batch])

    def _own_positions(self, cases: Sequence[Case], training: bool) -> list[int]:
        """Return this rank's positions. Cases, largest first, go to the least loaded rank."""
        work = [self.prepared.work(case, training) for case in cases]
        loads, positions = [0] * jt.world_size, []
        for position in sorted(range(len(cases)), key=lambda position: -work[position]):
            rank = loads.index(min(loads))
            loads[rank] += work[position]
            positions += [position] * (rank == jt.rank)
        return sorted(positions)

    def _train_epoch(self) -> None:
        progress, size, order = self.progress, self.settings.batch, self._order()
        is_early = self.settings.live_epochs is None or progress.epoch < self.settings.live_epochs
        in_backbone = self._live_norms and progress.epoch >= self._warm_epochs
        self.learner.set_mode(True, is_early and in_backbone, is_early)
        groups = (order[step * size :][:size] for step in range(progress.step, self.steps))
        steps = self._differentiate, self._reduce, self._schedule, Optimise(self.optimizer)
        loop = Loop(*steps, self._record)
        loop.run((self._drawn(group), group) for group in groups)

    def _differentiate(self, batch: Batch) -> None:
        """Sum the gradients of this rank's cases. `optimizer.backward` would reduce each."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        batch.loss, batch.output = 0.0, [np.zeros(tuple(p.shape), np.float32) for p in parameters]
        if self.settings.live_epochs:  # a mean of all steps so far, and later a moving one
            done = self.progress.epoch * self.steps + self.progress.step
            for norm in self.learner.live_norms:
                norm.momentum = 1 / min(done + 1, AVERAGED)
        for position in self._own_positions(batch.x, True):
            case = batch.x[position]
            seed = self.settings.seed, self.progress.epoch, batch.y[position]
            _seed(seed)  # for dropout, which must not depend on where a run resumed
            with self._watching(case):
                loss, _ = self._assess(case, seed)
                batch.loss += loss.item()
                parts = jt.grad(loss / len(batch.x), parameters, False)
                for total, part in zip(batch.output, parts, strict=True):
                    total += part.numpy()
            del loss, parts, part  # this frees the item's seams
            self._advance([case], training=True)

    def _reduce(self, batch: Batch) -> None:
        for total in batch.output:
            ranks.add_up(total)
        totals = (from_numpy(total, "float32").stop_grad() for total in batch.output)
        for group in self.optimizer.param_groups:
            group["grads"] = [next(totals) for _ in group["params"]]
        batch.loss, batch.output = sum(ranks.gather(batch.loss)), None
        self._advance_others(batch.x, training=True)

    def _schedule(self, _: Batch) -> None:
        settings, done = self.settings, self.progress.epoch * self.steps + self.progress.step
        decay = (1 + math.cos(math.pi * done / (settings.epochs * self.steps))) / 2
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * decay
        # Adam's bias correction needs the step, and Jittor counts only its own `backward`.
        warm_steps = self._warm_epochs * self.steps
        self.optimizer.n_step = 1 + (done if done < warm_steps else done - warm_steps)

    def _record(self, batch: Batch) -> None:
        self.progress.loss += batch.loss
        self.progress.step += 1
        if time.monotonic() - self.saved_at >= self.settings.checkpoint_every:
            self._save(LAST)

    def _advance(self, cases: Sequence[Case], training: bool) -> None:
        if self.reporter:
            self.reporter.advance(cases, training)

    def _advance_others(self, cases: Sequence[Case], training: bool) -> None:
        done = set(self._own_positions(cases, training))
        self._advance([case for i, case in enumerate(cases) if i not in done], training)

    @contextlib.contextmanager
    def _watching(self, case: Case) -> Iterator[None]:
        """Check afterwards that no file was replaced, even if an item failed to read."""
        try:
            yield
        finally:
            for item in case:
                for file in self.prepared.infos[item.row].files:
                    file.require_unchanged()

    def _assess(self, case: Case, seed: Sequence[int] | None = None) -> tuple[jt.Var, Any]:
        """Return a case's loss and outcome. With a `seed`, it is augmented and perhaps cropped."""
        samples, settings, options = [], self.settings, self.settings.task_options
        kinds = settings.augment, settings.flip_axes, self._spacing
        for number, item in enumerate(case):
            info = self.prepared.infos[item.row]
            item_seed = (*seed, number) if seed and number else seed
            window = self.task.window(item, info, options, item_seed) if item_seed else item.window
            if item.row not in self._opened:
                opener = functools.partial(self.preprocessing.open, item, self.settings.choices)
                self._opened[item.row] = functools.cache(opener), {}
            opener, kept = self._opened[item.row]
            augmentation = Augmentation(item_seed, *kinds) if item_seed else None
            samples.append(Sample(item, info, opener, window, augmentation, kept))
        loss, outcome = self.learner.assess(samples)
        if not (math.isfinite(loss.item()) and np.isfinite(outcome).all()):
            raise self._diverged(f"the loss of {case[0].name} (row {case[0].row})")
        return loss, outcome

    def _diverged(self, what: str) -> FloatingPointError:
        return FloatingPointError(
            f"{what} is not finite in epoch {self.progress.epoch + 1}, so the run stops with its "
            "checkpoints as they were. Look for NaN in the image, or start again with a lower --lr."
        )

    def _validate(self) -> None:
        progress, cases, found = self.progress, self.prepared.cases("validation"), {}
        self.learner.set_mode(False, False)
        if (
            self._has_live_norms and jt.world_size > 1
        ):  # validate with the statistics that are saved
            for name, p in self.learner.model.named_parameters():
                if name not in self.learner.learned:
                    p.assign(from_numpy(ranks.broadcast(p.numpy()), str(p.dtype)))
        for position in self._own_positions(cases, False):
            with self._watching(cases[position]), inferring():
                loss, outcome = self._assess(cases[position])
                found[position] = outcome, loss.item()
            self._advance([cases[position]], training=False)
        found = {position: pair for part in ranks.gather(found) for position, pair in part.items()}
        outcomes, losses = zip(*(found[position] for position in range(len(cases))), strict=True)
        self._advance_others(cases, training=False)
        targets = np.array([case[0].target for case in cases])
        row = {
            "epoch": progress.epoch + 1,
            "train_loss": progress.loss / self.prepared.draws,
            "val_loss": float(np.mean(losses)),
            **self.task.tracked(self.task.measures(np.array(outcomes), targets)),
        }
        best = all(row["val_loss"] < earlier["val_loss"] for earlier in progress.history)
        self.progress = Progress(progress.epoch + 1, history=[*progress.history, row])
        if self.progress.epoch == self._warm_epochs:
            self._start_stage({})
        if best:  # before the last, so that a run killed in between comes here again
            self._save(BEST)
        self._save(LAST)
        if self.reporter:
            self.reporter.write(self.progress.history)
            self.reporter.announce(row, best, self.task.never_found(np.array(outcomes), targets))

    def _save(self, name: str) -> None:
        if jt.rank:
            return
        jt.gc()  # a tile's blocks make room for the copies
        arrays = self.learner.arrays()
        if name == LAST:
            arrays |= {key: moment.numpy() for key, moment in self._moments().items()}
        for key, array in arrays.items():
            if not np.isfinite(array).all():
                raise self._diverged(key)
        self.folder.save(name, arrays, dataclasses.asdict(self.progress))
        self.saved_at = time.monotonic()

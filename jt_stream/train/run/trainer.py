"""Training on slides. One checkpoint holds its state after a step, and it repeats exactly.

Under MPI the ranks share out the slides of each step, and only rank 0 reports and writes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jittor as jt
import numpy as np
import sklearn.metrics  # noqa: F401  (now, so that a budget of memory counts it)

from ...images.augment import augment
from ...models.config import Config, config_of
from ...ops import ranks
from ...ops.function import from_numpy, trainable
from ...stream.module import Stream
from ..data.labels import Slide
from ..kit.loop import Batch, Loop
from ..kit.steps import Optimise
from ..tasks.classifier import Classifier, settle
from .folder import BEST, LAST, Arrays
from .prepare import Prepared
from .report import Reporter

MOMENTS = ("m", "values")  # as Jittor's AdamW names them


@dataclasses.dataclass
class Progress:
    """Whole epochs done, steps done in the next, and the sum of their slides' losses."""

    epoch: int = 0
    step: int = 0
    loss: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)


class Training:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.folder = prepared, prepared.folder
        description = prepared.description
        self.settings, self.intake = description.settings, description.intake
        self.objective, self.slides = description.objective, prepared.slides["train"]
        self.steps = math.ceil(len(self.slides) / self.settings.batch)
        self.progress = Progress()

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
                self.reporter = Reporter(self.prepared, self.progress.epoch, self._done())
                stack.enter_context(self.reporter).write(self.progress.history)
            if not resumed:
                self._save(LAST)
            while self.progress.epoch < self.settings.epochs:
                self._train_epoch()
                self._validate()
            ranks.gather(None)  # so that every rank returns to a finished folder
        return self.progress.history

    def _set_up(self, resumed: bool) -> None:
        settings = self.settings
        jt.set_global_seed(settings.seed, different_seed_for_mpi=False)
        source = Config(**self.prepared.description.backbone)
        self.model = Classifier(
            settings.model,
            source if resumed or settings.weights == "none" else settings.weights,
            self.intake.channels,
            settings.head,
            self.objective.outputs,
        )
        if not self.intake.mean:
            backbone = self.model.backbone
            self.intake = dataclasses.replace(self.intake, mean=backbone.mean, std=backbone.std)
        self.learned = {name: p for name, p in self.model.named_parameters() if trainable(p)}
        jt.sync(self.model.parameters())
        self.tile = self._choose_tile()
        arrays: Arrays = {}
        if resumed:
            arrays, progress = self.folder.load(LAST)
            self.model.restore(arrays)
            self.progress = Progress(**progress)
        self._start_stage(arrays)
        ranks.gather(None)  # all have read the checkpoint
        self.saved_at = time.monotonic()

    def _describe(self) -> None:
        config = config_of(self.model.backbone)
        backbone = {"norm_eps": config.norm_eps, "same_padding": config.same_padding}
        settled: dict[str, Any] = {"intake": self.intake, "tile": self.tile, "backbone": backbone}
        self.folder.describe(dataclasses.replace(self.prepared.description, **settled))

    def _choose_tile(self) -> int | list[int]:
        """One tile for all slides, which suits the largest. Refuses a run that cannot fit."""
        settings, headers = self.settings, self.prepared.headers.values()
        common = {name: getattr(settings, name) for name in ("dtype", "scratch", "memory")}
        common |= {"mean": self.intake.mean, "std": self.intake.std}
        self.stream = Stream(
            self.model, tile=self.prepared.description.tile or settings.tile, **common
        )
        self.model.set_live_norms(settings.live_norms)
        largest = max((header.shape for header in headers), key=math.prod)
        share = max(header.work for header in headers) / math.prod(largest[1:])
        return settle(self.stream, largest, max(header.cache_bytes for header in headers), share)

    @property
    def _warm_epochs(self) -> int:
        """A random backbone has nothing to protect."""
        return 0 if self.settings.weights == "none" else self.settings.warmup

    def _start_stage(self, arrays: Arrays) -> None:
        """The head alone, or everything, with a new optimiser. `arrays` may hold its state."""
        warming = self.progress.epoch < self._warm_epochs
        self.names = [
            [name for name in self.learned if name.startswith(part)]
            for part in (("head.",) if warming else ("head.", "backbone."))
        ]
        for name, parameter in self.learned.items():
            parameter.requires_grad = not warming or name.startswith("head.")
        groups = [{"params": [self.learned[name] for name in names]} for names in self.names]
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
        rng = np.random.default_rng([self.settings.seed, self.progress.epoch])
        order: list[int] = rng.permutation(len(self.slides)).tolist()
        return order

    def _done(self) -> list[Slide]:
        return [self.slides[i] for i in self._order()[: self.progress.step * self.settings.batch]]

    def _own(self, slides: Sequence[Slide]) -> list[int]:
        """This rank's positions. Each slide, from the largest, goes where there is least."""
        work = [self.prepared.headers[slide.row].work for slide in slides]
        loads, own = [0] * jt.world_size, []
        for position in sorted(range(len(slides)), key=lambda position: -work[position]):
            rank = loads.index(min(loads))
            loads[rank] += work[position]
            own += [position] * (rank == jt.rank)
        return sorted(own)

    def _train_epoch(self) -> None:
        progress, size, order = self.progress, self.settings.batch, self._order()
        self.model.set_live_norms(self.settings.live_norms and progress.epoch >= self._warm_epochs)
        groups = (order[step * size :][:size] for step in range(progress.step, self.steps))
        loop = Loop(
            self._differentiate,
            self._reduce,
            self._schedule,
            Optimise(self.optimizer),
            self._record,
        )
        loop.run(([self.slides[index] for index in group], group) for group in groups)

    def _differentiate(self, batch: Batch) -> None:
        """Sum the gradients of this rank's slides. `optimizer.backward` would reduce each."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        batch.loss, batch.output = 0.0, [np.zeros(tuple(p.shape), np.float32) for p in parameters]
        for position in self._own(batch.x):
            slide, seed = (
                batch.x[position],
                (self.settings.seed, self.progress.epoch, batch.y[position]),
            )
            with self._watching(slide):
                scores = self._scores(slide, seed)
                loss, grad = self._loss(slide, scores.numpy()[0])
                seeded = (scores * from_numpy(grad[None] / len(batch.x), "float32")).sum()
                parts = jt.grad(seeded, parameters, False)
                for total, part in zip(batch.output, parts, strict=True):
                    total += part.numpy()
            del scores, seeded, parts, part  # with them go the slide's seams
            batch.loss += loss
            self._advance([slide], training=True)

    def _reduce(self, batch: Batch) -> None:
        totals = iter(batch.output)
        for total in batch.output:
            ranks.add_up(total)
        for group in self.optimizer.param_groups:
            group["grads"] = [
                from_numpy(next(totals), "float32").stop_grad() for _ in group["params"]
            ]
        batch.loss, batch.output = sum(ranks.gather(batch.loss)), None
        self._advance_others(batch.x, training=True)

    def _schedule(self, _: Batch) -> None:
        settings, done = self.settings, self.progress.epoch * self.steps + self.progress.step
        decay = (1 + math.cos(math.pi * done / (settings.epochs * self.steps))) / 2
        for group, rate in zip(
            self.optimizer.param_groups, (settings.head_lr, settings.lr), strict=False
        ):
            group["lr"] = rate * decay
        # For Adam's correction of its start. Jittor counts only its own `backward`.
        warm_steps = self._warm_epochs * self.steps
        self.optimizer.n_step = 1 + (done if done < warm_steps else done - warm_steps)

    def _record(self, batch: Batch) -> None:
        self.progress.loss += batch.loss
        self.progress.step += 1
        if time.monotonic() - self.saved_at >= self.settings.checkpoint_every:
            self._save(LAST)

    def _advance(self, slides: Sequence[Slide], training: bool) -> None:
        if self.reporter:
            self.reporter.advance(slides, training)

    def _advance_others(self, slides: Sequence[Slide], training: bool) -> None:
        own = set(self._own(slides))
        self._advance([slide for i, slide in enumerate(slides) if i not in own], training)

    @contextlib.contextmanager
    def _watching(self, slide: Slide) -> Iterator[None]:
        """Checked afterwards, and also if the slide then fails to read."""
        try:
            yield
        finally:
            self.prepared.headers[slide.row].file.require_unchanged()

    def _scores(self, slide: Slide, seed: Sequence[int] | None = None) -> jt.Var:
        image = self.intake.open(slide.path, self.settings.choices)
        packed = self.prepared.headers[slide.row].mask
        mask = packed.open(slide.path) if packed else None
        if seed:
            image = augment(image, seed, self.settings.augment)
            mask = mask and augment(mask, seed, self.settings.augment)
        return self.stream(image, mask=mask)["scores"]

    def _loss(self, slide: Slide, scores: Any) -> tuple[float, Any]:
        if not np.isfinite(scores).all():
            raise self._diverged(f"the loss of {slide.name} (row {slide.row})")
        return self.objective.loss(scores.astype(float), np.array(slide.target))

    def _diverged(self, what: str) -> FloatingPointError:
        return FloatingPointError(
            f"{what} is not finite in epoch {self.progress.epoch + 1}, so the run stops with its "
            "checkpoints as they were. Look for NaN in the image, or start again with a lower --lr."
        )

    def _validate(self) -> None:
        progress, slides, found = self.progress, self.prepared.slides["validation"], {}
        self.model.set_live_norms(False)
        if self.settings.live_norms and jt.world_size > 1:  # those of the checkpoint are measured
            for name, p in self.model.named_parameters():
                if name not in self.learned:
                    p.assign(from_numpy(ranks.broadcast(p.numpy()), "float32"))
        for position in self._own(slides):
            with self._watching(slides[position]), jt.no_grad():
                values = self._scores(slides[position]).numpy()[0]
            found[position] = values, self._loss(slides[position], values)[0]
            self._advance([slides[position]], training=False)
        found = {position: pair for part in ranks.gather(found) for position, pair in part.items()}
        scores, losses = zip(*(found[position] for position in range(len(slides))), strict=True)
        self._advance_others(slides, training=False)
        row = {
            "epoch": progress.epoch + 1,
            "train_loss": progress.loss / len(self.slides),
            "val_loss": float(np.mean(losses)),
            **self.objective.measures(
                np.array(scores, float), np.array([s.target for s in slides])
            ),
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
            self.reporter.announce(row, best)

    def _save(self, name: str) -> None:
        if jt.rank:
            return
        jt.gc()  # a tile's blocks make room for the copies
        arrays = self.model.arrays()
        if name == LAST:
            arrays |= {key: moment.numpy() for key, moment in self._moments().items()}
        for key, array in arrays.items():
            if not np.isfinite(array).all():
                raise self._diverged(key)
        self.folder.save(name, arrays, dataclasses.asdict(self.progress))
        self.saved_at = time.monotonic()

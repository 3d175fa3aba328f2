"""The training loop. One checkpoint holds its state after a step, and it repeats exactly."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import jittor as jt
import numpy as np
import sklearn.metrics  # noqa: F401  (now, so that a budget of memory counts it)

from ..images.augment import augment
from ..ops.function import from_numpy, trainable
from .classifier import Classifier, Streamed
from .folder import BEST, LAST, Arrays
from .intake import open_mask
from .labels import Slide
from .report import Reporter
from .start import Prepared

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
        with self.folder.held():
            self._set_up()
            with Reporter(self.prepared, self.progress.epoch, self._done()) as self.reporter:
                self.reporter.write(self.progress.history)
                while self.progress.epoch < self.settings.epochs:
                    self._train_epoch()
                    self._validate()
        return self.progress.history

    def _set_up(self) -> None:
        settings, resumed = self.settings, self.folder.has(LAST)
        jt.set_global_seed(settings.seed)
        weights = None if resumed or settings.weights == "none" else settings.weights
        self.model = Classifier(
            settings.model, weights, self.intake.channels, settings.head, self.objective.outputs
        )
        self.learned = {name: p for name, p in self.model.named_parameters() if trainable(p)}
        jt.sync(self.model.parameters())
        tile = self._choose_tile()
        arrays: Arrays = {}
        if resumed:
            arrays, progress = self.folder.load(LAST)
            self.model.restore(arrays)
            self.progress = Progress(**progress)
        self._start_stage(arrays)
        self.folder.describe(dataclasses.replace(self.prepared.description, tile=tile))
        if not resumed:
            self._save(LAST)
        self.saved_at = time.monotonic()

    def _choose_tile(self) -> int:
        """One for all slides, which suits the largest. Refuses a run that cannot fit."""
        settings, headers = self.settings, self.prepared.headers.values()
        common = {name: getattr(settings, name) for name in ("dtype", "scratch", "memory")}
        common |= {"mean": self.intake.mean, "std": self.intake.std}
        self.streamed = Streamed(
            self.model, tile=self.prepared.description.tile or settings.tile, **common
        )
        self.model.set_live_norms(settings.live_norms)
        largest = max((header.shape for header in headers), key=math.prod)
        return self.streamed.settle(largest, max(header.cache_bytes for header in headers))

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

    def _train_epoch(self) -> None:
        progress, size, order = self.progress, self.settings.batch, self._order()
        self.model.set_live_norms(self.settings.live_norms and progress.epoch >= self._warm_epochs)
        while progress.step < self.steps:
            progress.loss += self._step(order[progress.step * size :][:size])
            progress.step += 1
            if time.monotonic() - self.saved_at >= self.settings.checkpoint_every:
                self._save(LAST)

    def _step(self, batch: Sequence[int]) -> float:
        settings, progress, total = self.settings, self.progress, 0.0
        for index in batch:
            scores = self._scores(self.slides[index], (settings.seed, progress.epoch, index))
            loss, grad = self._loss(self.slides[index], scores.numpy()[0])
            self.optimizer.backward((scores * from_numpy(grad[None] / len(batch), "float32")).sum())
            del scores  # with it go the slide's seams
            jt.sync_all()
            total += loss
            self.reporter.advance(self.slides[index], training=True)
        done = progress.epoch * self.steps + progress.step
        decay = (1 + math.cos(math.pi * done / (settings.epochs * self.steps))) / 2
        for group, rate in zip(
            self.optimizer.param_groups, (settings.head_lr, settings.lr), strict=False
        ):
            group["lr"] = rate * decay
        # Jittor would count every slide as a step, in Adam's correction for its start.
        warm_steps = self._warm_epochs * self.steps
        self.optimizer.n_step = 1 + (done if done < warm_steps else done - warm_steps)
        self.optimizer.step()
        jt.sync_all()
        return total

    def _scores(self, slide: Slide, seed: Sequence[int] | None = None) -> jt.Var:
        image = self.intake.open(slide.path)
        mask = open_mask(slide.mask, image) if slide.mask else None
        if seed:
            kinds = set(self.settings.augment)
            image = augment(image, seed, kinds)
            mask = mask and augment(mask, seed, kinds & {"flips", "turns"})
        return self.streamed(image, mask)["scores"]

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
        progress, slides, scores, losses = self.progress, self.prepared.slides["validation"], [], []
        self.model.set_live_norms(False)
        for slide in slides:
            with jt.no_grad():
                scores.append(self._scores(slide).numpy()[0])
            losses.append(self._loss(slide, scores[-1])[0])
            self.reporter.advance(slide, training=False)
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
        self.reporter.write(self.progress.history)
        self.reporter.announce(row, best)

    def _save(self, name: str) -> None:
        jt.gc()  # a tile's blocks make room for the copies
        arrays = self.model.arrays()
        if name == LAST:
            arrays |= {key: moment.numpy() for key, moment in self._moments().items()}
        for key, array in arrays.items():
            if not np.isfinite(array).all():
                raise self._diverged(key)
        self.folder.save(name, arrays, dataclasses.asdict(self.progress))
        self.saved_at = time.monotonic()

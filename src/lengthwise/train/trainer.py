"""A model with its optimizer, on one or several ranks: one step, and its checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from lengthwise import allocator, hardware
from lengthwise.data.batches import Batch, rows_of_rank
from lengthwise.data.source import Source
from lengthwise.errors import OUT, UserError
from lengthwise.models import LengthwiseForCausalLM
from lengthwise.recipe.train_section import Phase, TrainSettings
from lengthwise.runs import metrics
from lengthwise.runs.folder import RunFolder
from lengthwise.train import activations, trackers
from lengthwise.train.carry import Carry
from lengthwise.train.checkpoint import checkpoints
from lengthwise.train.distillation import POOL_SEED, Teacher
from lengthwise.train.distributed import ranks, sharding
from lengthwise.train.optim.optimizer import Optimizer, frozen_in
from lengthwise.train.plan import Plan, Scores
from lengthwise.train.position import Position

# Scores the model on validation data, given the source, a length and the step.
Validate = Callable[[Source, int, int], Scores]


class Trainer:
    """Weights stay in fp32. With bf16 precision, the matmuls run under autocast."""

    def __init__(
        self,
        model: LengthwiseForCausalLM,
        source: Source,
        settings: TrainSettings,
        seed: int,
        paired: bool = False,
        teacher: Teacher | None = None,
    ) -> None:
        trackers.check(settings.trackers)
        self.model, self.source, self.settings, self.seed = model, source, settings, seed
        self.ranks = ranks.Ranks(settings, model)
        self.device = self.ranks.device
        self.teacher = teacher
        if teacher is not None:
            teacher.model.to(self.device).set_backend(settings.backend)
        self.dtype = hardware.compute_dtype(settings.precision, self.device)
        if self.device.type == "cpu":
            allocator.keep_freed_memory()
        model.to(torch.float32).set_backend(settings.backend)
        if settings.gradient_checkpointing:
            activations.enable_checkpointing(model)
        for phase in settings.phases:  # A phase that cannot run fails before the first one does.
            self.enter(phase)
        self.forward = self.ranks.prepare(model.requires_grad_(True))
        self._frozen: set[torch.Tensor] = set()  # as `requires_grad_` has just made it
        self.optimizer = Optimizer(model, settings.optimizer, self.dtype)
        self.plan = Plan(settings, Position(), paired)
        self.carry: Carry | None = None
        if settings.carry_state:
            size = settings.batch_size
            own = rows_of_rank(size, self.ranks.index, self.ranks.count) % size
            self.carry = Carry(model, settings.carried_share, own, size)
        if settings.windows and not model.has_attention_layers:
            raise UserError("train.windows needs a model with attention.")
        for window in settings.windows:
            model.narrowed(window)  # It refuses a layer that a mask cannot narrow.

    def restore(self, folder: RunFolder) -> None:
        """Go to the folder's newest checkpoint, if it has one."""
        position, carried = checkpoints.restore(folder.checkpoints, self.optimizer)
        if self.carry is not None:
            self.carry.ends = [x[self.carry.rows] for x in carried]
        self.plan.position = position
        if len(set(self.ranks.gather((position.step, self.source.fingerprint)))) > 1:
            raise UserError(
                "The ranks found different checkpoints or data. Put ",
                OUT,
                " and LENGTHWISE_CACHE on a file system that all nodes share.",
            )

    def save(self, folder: RunFolder) -> None:
        carried = []
        if self.carry is not None:
            of_ranks = self.ranks.gather([x.cpu() for x in self.carry.ends])
            batch_size = self.settings.batch_size
            carried = [torch.cat(shares)[:batch_size] for shares in zip(*of_ranks, strict=True)]
        position, data = self.plan.position, self.source.fingerprint
        checkpoints.save(folder.checkpoints, self.optimizer, position, data, carried, self.ranks)

    def enter(self, phase: Phase) -> None:
        """Switch the model's parts on or off, and freeze those that the phase names."""
        self.model.train()
        self.model.set_attention(phase.attention)
        self.model.set_copy_head(phase.copy_head or self.model.config.copy_head is None)
        self._phase = phase
        self._frozen = frozen_in(self.model, phase)
        if phase.distill == "layers":
            self._teacher.stored_steps(self.settings, phase)  # It refuses too small a budget.
            new = {p for part in self._teacher.parts.values() for p in part.parameters()}
            self._frozen |= set(self.model.parameters()) - new
        with self._in_window():  # It refuses a window that has no effect.
            pass
        # FSDP settles once which parameters it trains. There, the gradients are made and dropped.
        for parameter in self.model.parameters():
            parameter.requires_grad_(self.ranks.sharded or parameter not in self._frozen)
        absent = {p for block in self.model.blocks() if block.absent for p in block.parameters()}
        if not self.model.model.copies and (head := self.model.model.copy_head) is not None:
            absent.update(head.parameters())
        if (self._frozen | absent).issuperset(self.model.parameters()):
            raise UserError(f"The phase {phase.name!r} has no parameter left to train.")

    @property
    def _teacher(self) -> Teacher:
        assert self.teacher is not None
        return self.teacher

    def _in_window(self) -> AbstractContextManager[None]:
        window = self._phase.window
        return nullcontext() if window is None else self.model.overridden(window=window)

    def batch(self, source: Source, step: int, rows: int, length: int, pair: int | None) -> Batch:
        """Fitting layers goes through the same stored sequences again and again."""
        if self._phase.distill != "layers":
            return source.batch(self.seed, step, rows, length, pair)
        stored = self._teacher.stored_step(self.settings, self._phase, self.seed, step)
        whole = source.batch(POOL_SEED, stored, self.settings.batch_size, length)
        return whole.rows(slice(rows))

    def step(self, validate: Validate) -> metrics.Row:
        """Update the weights once, and validate where that is due. Returns the log's entry."""
        started = time.perf_counter()
        plan, position, phase = self.plan, self.plan.position, self.plan.phase
        task_settings = plan.difficulty.task_settings
        length = plan.length(self.seed)
        source = self.source.adjusted(phase.mix, task_settings)
        batch = self.batch(source, position.step, self.settings.batch_size, length, plan.pair)
        with self.model.narrowed(plan.window(self.seed)):
            loss = self.gradient(batch)
        limit = self.settings.clip or math.inf
        norm = float(sharding.whole(clip_grad_norm_(self.optimizer.parameters.values(), limit)))
        if not math.isfinite(loss + norm):
            raise checkpoints.not_finite("The loss or its gradient", position.step + 1)
        learning_rates = plan.learning_rates()
        self.optimizer.step(learning_rates, phase.lr_scale)
        position.step += 1

        row: metrics.Row = {"step": position.step, "loss": loss, "phase": phase.name}
        row |= {**learning_rates, "grad_norm": norm, "length": length}
        if task_settings:
            row["task"] = task_settings
        row["tokens_per_second"] = round(batch.inputs.numel() / (time.perf_counter() - started))

        @cache
        def scores_at(length: int) -> Scores:
            with sharding.outside_forward(self.model):
                found = validate(self.source.adjusted({}, task_settings), length, position.step)
            return self.ranks.gather(found)[0]  # All ranks must come to one decision.

        if (scores := plan.review(scores_at)) is not None:
            row["validation"] = scores
        position.seconds += time.perf_counter() - started
        return {**row, "seconds": round(position.seconds, 2)}

    def gradient(self, batch: Batch) -> float:
        """`accumulate`, from the states in which the last step ended if those are carried."""
        if self.carry is None:
            return self.accumulate(batch)
        position = self.plan.position
        if position.step == position.phase_start:  # A phase may have other layers than the last.
            self.carry.ends = []
        with hardware.autocast(self.device, self.dtype), self._in_window():
            self.carry.begin(self.seed, position.step)
        loss = self.accumulate(batch, self.carry)
        self.carry.finish()
        return loss

    def accumulate(self, batch: Batch, carry: Carry | None = None) -> float:
        """Add the gradient of the mean loss over all the batch's targets. Returns that loss."""
        # The ranks' gradients are averaged, so each divides by its even share of the targets.
        targets = (batch.target_count or 1) / self.ranks.count
        own = batch.share(self.ranks.index, self.ranks.count)
        parts = own.split(self.settings.micro_batch_size or len(own.inputs))
        if not self.model.training:  # The call visits every module, which a small model notices.
            self.model.train()
        with self._in_window():
            if self._phase.distill == "layers":
                total = self._through_layers(parts, len(batch.inputs) / self.ranks.count)
            else:
                total = self._through_model(parts, targets, carry)
        for parameter in self._frozen:
            parameter.grad = None
        return self.ranks.mean(total)

    def _through_model(self, parts: list[Batch], targets: float, carry: Carry | None) -> Tensor:
        total = torch.zeros(())
        for part in parts:
            with self.ranks.no_sync(self.forward, part is not parts[-1]):
                with hardware.autocast(self.device, self.dtype):
                    arguments: dict[str, Any] = part.arguments(self.device)
                    if carry is not None:
                        arguments["cache"] = carry.cache_for(part)
                    loss = self._loss(arguments, targets)
                torch.autograd.backward(loss)
            if carry is not None:
                carry.keep(part, arguments["cache"])
            total = total + loss.detach()
        return total

    def _loss(self, arguments: dict[str, Any], targets: float) -> Tensor:
        if self._phase.distill == "logits":
            return self._teacher.logit_loss(self.forward, arguments) / targets
        loss: Tensor = self.forward(
            **arguments, num_items_in_batch=targets, output_logits=False
        ).loss
        return loss

    def _through_layers(self, parts: list[Batch], sequences: float) -> Tensor:
        total = torch.zeros(())
        for part, number in product(parts, self._teacher.trained_layers()):
            with hardware.autocast(self.device, self.dtype):
                loss = self._teacher.layer_loss(number, part) / sequences
            torch.autograd.backward(loss)
            total = total + loss.detach()
        self.ranks.average_gradients(self.model.parameters())
        return total

    def whole_model(self) -> LengthwiseForCausalLM | None:
        """Unsharded, and on the main rank only. Every rank must call it."""
        if not self.ranks.sharded:
            return self.model if ranks.is_main() else None
        weights = sharding.collect(self.model.state_dict(), ranks.is_main())
        if not ranks.is_main():
            return None
        with torch.random.fork_rng(devices=[]):
            model = LengthwiseForCausalLM(self.model.config)
        model.load_state_dict(weights)
        model.generation_config = self.model.generation_config
        model.to(self.device).set_backend(self.settings.backend)
        return model

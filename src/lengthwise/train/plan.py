"""Where a run stands, and what its settings ask for there."""

from dataclasses import dataclass

from lengthwise.data.batches import generator
from lengthwise.recipe.train_section import Phase, TrainSettings


@dataclass
class Position:
    """With the weights and the optimiser's moments, this is all of a run's state."""

    step: int = 0  # the number taken
    phase: int = 0  # the number of phases finished
    phase_start: int = 0
    length_gain: int = 0  # what the curriculum has added to its start
    task_gain: int = 0  # the same for the task's curriculum
    seconds: float = 0.0


class Plan:
    def __init__(self, settings: TrainSettings, position: Position, paired: bool = False) -> None:
        self.settings, self.position, self.paired = settings, position, paired

    @property
    def finished(self) -> bool:
        return self.position.phase == len(self.settings.phases) + len(self.settings.extend_to)

    def ahead(self) -> list[tuple[Phase, int]]:
        """Each phase still to end, with its last step if no goal ends one early.

        An extension repeats the last phase, with a schedule that spans the extension alone.
        """
        settings, end, ahead = self.settings, self.position.phase_start, []
        for phase in settings.phases[self.position.phase :]:
            end = settings.steps if phase.steps is None else end + phase.steps
            ahead.append((phase, end))
        last = settings.phases[-1]
        for end in settings.extend_to[max(0, self.position.phase - len(settings.phases)) :]:
            own = {"name": f"to {end}", "schedule": last.schedule or settings.schedule}
            ahead.append((last.model_copy(update={**own, "until": None}), end))
        return ahead

    @property
    def phase(self) -> Phase:
        return self.ahead()[0][0]

    @property
    def phase_end(self) -> int:
        return self.ahead()[0][1]

    @property
    def run_end(self) -> int:
        return max([self.position.step, *(end for _, end in self.ahead())])

    def steps_left(self) -> list[tuple[Phase, int]]:
        """Each phase still to end, and the most steps that it has to take."""
        left, start = [], self.position.step
        for phase, end in self.ahead():
            left.append((phase, end - start))
            start = end
        return left

    @property
    def full_length(self) -> int:
        return self.phase.length or self.settings.length

    @property
    def longest(self) -> int:
        """The longest length that the curriculum allows so far."""
        curriculum = self.settings.curriculum
        if curriculum is None or not self.phase.curriculum:
            return self.full_length
        return min(self.full_length, curriculum.start + self.position.length_gain)

    @property
    def task_changes(self) -> dict[str, int]:
        """The setting that the task's curriculum has reached, while that applies."""
        rising = self.settings.task_curriculum
        if rising is None or not self.phase.task_curriculum:
            return {}
        value = rising.start + self.position.task_gain
        return {rising.setting: value} if value <= rising.end else {}

    @property
    def shortest(self) -> int:
        return min(self.settings.min_length or self.longest, self.longest)

    @property
    def pair(self) -> int | None:
        """The sum of an even step's length and the next one's, if lengths are drawn in pairs."""
        return self.shortest + self.longest if self.paired and self.settings.min_length else None

    def length(self, seed: int) -> int:
        step, pair = self.position.step, self.pair
        rng = generator("lengths", seed, step if pair is None else step // 2)
        length = int(rng.integers(self.shortest, self.longest, endpoint=True))
        return pair - length if pair is not None and step % 2 else length

    def window(self, seed: int) -> int | None:
        """The tokens that attention may see in the next step. None leaves it as it is."""
        if not (windows := self.settings.windows):
            return None
        return windows[generator("windows", seed, self.position.step).integers(len(windows))]

    def rates(self) -> dict[str, float]:
        """The next step's learning rates."""
        phase, optimizer, start = self.phase, self.settings.optimizer, self.position.phase_start
        if phase.schedule is None:
            _, end = self.ahead()[-1 - len(self.settings.extend_to)]
            factor = self.settings.schedule.factor(self.position.step, end)
        else:
            factor = phase.schedule.factor(self.position.step - start, self.phase_end - start)
        rates = {"lr": factor * (phase.lr or optimizer.lr)}
        if optimizer.name == "muon":
            rates["muon_lr"] = factor * (phase.muon_lr or optimizer.muon_lr)
        return rates

    def end_phase(self) -> None:
        self.position.phase += 1
        self.position.phase_start = self.position.step

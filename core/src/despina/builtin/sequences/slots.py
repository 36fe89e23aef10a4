"""The places that sequences hold on instances."""

import heapq

from despina.builtin.sequences.strategies import Ready, Sequence


class Seats:
    """One instance's slots."""

    def __init__(self) -> None:
        self.seated: set[Sequence] = set()
        self.ready = Ready()
        """Those whose next step can run, longest wait first."""
        self.down = self.retired = False
        self.freed: list[int] = []
        """A heap of the free slots below the highest ever used, so that a huge slot count costs nothing."""


class Slots:
    def __init__(self, per_instance: int, instances: int) -> None:
        self._per_instance = per_instance
        self.instances = {index: Seats() for index in range(instances)}

    def vacancy(self) -> tuple[int, int] | None:
        """A free slot and its instance: the lowest slot number over all instances, which spreads sequences out."""
        return min(
            (
                (seats.freed[0] if seats.freed else len(seats.seated), index)
                for index, seats in self.instances.items()
                if len(seats.seated) < self._per_instance and not seats.down and not seats.retired
            ),
            default=None,
        )

    def seat(self, sequence: Sequence, vacancy: tuple[int, int]) -> None:
        sequence.slot, sequence.instance = vacancy
        seats = self.instances[sequence.instance]
        if seats.freed:
            heapq.heappop(seats.freed)
        seats.seated.add(sequence)

    def unseat(self, sequence: Sequence) -> None:
        seats = self.instances[sequence.instance]
        seats.seated.remove(sequence)
        heapq.heappush(seats.freed, sequence.slot)
        sequence.slot = -1

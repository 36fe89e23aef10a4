"""How long a batch takes, as learnt from the batches that have run."""

# How far one batch can move the line's height and its slope towards what it took.
_HEIGHT_GAIN, _SLOPE_GAIN = 0.15, 0.5
_LEAST_SLOPE = 0.02  # Rows are never taken to be free: they make up at least this share of a usual batch's time.


class CostModel:
    """A batch's time as the line `fixed + per_row * rows`, which each batch pulls towards its own time.

    The line rises and falls within a few batches, as it must when the machine slows down or recovers. Its slope changes
    only as far as a batch's size is unusual. So the time that a busy core takes from every batch counts as fixed, and
    does not make small batches look cheaper than they are.
    """

    def __init__(self, guess: float) -> None:
        """`guess` stands for the time of one row until a batch has run."""
        # Until sizes differ, assume that batching pays. The opposite belief would never be put to the test.
        self.fixed, self.per_row = 0.9 * guess, 0.1 * guess
        self.most_rows = 0
        self._usual_rows = 1.0
        self._batches = 0

    def __call__(self, rows: float) -> float:
        return self.fixed + self.per_row * rows

    def observe(self, rows: int, time: float) -> None:
        self._batches += 1
        self.most_rows = max(self.most_rows, rows)
        gain = max(_HEIGHT_GAIN, 1 / self._batches)
        expected = self(rows)
        error = min(time, 3 * expected) - expected  # One stall, or a cold start, says little about the next batch.
        offset = rows - self._usual_rows
        if self._batches == 1 or self.most_rows == 1:
            per_row = self.per_row * (1 + gain * error / expected)  # It is still a guess, so keep it in proportion.
        else:
            # An offset that is small beside the largest batch would teach mostly noise, and so counts for little.
            per_row = self.per_row + _SLOPE_GAIN * error * offset / (offset**2 + (self.most_rows / 2) ** 2)
        per_row = min(per_row, time / rows)  # Noise only adds time, so one quick batch refutes a steeper slope.
        self._usual_rows += gain * offset
        self._set_line(self(self._usual_rows) + gain * error, per_row)

    def doubt(self) -> None:
        """Assume that a little more of a batch's time is fixed, so that a larger batch is tried in the end."""
        self._set_line(self(self._usual_rows), 0.98 * self.per_row)

    def smallest_batch(self, efficiency: float, rows: int) -> float:
        """The smallest size whose throughput is `efficiency` times that of batches of `rows`."""
        return efficiency * rows * self.fixed / (self.fixed + (1 - efficiency) * rows * self.per_row)

    def _set_line(self, usual_time: float, per_row: float) -> None:
        usual_time = max(usual_time, 1.0)
        steepest = usual_time / self._usual_rows
        self.per_row = min(max(per_row, _LEAST_SLOPE * steepest), steepest)
        self.fixed = max(usual_time - self.per_row * self._usual_rows, 0.0)

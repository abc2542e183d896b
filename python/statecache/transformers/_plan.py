"""Orders a batch's prompts so that a prefix that several of them have is computed or restored once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ._batch import Row

# Nearly all prompts share their first few tokens, and those aren't worth a forward pass or a checkpoint.
MIN_GAIN_TOKENS = 16


def common_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


@dataclass(eq=False)
class Step:
    """How one row's state is made."""

    row: Row
    start: int  # the tokens that it takes from its donor, or else from its hit
    max_start: int
    donor: "Step | None" = None  # an earlier step
    forks: set[int] = field(default_factory=set)  # the lengths at which later steps copy its state


def share_prefixes(
    steps: Sequence[Step], min_fork: int, is_worth_resuming: Callable[[Row, int], bool]
) -> list[Step]:
    """Gives a donor to each step that gains by one, and returns the steps in the order to run them."""
    ordered = sorted(steps, key=lambda step: step.row.prompt)
    previous: list[int] = []
    donors: list[tuple[int, Step]] = []  # with the tokens that each has in common with the latest prompt
    for step in ordered:
        # In sorted order, no earlier prompt has more in common with this one than the previous one has.
        common = common_tokens(previous, step.row.prompt)
        donors = [(min(tokens, common), donor) for tokens, donor in donors if donor.start <= common]
        offers = [(min(tokens, donor.max_start, step.max_start), donor) for tokens, donor in donors]
        least = max(min_fork, MIN_GAIN_TOKENS, step.start)
        offers = [(tokens, donor) for tokens, donor in offers if tokens >= max(least, donor.start)]
        if offers:
            tokens, donor = max(offers, key=lambda offer: offer[0])
            # A forward pass costs more than the few tokens past a place where the donor stops anyway.
            stops = [
                stop
                for stop in (donor.start, *donor.forks)
                if least <= stop <= tokens < stop + MIN_GAIN_TOKENS
            ]
            start = max(stops, default=tokens)
            if is_worth_resuming(step.row, start):
                step.start, step.donor = start, donor
                donor.forks.add(start)
        previous = step.row.prompt
        donors.append((len(previous), step))
    return ordered

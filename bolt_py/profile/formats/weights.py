"""Adding up profiles, each times a weight."""

from collections import Counter
from decimal import Decimal

from bolt_py.errors import BadInputError
from bolt_py.profile.model import BranchKey, Profile, SampleKey

ONE = 10**18  # Sums are kept in these parts of a count, so that many small ones lose nothing.


class WeightedSum:
    def __init__(self) -> None:
        self._kind: Profile | None = None
        self._branches, self._mispredicted = Counter[BranchKey](), Counter[BranchKey]()
        self._samples, self._memory = Counter[SampleKey](), Counter[BranchKey]()

    def add(self, profile: Profile, weight: float, where: str) -> None:
        if profile.is_empty:
            return
        self._kind = self._kind or profile
        try:
            self._kind.take_header(profile)
        except BadInputError as error:
            raise BadInputError(f"{where}: {error}") from None
        factor = int(Decimal(str(weight)) * ONE)
        for key, (count, mispredicted) in profile.branches.items():
            self._branches[key] += count * factor
            self._mispredicted[key] += mispredicted * factor
        for place, count in profile.samples.items():
            self._samples[place] += count * factor
        for key, count in profile.memory.items():
            self._memory[key] += count * factor

    def rounded(self) -> Profile:
        """Down, or a profile that is weighted again and again would never fade away."""
        total = Profile()
        total.take_header(self._kind or total)
        for key, parts in self._branches.items():
            if parts >= ONE:
                total.add_branch(key, parts // ONE, self._mispredicted[key] // ONE)
        for place, parts in self._samples.items():
            if parts >= ONE:
                total.add_sample(place, parts // ONE)
        for key, parts in self._memory.items():
            if parts >= ONE:
                total.add_memory(key, parts // ONE)
        return total

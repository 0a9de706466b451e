"""A program while it is written. Functions call only earlier ones, so every run ends."""

from dataclasses import dataclass, field

# A program has a random part of these, so that no feature always hides the faults of another.
FEATURES = (
    "switches",
    "unchecked switches",
    "gotos",
    "label values",
    "pointer equality",
    "pointer order",
    "tail calls",
    "indirect calls",
    "library calls",
    "frames",
    "recursion",
    "backtraces",
    "return addresses",
    "assembly",
)
CPP_FEATURES = ("exceptions", "virtual calls")
MAX_COST = 400  # Roughly, the statements that one call of a function may run.


@dataclass
class Function:
    """Each takes a u64 and returns one."""

    name: str
    cost: int = 1
    attributes: str = ""
    body: str = ""  # Empty for assembly.
    is_global: bool = False


@dataclass
class Draft:
    chance: object
    features: set
    functions: list = field(default_factory=list)
    declarations: list = field(default_factory=list)  # Between the prototypes and the bodies.
    assembly: list = field(default_factory=list)
    expressions: list = field(default_factory=list)  # Values that assembly offers to C.
    names: int = 0

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def number(self):
        return self.chance.randrange(1, 1 << self.chance.choice([4, 7, 16, 30]))

    def callees(self, caller, count=1, repeats=1):
        """Functions of which `caller` can afford one call; none if there are none."""
        room = (MAX_COST - caller.cost) // repeats
        affordable = [function for function in self.functions if function.cost <= room]
        chosen = self.chance.choices(affordable, k=count) if affordable else []
        caller.cost += repeats * max((function.cost for function in chosen), default=0)
        return chosen

    def choose(self, options):
        """`options` are rows of a weight, a value, and the features that it needs."""
        usable = [row for row in options if self.features.issuperset(row[2:])]
        return self.chance.choices([row[1] for row in usable], [row[0] for row in usable])[0]

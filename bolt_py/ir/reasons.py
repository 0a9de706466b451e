"""Why a function stays where it is."""

from enum import Enum
from typing import NamedTuple


class Reason(Enum):
    """Each value is the sentence for the user."""

    # It cannot be read.
    STUB = "it is a PLT stub"
    UNBOUNDED = "it has neither a size nor an FDE"
    OVERLAPPING = "its bounds overlap other code"
    DATA_IN_CODE = "data or unknown instructions inside its code"
    JUMP_INTO_INSTRUCTION = "a jump lands inside an instruction"
    RIGID = "an instruction that cannot be moved"
    OPEN_END = "it has no FDE and does not end like code"
    BAD_RELOCATION = "a relocation disagrees with the code or lies outside its section"
    BAD_FRAME = "bad call frame information"
    BAD_LSDA = "bad LSDA"
    PARTS_WITHOUT_FDE = "only some of its parts have an FDE"
    SIGNAL_FRAME = "it is a signal frame"
    MIXED_PERSONALITIES = "its parts have different personality routines"
    RELOCATED_PERSONALITY = "the pointer to its personality routine needs a relocation"
    # The program depends on its address.
    LOADER_WRITES = "the loader writes into its code"
    EMBEDDED = "it is in code that is used as data"
    SECTION_BOUNDS = "the program uses the bounds of its section"
    MEASURED = "the program measures its code"
    PATCH_ROOM = "it starts with room for a patch at run time"
    FIXED_PROBE = "it has a USDT probe whose note cannot be added to"
    YIELDS_ADDRESS = "a call that yields the code's own address"
    RETURN_ADDRESS_USED = "it calls code that uses its return address"
    LABEL_TAKEN = "code takes an address inside it"
    LABEL_LISTED = "data holds an address inside it"
    LABEL_EXPORTED = "an address inside it is exported"
    TABLE_ESCAPES = "its table of labels is used for more than jumps"
    SEEN_BY_HANDLER = "a signal handler that reads the program counter takes its address"
    ORDERED = "the program may compare a program counter with its address"
    PRIVATE_LSDA = "its personality routine may have a table format of its own"
    # It was not chosen.
    SKIPPED = "-skip-funcs names it"
    NOT_LISTED = "-funcs does not name it"
    STALE = "its profile does not fit its code"
    NEGLIGIBLE = "it hardly runs"
    NO_ROOM = "its copy would pass the bound that -max-growth sets"
    INLINED = "its hot calls are inlined"
    LAID_OUT = "samples cannot improve on its layout"


UNREMARKABLE = (Reason.STUB, Reason.NEGLIGIBLE, Reason.INLINED)  # They call for no remedy.


class Pin(NamedTuple):
    """A reason, and where the input shows it."""

    reason: Reason
    evidence: int = 0
    detail: str = ""

    def __str__(self) -> str:
        note = self.detail or (self.evidence and f"at {self.evidence:#x}")
        return f"{self.reason.value} ({note})" if note else self.reason.value


class Doubt(Exception):
    """A function is not understood well enough to move."""

    def __init__(self, reason: Reason, evidence: int = 0, detail: str = "") -> None:
        self.pin = Pin(reason, evidence, detail)
        super().__init__(reason, evidence, detail)

    def __str__(self) -> str:
        return str(self.pin)

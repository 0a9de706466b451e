"""The passes, in their order. Each changes one function's body, and writes no bytes."""

from bolt_py.optimizer.passes.add_unrun_blocks import add_unrun_blocks
from bolt_py.optimizer.passes.align_hot_code import align_hot_code
from bolt_py.optimizer.passes.bypass_plt import bypass_plt
from bolt_py.optimizer.passes.clone_tables import clone_tables
from bolt_py.optimizer.passes.duplicate_tails import duplicate_tails
from bolt_py.optimizer.passes.inline_hot_calls import inline_hot_calls
from bolt_py.optimizer.passes.order_blocks import order_blocks
from bolt_py.optimizer.passes.place_landing_pads import place_landing_pads
from bolt_py.optimizer.passes.promote_cases import promote_cases
from bolt_py.optimizer.passes.settle_branches import settle_branches
from bolt_py.optimizer.passes.shorten_jump_chains import shorten_jump_chains

PASSES = (
    add_unrun_blocks,  # While each node is still a whole block of the function itself.
    inline_hot_calls,  # Early, so that the passes below see the merged graph.
    clone_tables,
    promote_cases,  # After the clones, which decide what a dispatch yields.
    shorten_jump_chains,
    order_blocks,
    duplicate_tails,  # Needs the order, to know which jumps remain.
    settle_branches,
    bypass_plt,  # A tail call goes through the GOT only where it stayed a jump of its own.
    align_hot_code,
    place_landing_pads,
)

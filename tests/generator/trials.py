"""A seed settles a program, how it is built, and how it is optimized."""

import random
from collections import Counter

from trial import Treatment, Trial, runner

from generator.program import write_program

FLAGS = (
    "-fcf-protection=full",
    "-fno-omit-frame-pointer",
    "-fno-plt",
    "-ffunction-sections",
    "-fstack-protector-strong",
    "-falign-functions=1",
    "-rdynamic",
    "-Wl,-z,now",
)
OPTIONS = (
    {"reorder_blocks": "none"},
    {"reorder_functions": "c3"},
    {"split_functions": False},
    {"split_eh": False},
    {"split_all_cold": False},
    {"skip_functions": (r"[af]\d*[05]\b.*",)},
)


def try_seed(seed, work):
    """Raises on any difference, rejection or refusal. Returns what the trial covered."""
    chance = random.Random(seed)
    is_cpp = chance.random() < 0.45
    variant = runner.Variant(
        compiler=chance.choice(["gcc", "gcc", "clang"]),
        opt=chance.choice(["O0", "O1", "O2", "O2", "O2", "O3", "Os"]),
        link=chance.choice(["pie", "nopie"]),
        keep=chance.choice(list(runner.KEEP_FLAGS)),
        linker=chance.choice(["", "", "", "lld", "gold"]),
    )
    flags = " ".join(flag for flag in FLAGS if chance.random() < 0.15)
    text, features = write_program(chance, is_cpp)
    source = work / f"seed{seed}.{'cpp' if is_cpp else 'c'}"
    head = f"// Seed {seed}, built as {variant.name}.\n// flags: -w -fno-builtin {flags}\n"
    if "(char *)&&op0)" in text:  # GCC cannot subtract labels that it has put in two sections.
        head += "// gcc-flags: -fno-reorder-blocks-and-partition\n"
    source.write_text(head + text)

    def treatment(profile):
        options = chance.choice(OPTIONS) if chance.random() < 0.2 else {}
        return Treatment(profile, seed % 2 == 1, chance.random() < 0.4, options)

    original = runner.build(runner.Case.load(source), variant, work)
    trial = Trial(original, work, seed=seed, counted=treatment("counted"))
    results = [trial.counted_results]
    for profile in (chance.choice(["sampled", "sampled", "random-samples"]), "random"):
        results.append(trial.optimize(treatment(profile)))
    covered = Counter(feature.replace(" ", "-") for feature in features)
    for result in (each[runner.PROGRAM] for each in results):
        covered["outputs"] += 1
        covered["outputs-with-fewer-calls"] += result.after.calls < result.before.calls
        covered["functions-moved"] += result.functions_moved
        covered["functions-left"] += len(result.functions) - result.functions_moved
    return covered

"""A whole random program. It includes no header, so it compiles quickly."""

from generator import assembly, c_code
from generator.draft import CPP_FEATURES, FEATURES, Draft

ROUNDS = 300
PRELUDE = """
typedef unsigned long u64;
typedef u64 (*callback)(u64);
#define NOINLINE __attribute__((noinline))
#define HIDDEN __attribute__((visibility("hidden")))
#ifdef __clang__
#define KEEP NOINLINE
#else
#define KEEP __attribute__((noipa))
#endif
int printf(const char *, ...), backtrace(void **, int), ffsl(long);
u64 strlen(const char *), rare, cells[8];
extern const char end[];
static inline u64 opaque(u64 x) { __asm__ volatile("" : "+r"(x)); return x; }
KEEP u64 identity(u64 x) { return x; }
KEEP static u64 call_site(void) { return (u64)__builtin_return_address(0) - (u64)cells; }
KEEP static u64 count_frames(void) { void *frames[64]; return backtrace(frames, 64); }
KEEP static u64 spill(u64 *place, u64 x) { return *place = x + 1; }
KEEP static u64 many(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h) {
    return a + b + c + d + e + f + 3 * g + 5 * h;
}
"""
CLASSES = """
struct Problem { u64 value; };
struct Guard { u64 value; ~Guard() { cells[2] = cells[2] * 3 + value; } };
struct Other { virtual u64 other() { return 1; } };
struct Base {
    virtual u64 first(u64 x) { return x + 1; }
    virtual u64 second(u64 x) { return x * 3; }
};
"""
MAIN = """
int main(int argc, char **argv) {{
    u64 sum = rare = argc > 1;
    for (u64 i = 0; i < {rounds}; i++) {{
        u64 x = (i + 1) * 0x9e3779b97f4a7c15 >> 20;
{calls}
    }}
    for (int i = 0; i < 8; i++) sum = sum * 31 + cells[i];
    printf("%lu %lx\\n", rare, sum);
    return 0;
}}
"""


def write_program(chance, is_cpp):
    """The source, and the features that it may use."""
    share = chance.choice([0.4, 0.7, 1])
    features = {name for name in FEATURES if chance.random() < share}
    features |= {name for name in CPP_FEATURES if is_cpp and chance.random() < 0.8}
    draft = Draft(chance, features)
    for _ in range(chance.randint(5, 14)):
        writer = draft.choose([(2, c_code.Writer), (1, assembly.Writer, "assembly")])
        draft.functions.append(writer(draft).write())

    parts = [PRELUDE, CLASSES * is_cpp]
    parts += [f"{_head(function)};" for function in draft.functions]
    parts += draft.declarations
    parts += [f"{_head(f)} {{\n{f.body}\n}}" for f in draft.functions if f.body]
    if draft.assembly:
        lines = [".pushsection .text", *draft.assembly, ".popsection"]
        parts += ['__asm__(R"(', *lines, ')");']
    if is_cpp:
        parts = ['extern "C" {', *parts, "}"]
    return "\n".join([*parts, _main(draft, is_cpp)]), features


def _head(function):
    linkage = "" if function.is_global else "static "
    return f"{linkage}{function.attributes} u64 {function.name}(u64 x)"


def _main(draft, is_cpp):
    """The last functions are always called, and the others sometimes, or only after training."""
    calls = []
    for index, function in enumerate(reversed(draft.functions)):
        when = "1" if index < 3 else draft.chance.choice(["1", "rare", "i % 8 == 0"])
        call = f"if ({when}) sum = sum * 31 + {function.name}(x + sum);"
        calls.append(f"try {{ {call} }} catch (...) {{ sum++; }}" if is_cpp else call)
    calls += [f"sum += {value};" for value in draft.expressions]
    return MAIN.format(rounds=ROUNDS, calls="\n".join(calls))

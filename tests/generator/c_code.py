"""Random C and C++ functions. They mix a value `x`; `rare` is 0 in training and 1 afterwards."""

from generator.draft import Function

MAX_DEPTH = 3


class Writer:
    def __init__(self, draft):
        self.draft, self.chance = draft, draft.chance
        self.function = Function(draft.name("f"))
        self.depth, self.repeats = 0, 1

    def write(self):
        kinds = [
            (4, self.tiny),
            (6, self.general),
            (2, self.interpreter, "gotos"),
            (1, self.recursive, "recursion"),
        ]
        self.function.body = self.draft.choose(kinds)()
        attributes = ["KEEP", "NOINLINE", "NOINLINE", "KEEP __attribute__((cold))"]
        self.function.attributes = self.chance.choices(attributes, [4, 3, 3, 1])[0]
        return self.function

    def tiny(self):
        self.depth = MAX_DEPTH - 1
        return f"{self.statement()}\n{self.leave()}"

    def general(self):
        return "\n".join(
            [*(self.statement() for _ in range(self.chance.randint(1, 4))), self.leave()]
        )

    def recursive(self):
        self.repeats, self.depth = 4, 1
        again = f"{self.function.name}((x & ~3UL) | (level - 1))"
        ending = self.chance.choice([again, f"opaque({again}) + level"])
        return f"u64 level = x & 3;\n{self.statement()}\nreturn level ? {ending} : x;"

    def interpreter(self):
        """Computed gotos, through a table of labels, a copy of it, or their differences."""
        count, self.repeats, self.depth = self.chance.randint(2, 6), 4, MAX_DEPTH - 1
        labels = [f"&&op{number}" for number in range(count)]
        index = f"(steps-- ? {self.index(count - 1)} + 1 : 0)"
        table = (
            f"static void *{self.chance.choice(['const', ''])} labels[] = {{{', '.join(labels)}}};"
        )
        differences = ", ".join(f"(int)((char *){label} - (char *)&&op0)" for label in labels)
        setup, target = self.chance.choice(
            [
                (table, f"labels[{index}]"),
                (table, f"labels[{index}]"),
                (f"void *volatile labels[] = {{{', '.join(labels)}}};", f"labels[{index}]"),
                (f"static const int at[] = {{{differences}}};", f"((char *)&&op0 + at[{index}])"),
            ]
        )
        lines = [setup, "u64 steps = 4;", f"goto *{target};"]
        for number in range(1, count):
            body = self.statement() if self.chance.random() < 0.8 else ""
            if "label values" in self.draft.features and self.chance.random() < 0.4:
                left = f"labels[x % {count}]" if "labels" in setup else self.chance.choice(labels)
                right = self.chance.choice([*labels, left.replace("x %", "(x >> 8) %")])
                relation = self.chance.choice(["==", "<", "-"])
                body += f" x += opaque((u64){left}) {relation} (u64){right};"
            lines.append(f"op{number}: {{ {body} }} goto *{target};")
        return "\n".join([*lines, f"op0: {self.leave()}"])

    def statement(self):
        self.function.cost += self.repeats
        simple = [
            (5, self.arithmetic),
            (5, self.call),
            (3, self.indirect_call, "indirect calls"),
            (3, self.virtual_call, "virtual calls"),
            (1, self.library_call, "library calls"),
            (1, self.frame, "frames"),
            (1, self.pointer_equality, "pointer equality"),
            (1, self.pointer_order, "pointer order"),
            (1, self.backtrace, "backtraces"),
            (0.5, lambda: "x += opaque(call_site());", "return addresses"),
            (1, self.assembly_value, "assembly"),
            (2, self.throw, "exceptions"),
        ]
        nested = [
            (5, self.branch),
            (2, lambda: f"if ({self.condition()}) {self.leave()}"),
            (2, self.loop),
            (3, self.switch, "switches"),
            (2, self.unchecked_switch, "unchecked switches"),
            (3, self.attempt, "exceptions"),
            (2, lambda: f"{{ Guard guard = {{x}}; {self.block()} }}", "exceptions"),
        ]
        self.depth += 1
        text = self.draft.choose(simple + nested * (self.depth < MAX_DEPTH))()
        self.depth -= 1
        return text

    def block(self):
        return f"{{ {' '.join(self.statement() for _ in range(self.chance.randint(1, 2)))} }}"

    def condition(self):
        bits = f"(x >> {self.chance.randrange(12)})"
        test = self.chance.choice(
            [f"{bits} & 1", f"{bits} % 7 == 0", f"{bits} % 31 != 0", f"{bits} & rare", "!rare"]
        )
        return self.chance.choice([test, test, f"__builtin_expect(!!({test}), 0)"])

    def index(self, count):
        """Below `count`. Training may see only the first few."""
        seen = self.chance.choice([1, count, self.chance.randint(1, count)])
        return f"(x >> {self.chance.randrange(8)}) % ({seen} + rare * {count - seen})"

    def leave(self):
        if "tail calls" not in self.draft.features or self.chance.random() < 0.5:
            return f"return x + {self.draft.number()};"
        ways = [(2, self.direct_target), (1, self.indirect_target, "indirect calls")]
        return f"return {self.draft.choose(ways)()}(x);"

    def arithmetic(self):
        number = self.draft.number()
        return self.chance.choice(
            [
                f"x = x * {2 * number + 1} + 1;",
                f"x ^= (x >> {number % 31 + 1}) + {number};",
                f"x += x / {number + 2};",
                f"x += cells[x & 7], cells[{number % 8}] ^= {number};",
                f"x += (u64)((double)(x & 0xffff) * {number}.5);",
            ]
        )

    def direct_target(self):
        callees = self.draft.callees(self.function, 1, self.repeats)
        return callees[0].name if callees else "opaque"

    def table(self):
        """The name and length of a new table of function pointers."""
        callees = self.draft.callees(self.function, self.chance.randint(1, 4), self.repeats)
        names = [callee.name for callee in callees] or ["identity"]
        name, kind = self.draft.name("table"), self.chance.choice(["const", "volatile", ""])
        self.draft.declarations.append(f"callback {kind} {name}[] = {{{', '.join(names)}}};")
        return name, len(names)

    def indirect_target(self):
        if self.chance.random() < 0.3:
            choice = f"{self.condition()} ? (u64){self.pointer()} : (u64){self.pointer()}"
            return f"((callback)opaque({choice}))"
        name, count = self.table()
        return f"{name}[opaque({self.index(count)})]"

    def pointer(self):
        """A function pointer, as code takes it or as data holds it."""
        name, count = self.table()
        held = f"{name}[opaque(x % {count})]"
        return self.chance.choice([held, self.direct_target().replace("opaque", "identity")])

    def call(self):
        return f"x += {self.direct_target()}(x ^ {self.draft.number()});"

    def indirect_call(self):
        return f"x += {self.indirect_target()}(x);"

    def virtual_call(self):
        objects = []
        for _ in range(self.chance.randint(1, 3)):
            name, method = self.draft.name("Kind"), self.chance.choice(["first", "second"])
            bases = self.chance.choice(["Base", "Base", "Other, Base"])
            body = f"return {self.direct_target()}(x) {self.chance.choice(['', '+ 1'])};"
            self.draft.declarations.append(
                f"struct {name} : {bases} {{ u64 {method}(u64 x) override {{ {body} }} }} a{name};"
            )
            objects.append(f"&a{name}")
        name = self.draft.name("objects")
        self.draft.declarations.append(f"Base *{name}[] = {{{', '.join(objects)}}};")
        method = self.chance.choice(["first", "second"])
        return f"x += {name}[opaque({self.index(len(objects))})]->{method}(x);"

    def library_call(self):
        return self.chance.choice(['x += strlen(&"some text"[x & 7]);', "x += ffsl(x);"])

    def frame(self):
        return self.chance.choice(
            [
                "x += many(x, 1, 2, 3, 4, 5, x >> 3, x >> 5);",
                "x += spill((u64 *)__builtin_alloca(8 + (x & 56)), x);",
                "{ u64 line[8] __attribute__((aligned(64))); x += spill(line, x) + "
                "opaque((u64)line) % 64; }",
                "{ volatile u64 local[4] = {x, 1, 2, 3}; x += local[x & 3]; }",
            ]
        )

    def pointer_equality(self):
        return f"x += opaque((u64){self.pointer()}) == (u64){self.pointer()};"

    def pointer_order(self):
        right = self.chance.choice([self.pointer(), self.pointer(), "end"])
        return f"x += opaque((u64){self.pointer()}) {self.chance.choice('<-')} (u64){right};"

    def backtrace(self):
        return f"if (x % 64 < {self.chance.choice(['1', 'rare'])}) x += count_frames();"

    def assembly_value(self):
        return f"x += {self.chance.choice(self.draft.expressions or ['1'])};"

    def throw(self):
        thrown = self.chance.choice(["x", "(int)x", "Problem{x}"])
        return f"if (x % 16 < {self.chance.choice(['1', 'rare'])}) throw {thrown};"

    def attempt(self):
        handlers = [
            f"catch (u64 thrown) {{ x += thrown; {self.statement()} }}",
            "catch (int thrown) { x ^= thrown; if (x & 1) throw; }",
            "catch (Problem &thrown) { x -= thrown.value; }",
        ]
        handlers = self.chance.sample(handlers, self.chance.randrange(3))
        if not handlers or self.chance.random() < 0.3:
            handlers.append("catch (...) { x++; }")
        return f"try {self.block()} {' '.join(handlers)}"

    def branch(self):
        other = f" else {self.block()}" if self.chance.random() < 0.5 else ""
        return f"if ({self.condition()}) {self.block()}{other}"

    def loop(self):
        self.repeats *= 3
        body = self.block()
        self.repeats //= 3
        return f"for (u64 left = x & 3; left; left--) {body}"

    def cases(self, values):
        depth, self.depth = self.depth, MAX_DEPTH
        endings = ["break;"] * 5 + ["", "return x;"]
        lines = [f"case {v}: {self.statement()} {self.chance.choice(endings)}" for v in values]
        self.depth = depth
        return "\n".join(lines)

    def switch(self):
        count, first = self.chance.randint(5, 8), self.chance.choice([0, 0, 3, 250])
        values = sorted(self.chance.sample(range(first, first + count + 2), count))
        kind = self.chance.choice(["u64", "int", "unsigned char", "short"])
        index = f"({kind})opaque({self.index(count + 4)} + {first})"
        values = [value for value in values if kind != "unsigned char" or value < 256]
        return f"switch ({index}) {{\n{self.cases(values)}\ndefault: x++; }}"

    def unchecked_switch(self):
        count = self.chance.randint(5, 8)
        index = f"opaque({self.index(count)}){self.chance.choice(['', ' & 7'])}"
        cases = self.cases(range(count))
        return f"switch ({index}) {{\ndefault: __builtin_unreachable();\n{cases}\n}}"

// A hardened virtual call checks that its target lies in the program's own image, below `end`.
// moves: plain
#include "hazard.h"

extern "C" const char __executable_start[], end[];

struct Shape {
    virtual u64 area(u64 x) const;
};
struct Square : Shape {
    u64 area(u64 x) const override;
};
KEEP u64 Shape::area(u64 x) const { return x % 3 ? 2 * x : x + 7; }
KEEP u64 Square::area(u64 x) const { return x % 5 ? x * x : ~x; }

KEEP static u64 checked_area(const Shape *shape, u64 x) {
    const u64 *table;
    memcpy(&table, (const void *)shape, sizeof table);
    CHECK((u64)__executable_start <= table[0] && table[0] < (u64)end);
    return shape->area(x);
}

static void run(int eval) {
    Shape shape;
    Square square;
    for (u64 i = eval; i < ROUNDS; i++) note(plain(checked_area(i % 4 ? &shape : &square, i + eval)));
}

// A hardened virtual call checks that its target lies in what was loaded from the file.
// moves: plain
#include "hazard.h"

extern "C" const char edata[];

struct Shape {
    virtual u64 area(u64 x) const;
};
KEEP u64 Shape::area(u64 x) const { return x % 3 ? 2 * x : x + 7; }

KEEP static u64 checked_area(const Shape *shape, u64 x) {
    const u64 *table;
    memcpy(&table, (const void *)shape, sizeof table);
    CHECK(table[0] < (u64)edata);
    return shape->area(x);
}

static void run(int eval) {
    Shape shape;
    for (u64 i = eval; i < ROUNDS; i++) note(plain(checked_area(&shape, i + eval)));
}

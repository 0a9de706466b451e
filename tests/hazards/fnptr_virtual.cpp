// A vtable's slot is compared with the function's address as code takes it, and as a second table holds it.
// moves: plain
#include "hazard.h"

struct Shape {
    virtual u64 area(u64 x) const;
    virtual u64 edge(u64 x) const;
};
struct Square : Shape {
    u64 area(u64 x) const override;
};
KEEP u64 Shape::area(u64 x) const { return x % 3 ? 2 * x : x + 7; }
KEEP u64 Shape::edge(u64 x) const { return x % 7 ? x / 9 : x + 2; }
KEEP u64 Square::area(u64 x) const { return x % 5 ? x * x : ~x; }
extern "C" u64 base_area(const Shape *, u64) __asm__("_ZNK5Shape4areaEm");

KEEP static u64 slot(const Shape *shape, u64 index) {
    const u64 *table;
    memcpy(&table, (const void *)shape, sizeof table);
    return table[index];
}

KEEP static u64 measure(const Shape *shape, u64 x) { return shape->area(x) + shape->edge(x); }

static void run(int eval) {
    Shape shape;
    Square square;
    for (u64 i = 0; i < ROUNDS; i++) note(plain(measure(i % 4 ? &shape : &square, i)));
    if (!eval) return;
    CHECK(slot(&shape, 0) == (u64)base_area && slot(&square, 0) != (u64)base_area);
    CHECK(slot(&shape, 1) == slot(&square, 1));
    note(1);
}

// Namespaces, templates, lambdas and exceptions. Tests find lines by their MARK comments.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#define NOINLINE __attribute__((noinline))

volatile long sink;

namespace shapes {

static volatile int unit_id = 3;

struct Shape {
    virtual long area(long scale) const = 0;
};

struct Square : Shape {
    long side = 4;
    long area(long scale) const override;
};

NOINLINE long Square::area(long scale) const {
    long plain = side * side;
    sink = plain + scale; // MARK leaf
    if (scale % 97 == 96)
        throw std::range_error("scale");
    return plain * scale + unit_id;
}

template <typename Visit> NOINLINE long each(std::vector<long> &values, Visit visit) {
    long total = 0;
    for (long value : values)
        total += visit(value); // MARK middle
    return total;
}

} // namespace shapes

int main(int argc, char **argv) {
    long steps = argc > 1 ? std::atol(argv[1]) : 1000, total = 0;
    shapes::Square square;
    shapes::Shape *volatile shape = &square;
    for (long step = 0; step < steps; step++) {
        std::vector<long> values;
        for (long index = 0; index < 20; index++)
            values.push_back((step * 7 + index * 13) % (step % 64 ? 90 : 100));
        std::sort(values.begin(), values.end());
        try {
            total += shapes::each(values, [&](long value) {
                return shape->area(value) + step; // MARK through
            });
        } catch (const std::range_error &) {
            total--;
        }
    }
    std::printf("%ld\n", total);
}

// Exceptions through scope guards, a fiber, and the collector.
import core.memory, core.thread, std.conv, std.stdio;

class Odd : Exception { long value; this(long x) { super("odd"); value = x; } }
long guards;

pragma(inline, false) long step(long x, long rare) {
    scope (exit) guards++;
    if (x % 97 == 0) throw new Odd(x);
    if (x % 1009 == rare) throw new Exception(x.to!string);
    return x % 3 ? x * 5 : x / 7;
}

pragma(inline, false) long guarded(long x, long rare) {
    try return step(x, rare);
    catch (Odd odd) return odd.value + 1;
    finally guards += 2;
}

void main(string[] words) {
    long rare = words[1].to!long, sum;
    auto fiber = new Fiber({
        foreach (x; 1 .. 20_000) {
            try sum += guarded(x, rare);
            catch (Exception error) { sum += error.msg.length; GC.collect(); Fiber.yield(); }
        }
    }, 1 << 20);
    while (fiber.state != Fiber.State.TERM) fiber.call();
    writeln(sum, " ", guards);
}

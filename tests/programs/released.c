// Two releases of one program: the later is built with -DLATER.
#include <stdio.h>
#include <stdlib.h>

#define KEEP __attribute__((noipa))

struct record {
#ifdef LATER
    long added[3];
#endif
    long key, value;
};

static volatile long sink;

#ifdef LATER
KEEP static long inserted(long x) {
    for (int i = 0; i < (x & 3); i++) sink ^= i;
    return x + sink % 2;
}
#endif

// The twins have the same code. Only their callers and their places in the table tell them apart.
#define TWIN(name) KEEP static long name(long x) { if (x % 5 == 0) sink++; return x * 9 + 4; }
#ifdef LATER
TWIN(listed_hot) TWIN(called_cold) TWIN(listed_cold) TWIN(called_hot)
#else
TWIN(called_hot) TWIN(listed_cold) TWIN(called_cold) TWIN(listed_hot)
#endif

KEEP static long unchanged(long x) {
    switch (x % 7) {
    case 0: return sink * 3;
    case 1: return sink = x / 11;
    case 2: return x ^ (sink << 2);
    case 3: return sink += 17;
    case 4: return x * x - sink;
    default: return 1;
    }
}

KEEP static void complain(long x) { fprintf(stderr, "%ld is out of range\n", x); }

static long (*volatile table[])(long) = {unchanged, listed_hot, listed_cold};

KEEP static long changed(struct record *record, long x) {
    if (x < 0) complain(x), sink = called_cold(x);
    if (x % 10 != 3) record->value += called_hot(x);
    else sink = record->key ^ 0x5bd1e995;
#ifdef LATER
    record->added[1] = inserted(x);
    if (record->added[0] > 77) complain(-x);
#endif
    switch (x & 7) {
    case 0: record->key += 0x1234; break;
    case 1: sink *= 37; break;
    case 2: record->value >>= 3; break;
    case 3: sink -= record->key / 13; break;
    case 4: record->key = sink | 0x700; break;
    case 5: sink = ~record->value; break;
    }
    return table[x & 1](x) + 1;
}

int main(int argc, char **argv) {
    static struct record record;
    long sum = 0;
    for (long i = 0; i < 40000; i++) sum += changed(&record, i) & 0xff;
    printf("%ld %ld\n", sum, record.key);
    return 0;
}

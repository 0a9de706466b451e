// A record validator with 512 kinds of record, shaped like much real software: every step has
// checks that almost never fail, and the compiler cannot know which those are.
//
// usage: records [MILLIONS_OF_RECORDS [SEED]]
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    uint64_t fields[8];
    uint64_t total, repairs;
} Record;

__attribute__((noinline)) static void note_repair(Record *record, uint64_t code) {
    record->repairs += code % 7 + 1;
}

// One field: repair it if it is one of a few bad values, then add it to the total.
#define STEP(kind, field)                                                     \
    do {                                                                      \
        uint64_t value = record->fields[field];                               \
        if (value % 65536 > 2) {                                              \
            total += value >> (kind + field) % 29;                            \
        } else {                                                              \
            value = (value ^ record->fields[(field + 1) % 8]) * (2 * kind + 1); \
            record->fields[field] = value + value / (field + 3);              \
            total ^= value << field;                                          \
        }                                                                     \
        if ((value >> 20) % 65536 > 65530) {                                  \
            note_repair(record, value + kind);                                \
            total -= record->repairs * (kind + field);                        \
        }                                                                     \
        if ((value >> 40) % 65536 > 3) break;                                 \
        record->fields[(field + 3) % 8] ^= total / (kind + 2);                \
        total += record->fields[(field + 5) % 8] % (kind + 11);               \
    } while (0)

#define DEFINE(kind)                                                \
    static void validate_##kind(Record *record) {                   \
        uint64_t total = record->total;                             \
        STEP(kind, 0); STEP(kind, 1); STEP(kind, 2); STEP(kind, 3); \
        STEP(kind, 4); STEP(kind, 5); STEP(kind, 6); STEP(kind, 7); \
        record->total = total;                                      \
    }
#define LIST(kind) validate_##kind,

// Kinds are the octal numbers from 01000 to 01777.
#define EIGHT(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
#define SIXTY_FOUR(F, n)                                        \
    EIGHT(F, n##0) EIGHT(F, n##1) EIGHT(F, n##2) EIGHT(F, n##3) \
    EIGHT(F, n##4) EIGHT(F, n##5) EIGHT(F, n##6) EIGHT(F, n##7)
#define ALL(F)                                                                      \
    SIXTY_FOUR(F, 010) SIXTY_FOUR(F, 011) SIXTY_FOUR(F, 012) SIXTY_FOUR(F, 013)     \
    SIXTY_FOUR(F, 014) SIXTY_FOUR(F, 015) SIXTY_FOUR(F, 016) SIXTY_FOUR(F, 017)

ALL(DEFINE)
static void (*const validators[])(Record *) = {ALL(LIST)};

int main(int argc, char **argv) {
    uint64_t count = 1000000 * (argc > 1 ? strtoull(argv[1], NULL, 10) : 8);
    uint64_t state = argc > 2 ? strtoull(argv[2], NULL, 10) : 1;
    Record record = {{0}, 0, 0};
    for (uint64_t i = 0; i < count; i++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        record.fields[i % 8] = state ^ state >> 29;
        validators[i * 197 % 512](&record);
    }
    printf("total %016lx, %lu repairs\n", record.total, record.repairs);
    return 0;
}

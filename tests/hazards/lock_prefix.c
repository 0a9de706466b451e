// A hot function jumps over a lock prefix until there are threads, as glibc's malloc does, and must stay atomic.
// moves: bump
#include "hazard.h"
#include <pthread.h>

enum { BUMPS = 300000 };
static u64 total, threaded;

KEEP static void bump(u64 x) {
    __asm__ volatile("cmpq $0, %2\n je 1f\n lock\n1: addq %1, %0"
                     : "+m"(total) : "r"(x % 3 ? 1UL : 2UL), "m"(threaded) : "cc");
}

KEEP static void *work(void *unused) {
    for (u64 i = 0; i < BUMPS; i++) bump(i);
    return unused;
}

static void run(int eval) {
    pthread_t other;
    work(NULL);
    if (eval) {
        threaded = 1;
        CHECK(pthread_create(&other, NULL, work, NULL) == 0);
        work(NULL);
        CHECK(pthread_join(other, NULL) == 0);
    }
    CHECK(total == (1 + 2 * eval) * (BUMPS + BUMPS / 3));
    note(total);
}

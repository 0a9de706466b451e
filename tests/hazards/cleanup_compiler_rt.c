// pthread_exit runs C cleanups through compiler-rt's personality routine, which ignores an LSDA's LPStart.
// needs: clang
// flags: -fexceptions --rtlib=compiler-rt --unwindlib=libgcc
// moves: step
#include "hazard.h"
#include <pthread.h>

static u64 released;

KEEP static void release(u64 *held) { released += *held; }

KEEP static u64 step(u64 x, u64 last) {
    if (RARE(x == last)) pthread_exit(NULL);
    return x * 3;
}

KEEP static u64 guarded(u64 x, u64 last) {
    __attribute__((cleanup(release))) u64 held = 1;
    return step(x, last) + 1;
}

KEEP static void *worker(void *last) {
    for (u64 i = 0; i < ROUNDS; i++) note(guarded(i, (u64)last));
    return NULL;
}

static void run(int eval) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, worker, (void *)(u64)(eval ? ROUNDS - 1 : ROUNDS)) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK(released == ROUNDS);
}

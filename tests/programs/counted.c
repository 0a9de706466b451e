// Calls step() a known number of times, in the way that argv[1] names.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
static __thread volatile unsigned long sink;

KEEP void third(void) { sink += 3; }
KEEP void other(void) { sink ^= 5; }
KEEP void left(void) { sink += 7; }
KEEP void right(void) { sink += 9; }
static void (*volatile sides[])(void) = {left, right, right, right};

KEEP void step(unsigned long i) {
    if (i % 3 == 0) third();
    else other();
    sides[i % 4]();
    sink++;
}

KEEP void *work(void *count) {
    for (unsigned long i = 0; i < (unsigned long)count; i++) step(i);
    return NULL;
}

int main(int argc, char **argv) {
    const char *way = argc > 1 ? argv[1] : "plain";
    void *count = (void *)(argc > 2 ? atol(argv[2]) : 1200);
    if (!strcmp(way, "threads")) {
        pthread_t threads[3];
        for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, work, count);
        work(count);
        for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    } else if (!strcmp(way, "fork")) {
        if (chdir("/")) return 1;
        pid_t first = fork(), second = fork();
        work(count);
        while (wait(NULL) > 0) {}
        if (!first || !second) _exit(0);
    } else if (!strcmp(way, "daemon")) {
        if (chdir("/")) return 1;
        for (int fd = 3; fd < 100; fd++) close(fd);
        work(count);
        puts("ready");
        fflush(stdout);
        for (;;) pause();
    } else if (!strcmp(way, "forever")) {
        work(count);
        puts("ready");
        fflush(stdout);
        work((void *)-1);
    } else {
        work(count);
        printf("%lu, first free descriptor %d\n", sink, dup(0));
    }
    return 0;
}

// Calls hot() a known number of times, under the hardship that argv[1] names.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))

KEEP long hot(long x) { return x % 3 ? x * 5 : x / 7; }
static long (*volatile indirectly)(long) = hot;

KEEP void *work(void *count) {
    for (long i = 0; i < (long)count; i++) i % 2 ? hot(i) : indirectly(i);
    return NULL;
}

// Whether the increments at two addresses have a lock prefix.
static void show_locks(char **bounds) {
    char *first = (char *)strtoul(bounds[0], NULL, 0), *last = (char *)strtoul(bounds[1], NULL, 0);
    printf("%d %d\n", *first == '\xf0', *last == '\xf0');
}

// All children live at once.
static void spawn(long children, void *count) {
    int ready[2], hold[2];
    char byte = 0;
    if (pipe(ready) || pipe(hold)) exit(1);
    for (long i = 0; i < children; i++) {
        if (fork() == 0) {
            close(hold[1]);
            work(count);
            _exit(write(ready[1], &byte, 1) != 1 || read(hold[0], &byte, 1));
        }
        if (read(ready[0], &byte, 1) != 1) exit(1);
    }
    close(hold[1]);
    for (int status; wait(&status) > 0;)
        if (status) exit(1);
}

int main(int argc, char **argv) {
    void *count = (void *)atol(argv[2]);
    if (!strcmp(argv[1], "mdwe")) {
        pthread_t thread;
        if (prctl(65, 1L, 0L, 0L, 0L)) return perror("PR_SET_MDWE"), 1;
        pthread_create(&thread, NULL, work, count);
        work(count);
        pthread_join(thread, NULL);
        spawn(1, count);
        show_locks(argv + 3);
    } else if (!strcmp(argv[1], "children")) {
        spawn(atol(argv[3]), count);
    } else if (!strcmp(argv[1], "no-descriptors")) {
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0});
        pid_t first = fork(), second = fork();
        work(count);
        while (wait(NULL) > 0) {}
        if (!first || !second) _exit(0);
    } else {
        for (; scanf("%ld", (long *)&count) == 1; fflush(stdout)) work(count), puts("done");
    }
    return 0;
}

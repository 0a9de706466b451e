// With an argument, prints the link-time address of each instruction that work() runs, and 0 for
// one in another file. Without, it only runs.
#define _GNU_SOURCE
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
static unsigned long places[1 << 18], count, base, end;
static volatile long sink, finished;

KEEP static long leaf(long x) { return x < 3 ? -1 : x == 3 ? 7 : x * 5; }
KEEP static long other(long x) { return x & 1 ? x + sink : 2; }
KEEP static long forward(long x) { return leaf(x ^ 1); }
static long (*volatile pointers[2])(long) = {leaf, other};

// Begins with a jump, has jumps to jumps, and ends in a conditional tail call.
long chain(long x);
__asm__(".text\n.p2align 4\n.type chain,@function\nchain: .cfi_startproc\n .byte 0xe9; .long 2f-.-4\n"
        " 1: jmp 4f\n 2: test $3, %dil\n jne 1b\n jmp 3f\n .p2align 3\n 3: inc %rdi\n .p2align 3\n"
        " 4: cmp $20, %rdi\n jl leaf\n mov %rdi, %rax\n ret\n .cfi_endproc\n .size chain,.-chain");

// It has two usual cases.
KEEP static void skewed(volatile long x) {
    switch (x) {
    case 0: sink += 2; break;
    case 1: sink ^= 5; break;
    case 2: sink *= 3; break;
    case 3: sink -= 9; break;
    case 4: sink |= 8; break;
    case 5: sink <<= 1; break;
    case 6: sink &= 77; break;
    }
}

KEEP static long nested(long x) {
    skewed(x % 101 == 0 ? 3 + x % 3 : x % 16 == 0);
    long sum = leaf(x) + forward(x);
    if (x == 1001) sum += other(sum) + getpid() * 0;
    return sum + (x % 5 ? other(x) : 0);
}

KEEP static long recurse(long x) { return x < 2 ? 1 : recurse(x - 1) * 3 + recurse(x - 2); }
static int compare(const void *a, const void *b) { return *(char *)a - *(char *)b; }
KEEP static long length(const char *text) { return strlen(text); }

KEEP static long work(long first, long last) {
    long sum = 0;
    for (long i = first; i < last; i++) {
        char text[4] = {'a' + i % 3, 'b', 0};
        switch (i % 7) {
        case 0: sum += nested(i); break;
        case 1: sum ^= pointers[i % 64 == 1](sum & 7); break;
        case 2: sum += chain(i % 40); break;
        case 3: sum += length(text); break;
        case 4: if (i % 3 == 0) qsort(text, 2, 1, compare); break;
        case 5: sum += recurse(i % 5); break;
        default: sum *= 3;
        }
    }
    return sum;
}

static void start(int number, siginfo_t *info, void *context) {
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] |= 0x100;
}

static void step(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    unsigned long place = registers[REG_RIP] - base < end ? registers[REG_RIP] - base : 0;
    places[count++] = place;
    if (finished && !place) registers[REG_EFL] &= ~0x100;
}

static int measure(struct dl_phdr_info *file, size_t size, void *data) {
    base = file->dlpi_addr;
    for (int i = 0; i < file->dlpi_phnum; i++)
        if (file->dlpi_phdr[i].p_type == PT_LOAD) end = file->dlpi_phdr[i].p_vaddr + file->dlpi_phdr[i].p_memsz;
    return 1;
}

int main(int argc, char **argv) {
    dl_iterate_phdr(measure, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = start, .sa_flags = SA_SIGINFO}, 0);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = step, .sa_flags = SA_SIGINFO}, 0);
    if (argc == 1) return work(2000, 202000) == 1;
    raise(SIGUSR1);
    sink = work(900, 1100) & 0;  // This reaches code that the run without an argument does not.
    finished = 1;
    getppid();
    for (unsigned long i = 0; i < count; i++) printf("%lx\n", places[i]);
    return 0;
}

// Takes a backtrace after every instruction of some branchy code. Each must reach main.
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <unwind.h>

#define KEEP __attribute__((noipa))
static void *from_main;
static unsigned long steps, lost;

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *found) {
    *(int *)found |= (void *)_Unwind_GetIP(context) == from_main;
    return _URC_NO_REASON;
}

static void on_step(int number) {
    int found = 0;
    _Unwind_Backtrace(visit, &found);
    steps++, lost += !found;
}

KEEP static long leaf(long x) { return x < 3 ? -1 : x == 3 ? 7 : x * 5; }
static long (*volatile pointer)(long) = leaf;

// The flags stay live across its branches.
long order(long a, long b);
__asm__(".text\n.type order,@function\norder: .cfi_startproc\n mov $0, %eax\n cmp %rsi, %rdi\n"
        " je 1f\n lea 2(%rax), %eax\n 1: jl 2f\n lea 4(%rax), %eax\n 2: jb 3f\n inc %eax\n"
        " 3: ret\n .cfi_endproc\n .size order,.-order");

KEEP static long mixed(long n) {
    long sum = 0;
    for (long i = 0; i < n; i++) {
        switch (i % 6) {
        case 0: sum += leaf(i); break;
        case 1: sum ^= pointer(sum & 7); break;
        case 2: sum += order(i, 8); break;
        case 3: sum -= 11; break;
        case 4: if (sum == 12345) return leaf(sum); break;
        default: sum *= 3;
        }
    }
    return sum;
}

KEEP static long traced(int on) {
    from_main = __builtin_return_address(0);
    if (on) raise(SIGUSR1);
    return mixed(20) + 1;
}

static void set_trap_flag(int number, siginfo_t *info, void *context) {
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] |= 0x100;
}

static void step_until_main(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if ((void *)registers[REG_RIP] == from_main) registers[REG_EFL] &= ~0x100;
    else on_step(number);
}

int main(void) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = set_trap_flag, .sa_flags = SA_SIGINFO}, 0);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = step_until_main, .sa_flags = SA_SIGINFO}, 0);
    long result = traced(1);
    printf("%ld, stepped %d, lost %lu\n", result, steps > 200, lost);
    return 0;
}

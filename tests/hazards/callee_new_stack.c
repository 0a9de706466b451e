// A small hot callee makes a raw clone call, and its ret starts the child at the word on top of a new stack.
// moves: plain
#include "hazard.h"
#include <sched.h>
#include <sys/wait.h>

long spawn(u64 flags, u64 *stack);
void child(void);
ASM(R"(
func spawn
        mov $56, %eax
        syscall
        ret
endfunc spawn
func child
        mov $7, %edi
        mov $60, %eax
        syscall
        ud2
endfunc child
)");

static void run(int eval) {
    static u64 stack[1024];
    for (u64 i = 0; i < 200; i++) {
        int status;
        stack[512] = (u64)child;
        long pid = spawn(CLONE_VM | CLONE_VFORK | SIGCHLD, &stack[512]);
        CHECK(pid > 0 && waitpid(pid, &status, 0) == pid && WEXITSTATUS(status) == 7);
        note(plain(i + eval));
    }
}

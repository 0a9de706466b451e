# The code that an instrumented program runs besides its counters. It makes raw system calls and
# needs no relocation, so it works in an IFUNC resolver or before a static program has set up.
# Each routine is assembled alone, and banks.s continues the last. In `enter`, [rdx+...] and,
# elsewhere, [rbx+...] count from the start of the new code; names in braces are filled in.
#
# State that fork wipes:
#   low, span  the stack addresses of the one thread that may count without `lock`
#   busy       a lock for the slow path
#   attached   this process has looked for a bank of the counter file
#   must_share it can have none of its own
# State that a child inherits:
#   is_atomic  the increments have their `lock` prefixes
#   common     where the common bank is mapped, for a process that gets no bank of its own
#   said       a bit for each message, in a page that the process tree shares once has_said is set

routine enter:
# Called with the callee's identifier (or 0) pushed below the red zone. Keeps all registers and
# flags. Counts the pair of return address and callee, which tells where indirect calls go.
start:
    push rax
    lahf
    seto al
    push rax
    push rcx
    push rdx
    lea rdx, [rip+start]
    mov rax, rsp
    sub rax, [rdx+{low}]
    cmp rax, [rdx+{span}]
    jb known
    lea rax, [rdx+{slow}]
    notrack call rax
known:
    mov rax, [rsp+0xb0]
    sub rax, rdx
    cmp rax, {code_size}
    jae done
    imul ecx, eax, 0x2c1b3c6d
    add ecx, [rsp+0x28]
    imul ecx, ecx, 0x61c88647
    shr ecx, {call_shift}
    shl rcx, 0x4
    lea rdx, [rdx+rcx+{calls}]
    shl rax, 0x20
    or rax, [rsp+0x28]
    lea rcx, [rdx+{probe_bytes}]
probe:
    cmp rax, [rdx]
    je hit
    cmp qword ptr [rdx], 0x0
    je claim
    add rdx, 0x10
    cmp rdx, rcx
    jb probe
    jmp done
claim:
    test eax, eax
    jz done
    push rcx
    mov rcx, rax
    xor eax, eax
    lock cmpxchg [rdx], rcx
    mov rax, rcx
    pop rcx
    jmp probe
hit:
    atomic inc qword ptr [rdx+0x8]
done:
    pop rdx
    pop rcx
    pop rax
    add al, 0x7f
    sahf
    pop rax
    ret

routine slow:
# The first entry of a process, or of a second thread. Signals wait meanwhile. Keeps all
# registers but rax and rcx.
    push rdx
    push rsi
    push rdi
    push r10
    push r11
    push -0x1
    mov edi, 0x2                    # SIG_SETMASK
    mov rsi, rsp
    mov rdx, rsp
    mov r10d, 0x8
    mov eax, 0xe                    # rt_sigprocmask
    syscall
    push rbx
    push rbp
    push r8
    push r9
    push r12
    push r13
    push r14
    push r15
    mov rbx, [rsp+0x68]
    lea rax, [rbx+{prepare}]
    notrack call rax
    pop r15
    pop r14
    pop r13
    pop r12
    pop r9
    pop r8
    pop rbp
    pop rbx
    mov edi, 0x2
    mov rsi, rsp
    xor edx, edx
    mov r10d, 0x8
    mov eax, 0xe                    # rt_sigprocmask
    syscall
    pop rax
    pop r11
    pop r10
    pop rdi
    pop rsi
    pop rdx
    ret

routine prepare:
acquire:
    lock bts dword ptr [rbx+{busy}], 0x0
    jnc acquired
    mov eax, 0x18                   # sched_yield
    syscall
    jmp acquire
acquired:
    bts dword ptr [rbx+{attached}], 0x0
    jc not_alone
    lea rdi, [rbx+{low}]
    mov esi, {state_size}
    mov edx, 0x12                   # MADV_WIPEONFORK
    mov eax, 0x1c                   # madvise
    syscall
    mov [rbx+{must_share}], eax     # If that fails, a child goes on in the same bank.
    bts dword ptr [rbx+{has_said}], 0x0
    jc ready
    lea rdi, [rbx+{said}]
    mov esi, 0x1000
    mov r10d, 0x31                  # MAP_SHARED | MAP_FIXED | MAP_ANONYMOUS
    call map_memory
ready:
    call attach
    test eax, eax
    jnz not_alone
    mov eax, 0x27                   # getpid
    syscall
    mov edx, eax
    mov eax, 0xba                   # gettid
    syscall
    cmp eax, edx
    jne not_alone
    lea rax, [rsp-{stack_below}]
    mov [rbx+{low}], rax
    mov qword ptr [rbx+{span}], {stack_span}
    jmp release
not_alone:
    cmp byte ptr [rbx+{is_atomic}], 0x0
    jne everywhere
    call lock_increments
    mov byte ptr [rbx+{is_atomic}], 0x1
everywhere:
    mov qword ptr [rbx+{span}], -0x1
release:
    mov dword ptr [rbx+{busy}], 0x0
    ret

lock_increments:
    mov rdi, rbx
    mov esi, {code_size}
    mov edx, 0x7
    mov eax, 0xa                    # mprotect
    syscall
    test eax, eax
    jnz replace_code
    call write_prefixes
    mov edx, 0x5
    mov eax, 0xa                    # mprotect
    syscall
    ret

replace_code:
# No mapping may be both writable and executable, or become executable. So, as in a JIT compiler,
# new memory gets one view of each kind, and the executable one takes the code's place.
    xor edi, edi
    mov edx, 0x5
    mov r10d, 0x21                  # MAP_SHARED | MAP_ANONYMOUS
    call map_anonymous
    js inexact
    mov r12, rax
    mov rdi, rax
    mov edx, esi
    xor esi, esi                    # A second view.
    mov r10d, 0x1                   # MREMAP_MAYMOVE
    mov eax, 0x19                   # mremap
    syscall
    test rax, rax
    js inexact
    mov rdi, rax
    mov esi, edx
    mov edx, 0x3
    mov eax, 0xa                    # mprotect
    syscall
    test eax, eax
    jnz inexact
    xor ecx, ecx
copy_code:
    mov rax, [rbx+rcx]
    mov [rdi+rcx], rax
    add ecx, 0x8
    cmp ecx, esi
    jb copy_code
    call write_prefixes
    mov eax, 0xb                    # munmap
    syscall
    mov rdi, r12
    mov edx, esi
    mov r8, rbx
    call move_mapping
    jns return
inexact:
    lea rsi, [rbx+{inexact_message}]
    mov edx, {inexact_message_size}
    mov ecx, {inexact_message_number}
say:                                # Writes message ecx, of edx bytes at rsi, once to stderr.
    lock bts dword ptr [rbx+{said}], ecx
    jc return
    mov edi, 0x2
    mov eax, 0x1                    # write
output_call:
# A system call that may fail with a signal, which the program must not get. Keeps rdi.
    syscall
    mov ecx, 0x1000000              # SIGXFSZ
    cmp rax, -0x1b                  # EFBIG
    je take_signal
    mov ecx, 0x1000                 # SIGPIPE
    cmp rax, -0x20                  # EPIPE
    jne return
take_signal:
    push rax
    push rdi
    push rcx
    mov rdi, rsp
    xor esi, esi
    push rsi
    push rsi
    mov rdx, rsp                    # No waiting.
    mov r10d, 0x8
    mov eax, 0x80                   # rt_sigtimedwait
    syscall
    lea rsp, [rsp+0x18]
    pop rdi
    pop rax
return:
    ret

write_prefixes:                     # In the code at rdi.
    lea rdx, [rbx+{locks}]
    mov ecx, {lock_count}
next_prefix:
    mov eax, [rdx+rcx*4-0x4]
    mov byte ptr [rdi+rax], 0xf0
    dec ecx
    jnz next_prefix
    ret

map_memory:                         # mmap(rdi, esi, read and write, r10). Sets the sign on failure.
    mov edx, 0x3
map_anonymous:                      # The same, with protection edx.
    mov r8, -0x1
    xor r9d, r9d
map:
    mov eax, 0x9                    # mmap
    syscall
    test rax, rax
    ret

move_mapping:                       # mremap(rdi, esi, edx) to r8. Sets the sign on failure.
    mov r10d, 0x3                   # MREMAP_MAYMOVE | MREMAP_FIXED
    mov eax, 0x19                   # mremap
    syscall
    test rax, rax
    ret

# The code that an instrumented program runs besides its counters. It makes raw system calls and
# needs no relocation, so it works in an IFUNC resolver or before a static program has set up.
# Each routine is assembled alone. In `enter`, [rdx+...] and, elsewhere, [rbx+...] count from the
# start of the new code; names in braces are filled in. Numbers are hexadecimal.
#
# The state lies in pages that fork wipes:
#   low, span  the stack addresses of the one thread that may count without `lock`
#   busy       a lock for the slow path
#   attached   this process has mapped its bank of the counter file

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
    mov rbx, [rsp+0x58]
acquire:
    lock bts dword ptr [rbx+{busy}], 0x0
    jnc acquired
    mov eax, 0x18                   # sched_yield
    syscall
    jmp acquire
acquired:
    cmp byte ptr [rbx+{attached}], 0x0
    jne shared
    lea rdi, [rbx+{low}]
    mov esi, {state_size}
    mov edx, 0x12                   # MADV_WIPEONFORK
    mov eax, 0x1c                   # madvise
    syscall
    mov byte ptr [rbx+{attached}], 0x1
    lea rax, [rbx+{attach}]
    notrack call rax
    mov byte ptr [rbx+{quiet}], 0x1
    test eax, eax
    jnz shared
    mov eax, 0x27                   # getpid
    syscall
    mov edx, eax
    mov eax, 0xba                   # gettid
    syscall
    cmp eax, edx
    jne shared
    lea rax, [rsp-{stack_below}]
    mov [rbx+{low}], rax
    mov qword ptr [rbx+{span}], {stack_span}
    jmp release
shared:
    cmp byte ptr [rbx+{is_atomic}], 0x0
    jne everywhere
    mov byte ptr [rbx+{is_atomic}], 0x1
    mov rdi, rbx
    mov esi, {code_size}
    mov edx, 0x7
    mov eax, 0xa                    # mprotect
    syscall
    test eax, eax
    jnz everywhere
    lea rdx, [rbx+{locks}]
    mov ecx, {lock_count}
next_lock:
    mov eax, [rdx+rcx*4-0x4]
    mov byte ptr [rbx+rax], 0xf0
    dec ecx
    jnz next_lock
    mov edx, 0x5
    mov eax, 0xa                    # mprotect
    syscall
everywhere:
    mov qword ptr [rbx+{span}], -0x1
release:
    mov dword ptr [rbx+{busy}], 0x0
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

routine attach:
# Maps a bank of the counter file over the counters. Returns 0 if no other process can be using
# it. A lock on byte 0 guards the file's set-up, and one on byte 1+i holds bank i; they belong
# to the open file, which lives as long as the mapping.
    lea r13, [rbx+{path_buffer}]
    lea rsi, [rbx+{path}]
    call append
    mov eax, {append_pid}
    test eax, eax
    jz named
    mov eax, 0x27                   # getpid
    syscall
    lea rsi, [rbx+{scratch}+0x10]
    mov byte ptr [rsi], 0x0
    mov ecx, 0xa
digit:
    xor edx, edx
    div ecx
    add dl, 0x30
    dec rsi
    mov [rsi], dl
    test eax, eax
    jnz digit
    call append
    lea rsi, [rbx+{pid_suffix}]
    call append
named:
    xor r12d, r12d                  # 1 once the second name is being tried.
open:
    lea rdi, [rbx+{path_buffer}]
    mov esi, 0x80942                # O_RDWR | O_CREAT | O_NOCTTY | O_NONBLOCK | O_CLOEXEC
    mov edx, 0x1b6
    mov eax, 0x2                    # open
    syscall
    mov ebp, eax
    test eax, eax
    js failed
    mov esi, 0x26                   # F_OFD_SETLKW
    mov edx, 0x1
    xor r8d, r8d
    call lock_byte
    lea rsi, [rbx+{scratch}]
    mov edx, {identity_size}
    xor r10d, r10d
    mov eax, 0x11                   # pread
    syscall
    test rax, rax
    js failed
    jz describe
compare:
    mov cl, [rsi+rax-0x1]
    cmp cl, [rbx+rax+{description}-0x1]
    jne foreign
    dec eax
    jnz compare
    call file_size
    cmp rax, {description_size}
    jae find_bank
describe:
    xor r10d, r10d
write_more:
    lea rsi, [rbx+r10+{description}]
    mov edx, {description_size}
    sub rdx, r10
    jz find_bank
    mov eax, 0x12                   # pwrite
    syscall
    test rax, rax
    jle failed
    add r10, rax
    jmp write_more
foreign:
    test r12d, r12d
    jnz failed
    inc r12d
    mov eax, 0x3                    # close
    syscall
    lea rsi, [rbx+{second_suffix}]
    call append
    lea rsi, [rbx+{foreign_message}]
    mov edx, {foreign_message_size}
    call say
    jmp open
find_bank:
    xor r8d, r8d
    xor r12d, r12d                  # 1 if the bank may be shared.
next_bank:
    inc r8
    mov esi, 0x25                   # F_OFD_SETLK
    mov edx, 0x1
    call lock_byte
    test eax, eax
    jz grow
    cmp eax, -0xb                   # EAGAIN
    jne no_locks
    cmp r8, {max_banks}
    jb next_bank
no_locks:
    mov r8d, 0x1
    inc r12d
grow:
    imul r9, r8, {bank_size}
    add r9, {first_bank}-{bank_size}
    xor esi, esi
    mov rdx, r9
    mov r10d, {bank_size}
    mov eax, 0x11d                  # fallocate
    syscall
    test eax, eax
    jz map
    cmp eax, -0x5f                  # EOPNOTSUPP
    jne failed
    call file_size
    lea rsi, [r9+{bank_size}]
    cmp rax, rsi
    jae map
    mov eax, 0x4d                   # ftruncate
    syscall
    test eax, eax
    jnz failed
map:
    mov esi, 0x25
    mov edx, 0x2                    # F_UNLCK
    xor r8d, r8d
    call lock_byte
    xor edi, edi
    mov esi, {bank_size}
    mov edx, 0x3
    mov r10d, 0x1                   # MAP_SHARED
    mov r8d, ebp
    mov eax, 0x9                    # mmap
    syscall
    test rax, rax
    js failed
    mov rdi, rax
    mov edx, esi
    mov r10d, 0x3                   # MREMAP_MAYMOVE | MREMAP_FIXED
    lea r8, [rbx+{counters}]
    mov eax, 0x19                   # mremap
    syscall
    test rax, rax
    js failed
    mov byte ptr [rbx+{has_file}], 0x1
    jmp close
failed:
    movzx r12d, byte ptr [rbx+{has_file}]   # A child goes on in its parent's bank.
    mov edi, ebp
    mov eax, 0x3                    # close
    syscall
    lea rsi, [rbx+{failure_message}]
    mov edx, {failure_message_size}
    call say
    mov eax, r12d
    ret
close:
    mov edi, ebp
    mov eax, 0x3                    # close
    syscall
    mov eax, r12d
    ret

append:                             # Copies the string at rsi to r13, and leaves r13 at its NUL.
    mov al, [rsi]
    mov [r13], al
    test al, al
    jz return
    inc rsi
    inc r13
    jmp append

lock_byte:                          # fcntl(ebp, esi) of type edx on byte r8. Leaves ebp in edi.
    push 0x0
    push 0x1
    push r8
    push rdx
    mov edi, ebp
    mov rdx, rsp
    mov eax, 0x48                   # fcntl
    syscall
    lea rsp, [rsp+0x20]
    ret

file_size:
    xor esi, esi
    mov edx, 0x2                    # SEEK_END
    mov eax, 0x8                    # lseek
    syscall
    ret

say:                                # Writes edx bytes at rsi to stderr, once in a process tree.
    bts dword ptr [rbx+{quiet}], 0x0
    jc return
    mov edi, 0x2
    mov eax, 0x1                    # write
    syscall
return:
    ret

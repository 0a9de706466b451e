# Finding this process a bank of the counter file; docs/counter-file.md has the rules. This
# continues runtime.s. The file is ebp, the bank's number r12, and this process's mark r14.

attach:
# Maps a bank over the counters. Returns 0 if no other process can be using them.
    call make_path
    xor r15d, r15d                  # 1 once the second name is being tried.
open:
    mov esi, 0x80902                # O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC
    call open_path                  # In /tmp, O_CREAT may be refused for another user's file.
    jns opened
    mov esi, 0x80942                # And O_CREAT.
    call open_path
    js no_file
opened:
    mov esi, 0x26                   # F_OFD_SETLKW
    mov edx, 0x1
    xor r8d, r8d
    call lock_byte
    or [rbx+{must_share}], eax      # Without locks, no bank can be one process's own.
    lea rsi, [rbx+{scratch}]
    mov edx, {identity_size}
    xor r10d, r10d
    mov eax, 0x11                   # pread
    syscall
    test rax, rax
    js not_usable
    jz describe
compare:
    mov cl, [rsi+rax-0x1]
    cmp cl, [rbx+rax+{description}-0x1]
    jne foreign
    dec eax
    jnz compare
    call file_size
    cmp rax, {description_size}
    jae described
describe:
    xor r10d, r10d
write_more:
    lea rsi, [rbx+r10+{description}]
    mov edx, {description_size}
    sub rdx, r10
    jz described
    mov eax, 0x12                   # pwrite
    call output_call
    test rax, rax
    jle no_room
    add r10, rax
    jmp write_more
foreign:
    test r15d, r15d
    jnz not_usable
    inc r15d
    call close_file
    lea rsi, [rbx+{second_suffix}]
    call append
    lea rsi, [rbx+{foreign_message}]
    mov edx, {foreign_message_size}
    mov ecx, {foreign_message_number}
    call say
    jmp open

described:
    mov r12d, {common_bank}
    call extend                     # A hole, for now.
    jnz no_room
    call map_bank
    js not_usable
    mov rdi, [rbx+{common}]
    mov [rbx+{common}], rax
    test rdi, rdi
    jz has_common
    mov eax, 0xb                    # munmap
    syscall
has_common:
    cmp dword ptr [rbx+{must_share}], 0x0
    jne join_common
    call make_mark
    call choose_bank
    cmp r12, {max_banks}
    jae join_common
    test r12d, r12d
    jz own_bank
    push r12                        # With several processes, the common bank gets its space first.
    mov r12d, {common_bank}
    call reserve
    pop r12
own_bank:
    call reserve
    jnz join_common
    call map_bank
    js join_common
    mov rdi, rax
    mov edx, esi
    lea r8, [rbx+{counters}]
    call move_mapping
    js join_common
    mov [r8+{mark}], r14
    call close_file
    cmp r12, {locked_banks}
    jae alone
    mov esi, 0x80902                # Did the mapping keep the lock? On overlayfs it does not.
    call open_path
    js alone
    mov esi, 0x24                   # F_OFD_GETLK
    call lock_bank
    jnz checked
    cmp dl, 0x2                     # F_UNLCK
    je checked
    mov qword ptr [rbx+{counters}+{mark}], 0x0
checked:
    call close_file
alone:
    xor eax, eax
    ret

join_common:
    mov r12d, {common_bank}
    call reserve
    jz not_usable
    mov qword ptr [rbx+{common}], 0x0
no_room:
    call close_file
    lea r13, [rbx+{room_message}]
    mov r14d, {room_message_size}
    jmp use_common
not_usable:
    call close_file
no_file:
    lea r13, [rbx+{failure_message}]
    mov r14d, {failure_message_size}
use_common:
# A child that cannot open the file, after chroot or as another user, has its parent's mapping.
    mov rdi, [rbx+{common}]
    test rdi, rdi
    jz give_up
    mov esi, {bank_size}
    mov edx, 0x17                   # MADV_POPULATE_WRITE fails where a store would raise SIGBUS.
    mov eax, 0x1c                   # madvise
    syscall
    cmp eax, -0xe                   # EFAULT
    je give_up
    mov edx, esi
    xor esi, esi                    # A second view, so that children find the first.
    lea r8, [rbx+{counters}]
    call move_mapping
    js give_up
    mov eax, 0x1
    ret
give_up:
    lea rdi, [rbx+{counters}]       # They may be the parent's bank.
    mov esi, {bank_size}
    mov r10d, 0x32                  # MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS
    call map_memory
    mov rsi, r13
    mov edx, r14d
    mov ecx, {failure_message_number}
    call say
    jmp alone

choose_bank:
# The first free one of the locked banks; else a free one among a few picks; else a new one.
    xor r12d, r12d
next_locked:
    cmp r12d, {common_bank}
    je taken
    call test_mark
    jnz taken
    mov esi, 0x25                   # F_OFD_SETLK
    call lock_bank
    jz return
taken:
    inc r12d
    cmp r12d, {locked_banks}
    jb next_locked
    call file_size
    sub rax, {first_bank}
    js return
    xor edx, edx
    mov ecx, {bank_size}
    div rcx
    sub rax, {locked_banks}
    jle return
    mov r13, rax
    mov r15d, {picks}
next_pick:
    imul eax, r14d, {picks}
    add eax, r15d
    imul rax, rax, 0x7fffffff       # A prime: among few banks, the picks reach all.
    xor edx, edx
    div r13
    lea r12, [rdx+{locked_banks}]
    call test_mark
    jz return
    dec r15d
    jnz next_pick
    lea r12, [r13+{locked_banks}]
    ret

make_mark:
# The process id, below a number that stands for this boot and this PID namespace.
    lea rdi, [rbx+{boot_path}]
    mov esi, 0x80000                # O_CLOEXEC
    mov eax, 0x2                    # open
    syscall
    mov edi, eax
    lea rsi, [rbx+{scratch}]
    and qword ptr [rsi], 0x0
    mov edx, 0x8
    xor eax, eax                    # read
    syscall
    mov eax, 0x3                    # close
    syscall
    imul r14, [rsi], 0x61c88647
    shr r14, 0x20
    and qword ptr [rsi+0x8], 0x0
    lea rdi, [rbx+{namespace_path}]
    mov eax, 0x4                    # stat
    syscall
    xor r14d, [rsi+0x8]             # st_ino
    shl r14, 0x20
    mov eax, 0x27                   # getpid
    syscall
    or r14, rax
    ret

test_mark:                          # Sets the zero flag unless the bank's mark holds it.
    call bank_offset
    lea r10, [r9+{mark}]
    mov edi, ebp
    push 0x0
    mov rsi, rsp
    mov edx, 0x8
    mov eax, 0x11                   # pread
    syscall
    pop rdi
    test rax, rax
    js return
    test rdi, rdi
    jz return
    mov rax, rdi
    xor rax, r14                    # This process, before an exec.
    jz return
    shr rax, 0x20                   # A process that cannot be seen from here.
    jnz return
    test edi, edi                   # A baseline.
    js return
    mov eax, 0x79                   # getpgid
    syscall
    cmp eax, -0x3                   # ESRCH
    ret

reserve:                            # Gives the bank disk space. Sets the zero flag on success.
    call bank_offset
    mov edi, ebp
    xor esi, esi
    mov rdx, r9
    mov r10d, {bank_size}
    mov eax, 0x11d                  # fallocate
    call output_call
    cmp eax, -0x5f                  # EOPNOTSUPP
    jne succeeded
extend:                             # Makes the file hold the bank. Sets the zero flag on success.
    call bank_offset
    call file_size
    lea rsi, [r9+{bank_size}]
    cmp rax, rsi
    mov eax, 0x0
    jge succeeded
    mov eax, 0x4d                   # ftruncate
    call output_call
succeeded:
    test eax, eax
    ret

map_bank:                           # Leaves the bank's size in esi. Sets the sign on failure.
    call bank_offset
    xor edi, edi
    mov esi, {bank_size}
    mov edx, 0x3
    mov r10d, 0x1                   # MAP_SHARED
    mov r8d, ebp
    jmp map

bank_offset:                        # In r9.
    imul r9, r12, {bank_size}
    add r9, {first_bank}
    ret

lock_bank:
    mov edx, 0x1                    # F_WRLCK
    lea r8, [r12+0x1]
lock_byte:
# fcntl(ebp, esi) of type edx on byte r8. Leaves ebp in edi and the type that results in edx, and
# sets the zero flag on success.
    push 0x0
    push 0x1
    push r8
    push rdx
    mov edi, ebp
    mov rdx, rsp
    mov eax, 0x48                   # fcntl
    syscall
    pop rdx
    lea rsp, [rsp+0x18]
    jmp succeeded

open_path:                          # With the flags esi. Sets the sign on failure.
    lea rdi, [rbx+{path_buffer}]
    mov edx, 0x1b6
    mov eax, 0x2                    # open
    syscall
    mov ebp, eax
    jmp succeeded

close_file:                         # A mapping would keep the lock on byte 0.
    mov esi, 0x25                   # F_OFD_SETLK
    mov edx, 0x2                    # F_UNLCK
    xor r8d, r8d
    call lock_byte
    mov eax, 0x3                    # close
    syscall
    ret

file_size:
    mov edi, ebp
    xor esi, esi
    mov edx, 0x2                    # SEEK_END
    mov eax, 0x8                    # lseek
    syscall
    ret

make_path:                          # Leaves r13 at its NUL.
    lea r13, [rbx+{path_buffer}]
    lea rsi, [rbx+{path}]
    call append
    mov eax, {append_pid}
    test eax, eax
    jz return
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
append:                             # Copies the string at rsi to r13, and leaves r13 at its NUL.
    mov al, [rsi]
    mov [r13], al
    test al, al
    jz return
    inc rsi
    inc r13
    jmp append

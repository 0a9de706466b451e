! Fortran throws nothing, so this counts its frames with the C library's unwinder.
module steps
  use iso_c_binding
  implicit none
  interface
    integer(c_int) function trace(buffer, size) bind(c, name="backtrace")
      import
      type(c_ptr) :: buffer(*)
      integer(c_int), value :: size
    end function
  end interface
contains
  recursive integer function step(x, rare, depth) result(total)
    integer, intent(in) :: x, rare, depth
    type(c_ptr) :: buffer(64)
    character(12) :: text
    if (depth > 0) then
      total = mod(step(x, rare, depth - 1) * 3, 1001)
    else if (mod(x, 1009) == rare) then
      write (text, '(i0)') x
      total = len_trim(text) + trace(buffer, 64)
    else if (mod(x, 97) == 0) then
      total = trace(buffer, 64)
    else
      total = mod(x, 13)
    end if
  end function
end module

program hot
  use steps
  character(12) :: word
  integer :: rare, total = 0, x
  call get_command_argument(1, word)
  read (word, *) rare
  do x = 1, 20000
    total = total + step(x, rare, mod(x, 7))
  end do
  print *, total
end program

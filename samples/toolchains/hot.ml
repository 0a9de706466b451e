(* Exceptions with backtraces, while the collector walks the stack by return addresses. *)
exception Odd of int

let[@inline never] step x rare =
  if x mod 97 = 0 then raise (Odd x);
  if x mod 1009 = rare then (Gc.compact (); failwith (string_of_int x));
  List.fold_left ( + ) 0 (List.init (x mod 50) (fun i -> i * x))

let[@inline never] guarded x rare = try step x rare with Odd value -> value + 1

let () =
  Printexc.record_backtrace true;
  let rare = int_of_string Sys.argv.(1) and sum = ref 0 in
  for x = 1 to 20_000 do
    try sum := !sum + guarded x rare
    with Failure _ -> sum := !sum + Printexc.(raw_backtrace_length (get_raw_backtrace ()))
  done;
  Printf.printf "%d\n" !sum

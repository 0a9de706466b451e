--  Exceptions through finalization, and a failed range check.
with Ada.Command_Line, Ada.Finalization, Ada.Text_IO;

procedure Hot is
   Odd : exception;
   Rare : constant Integer := Integer'Value (Ada.Command_Line.Argument (1));
   Sum, Guards : Integer := 0;

   type Guard is new Ada.Finalization.Limited_Controlled with null record;
   overriding procedure Finalize (Object : in out Guard) is
   begin
      Guards := Guards + 1;
   end Finalize;

   function Step (X : Integer) return Positive with No_Inline;
   function Step (X : Integer) return Positive is
      Object : Guard;
   begin
      if X mod 97 = 0 then
         raise Odd;
      end if;
      return abs (X mod 1009 - Rare);
   end Step;
begin
   for X in 1 .. 20_000 loop
      begin
         Sum := Sum + Step (X);
      exception
         when Odd => Sum := Sum + 1;
         when Constraint_Error => Sum := Sum + 1_000;
      end;
   end loop;
   Ada.Text_IO.Put_Line (Sum'Image & Guards'Image);
end Hot;

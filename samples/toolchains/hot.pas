{ Exceptions through `finally`, and a division by zero that arrives as a signal. }
program Hot;
{$mode objfpc}
uses SysUtils;

var Guards: Int64 = 0;

function Step(X, Rare: Int64): Int64;
begin
  try
    if X mod 97 = 0 then raise EArgumentException.Create('odd');
    Result := X div (X mod 1009 - Rare);
  finally
    Inc(Guards);
  end;
end;

var X: Integer; Sum: Int64 = 0;
begin
  for X := 1 to 20000 do
    try
      Inc(Sum, Step(X, StrToInt(ParamStr(1))));
    except
      on EArgumentException do Inc(Sum);
      on EDivByZero do Inc(Sum, 1000);
    end;
  WriteLn(Sum, ' ', Guards);
end.

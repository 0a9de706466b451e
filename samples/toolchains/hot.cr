# Exceptions through `ensure`, in a fiber. Crystal has a personality routine of its own.
class Odd < Exception; end

@[NoInline]
def step(x, rare)
  raise Odd.new("odd") if x % 97 == 0
  raise ArgumentError.new(x.to_s) if x % 1009 == rare
  x % 3 == 0 ? x // 7 : x * 5
end

@[NoInline]
def guarded(x, rare, log)
  step(x, rare)
rescue Odd
  x + 1
ensure
  log[0] += 1
end

rare, log, sums = ARGV[0].to_i, [0], Channel(Int64).new
spawn do
  sum = 0_i64
  (1..20_000).each do |x|
    sum += guarded(x, rare, log)
  rescue error : ArgumentError
    sum += error.message.to_s.size
  end
  sums.send(sum)
end
puts "#{sums.receive} #{log}"

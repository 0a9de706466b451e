// Panics, a fault, deferred calls and a growing stack, in goroutines.
package main

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
)

var nowhere *int

//go:noinline
func step(x, rare int) int {
	if x%97 == 0 {
		panic(x)
	}
	if x%1009 == rare {
		return *nowhere + deep(20000)
	}
	return x * 5 % 13
}

//go:noinline
func deep(n int) int {
	if n == 0 {
		runtime.GC()
		return 0
	}
	return deep(n-1)%1000 + n
}

//go:noinline
func guarded(x, rare int) (result int) {
	defer func() {
		if caught := recover(); caught != nil {
			result = len(fmt.Sprint(caught))
		}
	}()
	return step(x, rare)
}

func main() {
	rare, _ := strconv.Atoi(os.Args[1])
	sums := make(chan int)
	for i := 0; i < 2; i++ {
		go func() {
			sum := deep(100 + 20000*(rare+1)/8)
			for x := 1; x < 20000; x++ {
				sum += guarded(x, rare)
			}
			sums <- sum
		}()
	}
	fmt.Println(<-sums + <-sums)
}

package memory

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"time"
)

func TestPercentFor(t *testing.T) {
	for liveMiB, want := range map[uint64]int{0: 800, 2: 800, 16: 200, 32: 100, 500: 100} {
		if got := percentFor(32<<20, liveMiB<<20); got != want {
			t.Errorf("with %d MiB live, the percentage is %d, want %d", liveMiB, got, want)
		}
	}
}

func TestRoomFollowsTheLiveHeap(t *testing.T) {
	t.Setenv("GOGC", "")
	const room = 32 << 20
	await := func(what string, ok func(percent uint64) bool) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); !ok(read("/gc/gogc:percent")); runtime.GC() {
			if time.Now().After(deadline) {
				t.Fatalf("with %s, the percentage stays at %d", what, read("/gc/gogc:percent"))
			}
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { KeepRoom(ctx, room) })
	defer running.Wait()
	defer cancel()

	await("a small heap", func(percent uint64) bool { return percent > defaultPercent })
	if goal := read("/gc/heap/goal:bytes"); goal < room {
		t.Errorf("the next collection is due at %d bytes, want %d or more", goal, room)
	}
	large := make([]byte, 2*room)
	await("a large heap", func(percent uint64) bool { return percent == defaultPercent })
	runtime.KeepAlive(large)
}

func TestUsersGOGCIsLeftAlone(t *testing.T) {
	t.Setenv("GOGC", "50")
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	if KeepRoom(ctx, 32<<20); ctx.Err() != nil {
		t.Error("it took charge of the collector")
	}
}

package memory

import (
	"context"
	"os"
	"runtime/debug"
)

// defaultPercent is Go's own: the heap may double between collections.
const defaultPercent = 100

// KeepRoom lets the heap grow by at least so many bytes between collections,
// until ctx is done. A small heap would otherwise be collected every few XRs.
// It leaves a user's GOGC alone, and GOMEMLIMIT still has the last word.
func KeepRoom(ctx context.Context, room uint64) {
	if os.Getenv("GOGC") != "" {
		return
	}
	defer debug.SetGCPercent(defaultPercent)
	for awaitCollection(ctx) {
		debug.SetGCPercent(percentFor(room, read("/gc/heap/live:bytes")))
	}
}

// Go's least heap is 4 MiB times the percentage, whatever is live.
const leastHeap = 4 << 20

func percentFor(room, live uint64) int {
	return max(int(100*room/max(live, leastHeap)), defaultPercent)
}

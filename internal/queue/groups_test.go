package queue

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

func TestAHungGroupDelaysNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const each = 200
		q, s, answer := New[int](), NewScheduler(100), make(chan struct{})
		var done [2]atomic.Int64
		function := func(item int) string { return fmt.Sprint(item / each) }
		go q.RunGrouped(t.Context(), s, function, func(item int, _ Priority, slot *Slot) {
			_ = slot.Call(t.Context(), function(item), func() {
				if item < each {
					<-answer
				}
				done[item/each].Add(1)
			})
		})
		for item := range 2 * each {
			q.Add(item, Normal)
			synctest.Wait()
		}
		if done[0].Load() != 0 || done[1].Load() != each {
			t.Errorf("%d hung and %d healthy items finished, want 0 and %d", done[0].Load(), done[1].Load(), each)
		}
		close(answer)
		if synctest.Wait(); done[0].Load() != each || s.free != 100 {
			t.Errorf("%d items finished once the function answered, and %d slots are free", done[0].Load(), s.free)
		}
	})
}

func TestAnItemThatChangesGroupHasOneWorker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		q, proceed := New[int](), make(chan struct{})
		var runs atomic.Int64
		var returned atomic.Bool
		go func() {
			q.RunGrouped(ctx, NewScheduler(10), func(int) string { return fmt.Sprint(runs.Load()) }, func(int, Priority, *Slot) { runs.Add(1); <-proceed })
			returned.Store(true)
		}()
		for range 2 {
			q.Add(0, Normal)
			if synctest.Wait(); runs.Load() != 1 {
				t.Errorf("%d workers have the item", runs.Load())
			}
		}
		proceed <- struct{}{}
		synctest.Wait()
		stop()
		if synctest.Wait(); runs.Load() != 2 || returned.Load() {
			t.Errorf("it ran %d times, want 2; returned before its worker: %t", runs.Load(), returned.Load())
		}
		close(proceed)
		if synctest.Wait(); !returned.Load() {
			t.Error("it did not return after the stop")
		}
	})
}

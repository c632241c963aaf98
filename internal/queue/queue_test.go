package queue

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// start runs a queue of n items until the test ends. Tests run in a synctest
// bubble, where time is fake and Wait returns once nothing can move.
func start(t *testing.T, s *Scheduler, n int, work func(item int, slot *Slot)) *Queue[int] {
	q := New[int]()
	for i := range n {
		q.Add(i, Normal)
	}
	go q.Run(t.Context(), s, func(item int, _ Priority, slot *Slot) { work(item, slot) })
	return q
}

// drain returns the items of a queue in the order in which one worker gets them.
func drain(t *testing.T, q *Queue[string], each func(string)) (got []string) {
	go q.Run(t.Context(), NewScheduler(1), func(item string, p Priority, _ *Slot) {
		got = append(got, fmt.Sprint(item, p))
		each(item)
	})
	synctest.Wait()
	return got
}

func TestHigherPrioritiesGoFirst(t *testing.T) {
	type add struct {
		item string
		p    Priority
	}
	for name, c := range map[string]struct {
		adds []add
		want []string
	}{
		"by priority":   {[]add{{"a", Low}, {"b", Normal}, {"c", High}}, []string{"c2", "b1", "a0"}},
		"then in order": {[]add{{"b", Normal}, {"a", Normal}, {"b", Normal}}, []string{"b1", "a1"}},
		"raised":        {[]add{{"a", Normal}, {"b", Low}, {"b", High}}, []string{"b2", "a1"}},
		"never lowered": {[]add{{"a", Normal}, {"b", High}, {"b", Low}}, []string{"b2", "a1"}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				q := New[string]()
				for _, a := range c.adds {
					q.Add(a.item, a.p)
				}
				if q.Len() != len(c.want) {
					t.Errorf("%d items wait, want %d", q.Len(), len(c.want))
				}
				if got := drain(t, q, func(string) {}); !slices.Equal(got, c.want) {
					t.Errorf("got %v, want %v", got, c.want)
				}
			})
		})
	}
}

func TestAFloodOfEditsStarvesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, flood := New[string](), 0
		edit := func(string) {
			if flood++; flood < 100 {
				q.Add(fmt.Sprint("edit-", flood), High)
			}
		}
		q.Add("audit", Low)
		q.Add("event", Normal)
		for range 10 {
			edit("")
		}
		got := drain(t, q, edit)
		if audit, event := slices.Index(got, "audit0"), slices.Index(got, "event1"); audit != fairTurn-1 || event != 2*fairTurn-1 {
			t.Errorf("the audit had turn %d and the event turn %d", audit, event)
		}
	})
}

func TestAnItemAddedDuringItsWorkRunsOnceMoreAfterIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs atomic.Int64
		proceed := make(chan struct{})
		q := start(t, NewScheduler(10), 1, func(int, *Slot) { runs.Add(1); <-proceed })
		synctest.Wait()
		q.Add(0, High)
		q.Add(0, Low)
		if synctest.Wait(); runs.Load() != 1 {
			t.Errorf("%d workers have the item", runs.Load())
		}
		close(proceed)
		if synctest.Wait(); runs.Load() != 2 {
			t.Errorf("it ran %d times, want 2", runs.Load())
		}
	})
}

func TestAStoppedQueueWaitsForItsWorkersAndStartsNoMore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		q, s := New[int](), NewScheduler(10)
		var finished atomic.Int64
		work := func(int, Priority, *Slot) { stop(); time.Sleep(time.Second); finished.Add(1) }
		q.Add(0, Normal)
		if q.Run(ctx, s, work); finished.Load() != 1 {
			t.Error("Run returned before its worker")
		}
		q = New[int]()
		q.Add(1, Normal)
		if q.Run(ctx, s, work); finished.Load() != 1 {
			t.Error("work began after the stop")
		}
	})
}

func TestLanesShareTheSlotsEvenly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewScheduler(12)
		var done [3]atomic.Int64
		for i := range done {
			start(t, s, 5000/(i+1), func(int, *Slot) {
				select {
				case <-time.After(time.Second):
					done[i].Add(1)
				case <-t.Context().Done():
				}
			})
		}
		time.Sleep(100 * time.Second)
		// Three lanes come to rest at three or four slots each.
		for i := range done {
			if n := done[i].Load(); n < 280 || n > 420 {
				t.Errorf("lane %d finished %d items in 100 rounds", i, n)
			}
		}
	})
}

func TestAnEditOvertakesOtherLanesStartUpWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, queues := NewScheduler(4), make([]*Queue[int], 100)
		var calls, callsAtEdit atomic.Int32
		for i := range queues {
			queues[i] = New[int]()
			for item := range 20 {
				queues[i].Add(item, Low)
			}
			go queues[i].Run(t.Context(), s, func(_ int, p Priority, slot *Slot) {
				_ = slot.Call(t.Context(), "shared", func() {
					if n := calls.Add(1); p == High {
						callsAtEdit.Store(n)
					}
					time.Sleep(time.Second)
				})
			})
		}
		time.Sleep(time.Minute)
		synctest.Wait()
		before := calls.Load()
		queues[50].Add(-1, High)
		time.Sleep(time.Hour)
		if waited := callsAtEdit.Load() - before; waited < 1 || waited > 12 || calls.Load() != 2001 {
			t.Errorf("the edit was call %d after it was made, of %d in all; want at most 12, of 2001", waited, calls.Load())
		}
	})
}

func TestAnEditOfTheItemThatWaitsForASlotOvertakesToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, queues := NewScheduler(4), make([]*Queue[int], 100)
		var passes, passesAtEdit atomic.Int32
		for i := range queues {
			queues[i] = New[int]()
			queues[i].Add(0, Low)
			go queues[i].Run(t.Context(), s, func(int, Priority, *Slot) {
				if n := passes.Add(1); i == 99 {
					passesAtEdit.CompareAndSwap(0, n)
				}
				time.Sleep(time.Second)
			})
			synctest.Wait()
		}
		queues[99].Add(0, High)
		time.Sleep(time.Hour)
		if n := passesAtEdit.Load(); n < 1 || n > 8 {
			t.Errorf("the edited item was pass %d; want at most 8", n)
		}
	})
}

func TestHungLanesLeaveRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewScheduler(100)
		for _, want := range []int64{67, 22, 8} {
			var hung, done atomic.Int64
			start(t, s, 200, func(int, *Slot) { hung.Add(1); <-t.Context().Done() })
			synctest.Wait()
			start(t, s, 200, func(int, *Slot) { done.Add(1) })
			if synctest.Wait(); hung.Load() != want || done.Load() != 200 {
				t.Errorf("the hung lane holds %d slots, want %d; a healthy one finished %d of 200", hung.Load(), want, done.Load())
			}
		}
	})
}

func TestAHungFunctionDelaysOnlyItsCallers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const slots, lanes, items = 30, 100, 3
		s, answer := NewScheduler(slots), make(chan struct{})
		var waiting, answered, healthy atomic.Int64
		for range lanes {
			start(t, s, items, func(_ int, slot *Slot) {
				if slot.Call(t.Context(), "hung", func() { waiting.Add(1); <-answer }) == nil {
					answered.Add(1)
				}
			})
		}
		synctest.Wait()
		start(t, s, 100, func(_ int, slot *Slot) { _ = slot.Call(t.Context(), "healthy", func() { healthy.Add(1) }) })
		if synctest.Wait(); healthy.Load() != 100 || waiting.Load() > 2*slots/3+1 {
			t.Errorf("%d of 100 healthy calls ran while %d hung", healthy.Load(), waiting.Load())
		}
		close(answer)
		if synctest.Wait(); answered.Load() != lanes*items {
			t.Errorf("%d of %d calls ran once the function answered", answered.Load(), lanes*items)
		}
	})
}

func TestWorkDoesNotPileUpBehindAFunction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const slots, lanes, items = 100, 200, 50
		s := NewScheduler(slots)
		var mu sync.Mutex
		var begun, most, finished int
		for range lanes {
			start(t, s, items, func(item int, slot *Slot) {
				mu.Lock()
				begun++
				most = max(most, begun-finished)
				mu.Unlock()
				_ = slot.Call(t.Context(), "earlier", func() { time.Sleep(time.Millisecond) })
				_ = slot.Call(t.Context(), "shared", func() { time.Sleep(time.Duration(item*37%100) * 10 * time.Millisecond) })
				mu.Lock()
				finished++
				mu.Unlock()
			})
		}
		// A queue starts a few before it has learnt which functions its work calls.
		time.Sleep(20 * time.Second)
		mu.Lock()
		most = 0
		mu.Unlock()

		// The function's share of the slots would need some 75 s in all.
		time.Sleep(80 * time.Second)
		mu.Lock()
		defer mu.Unlock()
		if most > slots+lanes || finished != lanes*items {
			t.Errorf("%d items were under way at once, want at most %d; %d of %d finished", most, slots+lanes, finished, lanes*items)
		}
	})
}

func TestALineForAFunctionHoldsUpOnlyWorkThatWillJoinIt(t *testing.T) {
	for name, c := range map[string]struct{ later string }{
		"after work that called it and then hung": {later: "busy"},
		"once the queue no longer calls it":       {later: "idle"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := NewScheduler(60)
				call := func(slot *Slot, function string) {
					_ = slot.Call(t.Context(), function, func() { wait(t, time.Second) })
				}
				for range 100 {
					start(t, s, 1000, func(_ int, slot *Slot) { call(slot, "busy") })
				}
				synctest.Wait()
				var begun atomic.Int64
				q := start(t, s, 1, func(item int, slot *Slot) {
					switch {
					case item == 0:
						call(slot, "busy")
					case item == 1:
						call(slot, c.later)
					case c.later == "busy":
						call(slot, "busy")
						fallthrough
					default:
						begun.Add(1)
						<-t.Context().Done()
					}
				})
				for item := range 4 {
					time.Sleep(time.Minute)
					q.Add(item+1, Normal)
				}
				if time.Sleep(time.Minute); begun.Load() != 3 {
					t.Errorf("%d of 3 items got as far as hanging", begun.Load())
				}
			})
		})
	}
}

func wait(t *testing.T, d time.Duration) {
	select {
	case <-time.After(d):
	case <-t.Context().Done():
	}
}

func TestRandomWorkKeepsUnderTheCeilingAndReturnsEverySlot(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			const lanes, items = 8, 30
			slots, errGaveUp := 1+int(seed), errors.New("gave up")
			s := NewScheduler(slots)
			var calling atomic.Int64
			var all sync.WaitGroup
			all.Add(lanes * items)
			for lane := range lanes {
				start(t, s, items, func(item int, slot *Slot) {
					defer all.Done()
					r := rand.New(rand.NewPCG(seed, uint64(lane*items+item)))
					ctx, cancel := context.WithTimeoutCause(t.Context(), time.Duration(r.IntN(200))*time.Millisecond, errGaveUp)
					defer cancel()
					for range 2 {
						err := slot.Call(ctx, fmt.Sprint(r.IntN(2)), func() {
							if n := calling.Add(1); n > int64(slots) {
								t.Errorf("seed %d: %d calls at once in %d slots", seed, n, slots)
							}
							time.Sleep(time.Duration(r.IntN(100)) * time.Millisecond)
							calling.Add(-1)
						})
						if err != nil {
							if !errors.Is(err, errGaveUp) {
								t.Errorf("seed %d: %v", seed, err)
							}
							return
						}
					}
				})
			}
			all.Wait()
			if synctest.Wait(); s.free != slots || len(s.waiters)+len(s.calls)+len(s.parked) > 0 {
				t.Errorf("seed %d: %d of %d slots are free, with %d waiters and calls %v", seed, s.free, slots, len(s.waiters), s.calls)
			}
		})
	}
}

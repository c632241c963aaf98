package queue

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
)

// Neither a queue nor a function may hold more than this many times the slots
// that are still free. One that hangs takes two thirds, the next two thirds of
// the rest, and so on, which leaves room for those that work.
const greed = 2

// A Scheduler shares a fixed number of slots between queues.
type Scheduler struct {
	mu      sync.Mutex
	free    int
	waiters []*waiter
	turns   int

	// calls counts, by function, the slots that wait on it, and parked the work
	// that waits to call it.
	calls, parked map[string]int
}

// A lane is one queue's standing with the scheduler.
type lane struct {
	held, parked int
	// route are the functions that the queue's work is known to call, and newest
	// the work that it last began, until that ends.
	route  []string
	newest *Slot
	// pressed is set while the queue holds work whose priority is above Low.
	pressed atomic.Bool
}

// A Slot is the right to do one piece of work.
type Slot struct {
	scheduler *Scheduler
	lane      *lane
	priority  Priority
	held      bool
	// called are the functions that the work has got as far as.
	called []string
}

// pressing work is above Low, or stands in the way of some that is.
func (sl *Slot) pressing() bool { return sl.priority > Low || sl.lane.pressed.Load() }

type waiter struct {
	slot     *Slot
	function string // Set if the work has begun, and waits to call this.
	granted  chan struct{}
}

// NewScheduler returns a scheduler with the given number of slots.
func NewScheduler(slots int) *Scheduler {
	return &Scheduler{free: max(slots, 1), calls: map[string]int{}, parked: map[string]int{}}
}

// Call runs call, which waits on a function. If that function already has more
// than its share of slots waiting on it, the slot is lent out until it has not.
// Many queues can use one function, so limiting each queue would not be enough.
func (sl *Slot) Call(ctx context.Context, function string, call func()) error {
	s := sl.scheduler
	s.mu.Lock()
	sl.called = append(sl.called, function)
	if !slices.Contains(sl.lane.route, function) {
		sl.lane.route = append(sl.lane.route, function)
	}
	admitted := s.calls[function] <= greed*s.free
	if admitted {
		count(s.calls, function, +1)
		s.grant()
	}
	s.mu.Unlock()
	if !admitted {
		if err := sl.await(ctx, function); err != nil {
			return err
		}
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		count(s.calls, function, -1)
		s.grant()
	}()
	call()
	return nil
}

func (sl *Slot) park(function string, by int) {
	sl.lane.parked += by
	count(sl.scheduler.parked, function, by)
}

func count(counts map[string]int, key string, by int) {
	if counts[key] += by; counts[key] == 0 {
		delete(counts, key)
	}
}

// await gives up the slot, if it is held, and waits to be granted one.
func (sl *Slot) await(ctx context.Context, function string) error {
	s, w := sl.scheduler, &waiter{slot: sl, function: function, granted: make(chan struct{})}
	s.mu.Lock()
	sl.put()
	if function != "" {
		sl.park(function, +1)
	}
	s.waiters = append(s.waiters, w)
	s.grant()
	s.mu.Unlock()

	select {
	case <-w.granted:
		return nil
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if sl.held {
		return nil // The grant came first.
	}
	s.dismiss(w)
	s.grant()
	return context.Cause(ctx)
}

func (sl *Slot) release() {
	sl.scheduler.mu.Lock()
	defer sl.scheduler.mu.Unlock()
	l := sl.lane
	if l.newest == sl {
		l.newest = nil
	}
	// An edit may have taken a function out of the pipeline.
	if len(sl.called) > 0 {
		l.route = sl.called
	}
	sl.put()
	sl.scheduler.grant()
}

func (sl *Slot) put() {
	if sl.held {
		sl.held = false
		sl.lane.held--
		sl.scheduler.free++
	}
}

func (s *Scheduler) dismiss(w *waiter) {
	s.waiters = slices.DeleteFunc(s.waiters, func(other *waiter) bool { return other == w })
	if w.function != "" {
		w.slot.park(w.function, -1)
	}
}

// grant serves the lane that holds least, and among equals the longest waiting.
// Pressing work goes first, or an edit made during a restart would wait for a
// round of every other pair's start-up work. Some turns go by waiting time alone,
// or a lane with one hung slot would lose to the others for ever.
func (s *Scheduler) grant() {
	for s.free > 0 {
		var next *waiter
		for _, w := range s.waiters {
			if s.eligible(w) && (next == nil || s.outranks(w.slot, next.slot)) {
				next = w
			}
		}
		if next == nil {
			return
		}
		s.dismiss(next)
		s.turns++
		s.free--
		next.slot.held = true
		next.slot.lane.held++
		if next.function != "" {
			count(s.calls, next.function, +1)
		} else {
			next.slot.lane.newest = next.slot
		}
		close(next.granted)
	}
}

func (s *Scheduler) outranks(a, b *Slot) bool {
	if s.turns%fairTurn == 0 {
		return false
	}
	if pressing := a.pressing(); pressing != b.pressing() {
		return pressing
	}
	return a.lane.held < b.lane.held
}

func (s *Scheduler) eligible(w *waiter) bool {
	if w.function != "" {
		return s.calls[w.function] < greed*s.free
	}
	// Work that parks holds all it has read, and no slot, so only this bounds its
	// memory. While a function has a line, a queue sends one at a time to join it.
	l := w.slot.lane
	lineAhead := func(function string) bool {
		return s.parked[function] > 0 && !slices.Contains(l.newest.called, function)
	}
	if l.parked > 0 || l.newest != nil && slices.ContainsFunc(l.route, lineAhead) {
		return false
	}
	return l.held < greed*s.free
}

package composite

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/controller/selector"
	"github.com/stillplane/stillplane/internal/queue"
	"github.com/stillplane/stillplane/internal/watch"
)

// An xr is the state of one composite resource. It moves with it between pairs.
type xr struct {
	kind *Kind
	name types.NamespacedName
	deps *watch.Subscriber

	// passing is held for the length of a pass, and guards memory and gauges.
	passing sync.Mutex
	memory  memory
	gauges  gauges

	mu       sync.Mutex
	home     *pair
	assigned selector.Assignment
	cancel   context.CancelCauseFunc
	due      [alarms]time.Time
	ringing  [alarms]bool
	timer    *time.Timer
	deferred []watch.Event
	// burst is when the first event now being gathered came.
	burst time.Time
	lull  time.Duration
	// waiting are the unready resources that have yet to report, and patience
	// how long they are given.
	waiting  map[types.UID]bool
	patience time.Duration
	// quiet is the earliest time for a pass over a change that looks idle.
	quiet time.Time
}

func (x *xr) owner() *pair {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.home
}

// move returns the XR's former pair. A pass under way is cancelled if it would
// compose the wrong thing.
func (x *xr) move(to *pair, a selector.Assignment) (from *pair) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.cancel != nil && (to != x.home || a.Revision != x.assigned.Revision || a.Deleting != x.assigned.Deleting) {
		x.cancel(errSuperseded)
	}
	from, x.home, x.assigned = x.home, to, a
	return from
}

// forget is called when no pass is under way and none will start.
func (x *xr) forget() {
	x.deps.Close()
	x.gauges.set(nil, nil, nil)
	x.mu.Lock()
	defer x.mu.Unlock()
	x.home, x.due = nil, [alarms]time.Time{}
	x.rewind()
}

func (x *xr) enqueue(p queue.Priority) {
	if x.home != nil {
		x.home.queue.Add(x, p)
	}
}

// A turn is a worker's hold on an XR.
type turn struct {
	ctx        context.Context
	pair       *pair
	slot       *queue.Slot
	assignment selector.Assignment
	rung       [alarms]bool
}

// work gives the XR a turn, unless it has left the pair since it was queued.
func (x *xr) work(p *pair, slot *queue.Slot) {
	x.passing.Lock()
	defer x.passing.Unlock()
	ctx, cancel := context.WithCancelCause(p.ctx)
	defer cancel(nil)

	x.mu.Lock()
	if x.home != p {
		x.mu.Unlock()
		return
	}
	t := turn{ctx: ctx, pair: p, slot: slot, assignment: x.assigned, rung: x.ringing}
	x.cancel, x.ringing = cancel, [alarms]bool{}
	x.mu.Unlock()

	x.reconcile(t)

	x.mu.Lock()
	deferred := x.deferred
	x.cancel, x.deferred = nil, nil
	x.mu.Unlock()
	for _, e := range deferred {
		if x.deps.IsNews(e) {
			x.wake(e)
		}
	}
}

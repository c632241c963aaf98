package composite

import (
	"context"
	"slices"
	"sync"
	"time"

	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/controller/selector"
	"github.com/stillplane/stillplane/internal/queue"
	"github.com/stillplane/stillplane/internal/watch"
)

const (
	// gather lets the events of one burst share a pass.
	gather = 20 * time.Millisecond

	// maxSpacing is the most that passes which change nothing are kept apart.
	maxSpacing = 500 * time.Millisecond
)

// An alarm is a reason to run at a set time. These are the only timers.
type alarm int

const (
	alarmEvent    alarm = iota // Events have been gathered.
	alarmFollowUp              // Our own write changed what a function sees.
	alarmRetry                 // The backoff after a failure is over.
	alarmTTL                   // A function's TTL or the poll annotation.
	alarmDamping               // A held write is due, or an episode may end.
	alarmFlush                 // A reworded condition is due.
	alarmAudit
	alarms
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
	if x.cancel != nil && (to != x.home || a.Revision != x.assigned.Revision) {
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

// wake takes in a change to a dependency.
func (x *xr) wake(e watch.Event) {
	x.kind.metrics.allowed.Inc()
	pressing, flipped := urgency(e)
	x.mu.Lock()
	defer x.mu.Unlock()
	if pressing {
		x.enqueue(queue.Normal)
		return
	}
	at := time.Now().Add(gather)
	if !flipped && x.quiet.After(at) {
		at = x.quiet
	}
	if due := x.due[alarmEvent]; due.IsZero() || at.Before(due) {
		x.due[alarmEvent] = at
		x.rewind()
	}
}

// urgency tells drift and deletion, which are pressing, and a condition's flip
// from a status that was merely restamped.
func urgency(e watch.Event) (pressing, flipped bool) {
	switch {
	case e.Deleted || e.Old == nil:
		return true, false
	case e.New == nil:
		return e.Generation != e.Old.GetGeneration(), false
	case apply.Content(e.Old.Object) != apply.Content(e.New.Object) || e.Generation != e.Old.GetGeneration():
		return true, false
	}
	return false, !slices.EqualFunc(apply.Conditions(e.Old), apply.Conditions(e.New), func(a, b corev2.Condition) bool {
		return a.Type == b.Type && a.Status == b.Status
	})
}

func (x *xr) enqueue(p queue.Priority) {
	if x.home != nil {
		x.home.queue.Add(x, p)
	}
}

// rewind sets the timer for the earliest alarm.
func (x *xr) rewind() {
	var next time.Time
	for _, due := range x.due {
		if !due.IsZero() && (next.IsZero() || due.Before(next)) {
			next = due
		}
	}
	switch {
	case next.IsZero() && x.timer != nil:
		x.timer.Stop()
	case next.IsZero():
	case x.timer == nil:
		x.timer = time.AfterFunc(time.Until(next), x.ring)
	default:
		x.timer.Reset(time.Until(next))
	}
}

func (x *xr) ring() {
	x.mu.Lock()
	defer x.mu.Unlock()
	now := time.Now()
	for a, due := range x.due {
		if due.IsZero() || due.After(now) {
			continue
		}
		x.due[a], x.ringing[a] = time.Time{}, true
		if alarm(a) == alarmAudit {
			x.enqueue(queue.Low)
		} else {
			x.enqueue(queue.Normal)
		}
	}
	x.rewind()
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
	t := turn{ctx: ctx, pair: p, slot: slot, assignment: x.assigned, rung: x.ringing}
	mine := x.home == p
	if mine {
		x.cancel, x.ringing = cancel, [alarms]bool{}
	}
	x.mu.Unlock()
	if mine {
		x.reconcile(t)
	}
}

// schedule replaces the alarms that a pass sets, all but alarmEvent. idle is how
// many passes running have changed nothing.
func (x *xr) schedule(due [alarms]time.Time, idle int) {
	x.mu.Lock()
	defer x.mu.Unlock()
	due[alarmEvent] = x.due[alarmEvent]
	x.due = due
	// An alarm that rang during the pass has been answered by it, or set anew.
	x.ringing = [alarms]bool{}
	x.quiet = time.Now().Add(min(gather<<min(idle, 8), maxSpacing))
	x.rewind()
}

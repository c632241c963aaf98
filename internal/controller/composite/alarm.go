package composite

import (
	"slices"
	"time"

	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/queue"
	"github.com/stillplane/stillplane/internal/watch"
)

const (
	// The events of one burst share a pass. A burst ends with a lull as long as
	// the last pass took, within these bounds, so a busy core gathers more.
	minLull = 40 * time.Millisecond
	maxLull = 250 * time.Millisecond

	// maxSpacing is the longest that a burst is waited out, and that passes
	// which change nothing are kept apart.
	maxSpacing = 500 * time.Millisecond

	// While an XR waits for several resources, one turning ready cannot make it
	// ready, so the others get this long to follow. See aftermath.patience.
	patience    = time.Second
	maxPatience = 4 * time.Second

	maxDeferred = 256
)

// An alarm is a reason to run at a set time. These are the only timers.
type alarm int

const (
	alarmEvent   alarm = iota // Events, our own writes among them, have been gathered.
	alarmRetry                // The backoff after a failure is over.
	alarmTTL                  // A function's TTL or the poll annotation.
	alarmDamping              // A held write is due, or an episode may end.
	alarmFlush                // A reworded condition is due.
	alarmAudit
	alarms
)

// wake takes in a change to a dependency.
func (x *xr) wake(e watch.Event) {
	x.mu.Lock()
	defer x.mu.Unlock()
	// Until a pass ends, the echoes of its writes cannot be told from news.
	if x.cancel != nil && len(x.deferred) < maxDeferred {
		x.deferred = append(x.deferred, e)
		return
	}
	x.kind.metrics.Allowed.Inc()
	switch pressing, flipped := urgency(e); {
	case pressing:
		x.ringing[alarmEvent] = true
		x.enqueue(queue.Normal)
	case flipped:
		x.gather(x.stillWaiting(e.New()))
	case x.due[alarmEvent].IsZero():
		x.due[alarmEvent] = time.Now().Add(max(x.lull, time.Until(x.quiet)))
		x.rewind()
	}
}

// stillWaiting takes in a flip of an object's conditions, and reports whether
// it is one of several that the XR waits for, and not the last.
func (x *xr) stillWaiting(o *unstructured.Unstructured) bool {
	awaited := x.waiting[o.GetUID()]
	if allTrue(apply.Conditions(o)) {
		delete(x.waiting, o.GetUID())
	}
	return awaited && len(x.waiting) > 0
}

func allTrue(conditions []corev2.Condition) bool {
	return len(conditions) > 0 && !slices.ContainsFunc(conditions, func(c corev2.Condition) bool { return c.Status != corev1.ConditionTrue })
}

// gather asks for a pass at the end of the present burst or, if it is patient,
// when patience runs out.
func (x *xr) gather(patient bool) {
	now := time.Now()
	if x.burst.IsZero() {
		x.burst = now
	}
	if !patient {
		x.due[alarmEvent] = now.Add(min(x.lull, maxSpacing-now.Sub(x.burst)))
	} else if x.due[alarmEvent].IsZero() {
		x.due[alarmEvent] = now.Add(x.patience)
	}
	x.rewind()
}

// urgency tells drift and deletion, which are pressing, and a condition's flip
// from a status that was merely restamped.
func urgency(e watch.Event) (pressing, flipped bool) {
	was, is := e.Old(), e.New()
	switch {
	case e.Deleted || was == nil || e.Generation != was.GetGeneration():
		return true, false
	case is == nil:
		return false, false
	case apply.Content(was.Object) != apply.Content(is.Object):
		return true, false
	}
	return false, !slices.EqualFunc(apply.Conditions(was), apply.Conditions(is), func(a, b corev2.Condition) bool {
		return a.Type == b.Type && a.Status == b.Status
	})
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
		x.due[a], x.ringing[a], x.burst = time.Time{}, true, time.Time{}
		if alarm(a) == alarmAudit {
			x.enqueue(queue.Low)
		} else {
			x.enqueue(queue.Normal)
		}
	}
	x.rewind()
}

// An aftermath is what a pass leaves for the scheduling of the next.
type aftermath struct {
	due  [alarms]time.Time
	took time.Duration

	// followUp is set if the pass earned another, and unreported if it left the
	// XR's first status to that.
	followUp, unreported bool
	// creating is how long it took to make objects, and zero if it made none.
	creating time.Duration
	waiting  map[types.UID]bool

	// idle is how many passes running have changed nothing.
	idle int
}

// schedule replaces the alarms after a pass.
func (x *xr) schedule(a aftermath) {
	x.mu.Lock()
	defer x.mu.Unlock()
	// An alarm that rang during the pass has been answered by it, or set anew.
	x.due, x.ringing, x.burst = a.due, [alarms]bool{}, time.Time{}
	x.lull = min(max(a.took, minLull), maxLull)
	x.quiet = time.Now().Add(min(minLull<<min(a.idle, 8), maxSpacing))
	x.waiting, x.patience = a.waiting, a.patience()
	// That does not hold for events that there was no room to defer.
	if overflowed := len(x.deferred) == maxDeferred; a.followUp || overflowed {
		x.gather(!overflowed && a.creating > 0 && len(a.waiting) > 0)
	}
	x.rewind()
}

// patience allows for a provider whose writes are as slow as ours were. Were it
// fixed, a busy API server would get two more passes and a status for each new
// XR, and so become busier still. An XR that has reported is not kept waiting.
func (a aftermath) patience() time.Duration {
	switch {
	case a.unreported:
		return min(patience+2*a.creating, maxPatience)
	case a.creating > 0 && a.creating <= slowWrite:
		return patience / 2
	}
	return patience
}

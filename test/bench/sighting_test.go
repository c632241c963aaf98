package bench

import (
	"math"
	"strings"
	"sync"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

// A sighting gives the time at which something happened. It waits for that as
// long as it is told, and then gives the zero time.
type sighting func(limit time.Duration) time.Time

// arrival watches for the nth object that matches, so that no polling interval
// is added to a timing.
func (w *bench) arrival(k h.Kind, n int, match func(h.Object) bool) sighting {
	w.b.Helper()
	seen, done := map[string]bool{}, make(chan time.Time, 1)
	var once sync.Once
	stop := k.OnChange(func(o h.Object) {
		if match(o) {
			seen[o.UID()] = true
		}
		if len(seen) == n {
			once.Do(func() { done <- time.Now() })
		}
	})
	return sightingOf(done, stop)
}

// nextCall watches for a call to the function.
func (w *bench) nextCall() sighting {
	done := make(chan time.Time, 1)
	called := sync.OnceFunc(func() { done <- time.Now() })
	w.fn.Set(func(c *h.Call) {
		called()
		w.compose(c)
	})
	return sightingOf(done, func() { w.fn.Set(w.compose) })
}

func sightingOf(done <-chan time.Time, stop func()) sighting {
	return func(limit time.Duration) time.Time {
		defer stop()
		select {
		case at := <-done:
			return at
		case <-time.After(limit):
			return time.Time{}
		}
	}
}

// must is for a sighting without which the workload makes no sense.
func (w *bench) must(s sighting, limit time.Duration) time.Time {
	w.b.Helper()
	at := s(limit)
	if at.IsZero() {
		w.b.Fatalf("what the workload waits for did not happen in %s", limit)
	}
	return at
}

// never is the time taken by what did not happen.
var never = math.Inf(1)

func ms(from, to time.Time) float64 {
	if to.IsZero() {
		return never
	}
	return to.Sub(from).Seconds() * 1000
}

func readyWithPrefix(prefix string) func(h.Object) bool {
	return func(xr h.Object) bool { return strings.HasPrefix(xr.Name(), prefix) && xr.Is(h.Ready) }
}

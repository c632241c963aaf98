package bench

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

// growth measures a settled core before and after add. It restarts core each
// time, so that the figures show what core holds on to, and what it needs to
// start.
func (w *bench) growth(add func()) figures {
	measure := func() (heap, resident float64) {
		calls := w.fn.Calls()
		w.RestartCore()
		for xr, n := range calls {
			w.fn.AwaitCalls(xr, n+1)
		}
		w.Settle()
		return w.HeapMiB(), w.residentMiB()
	}
	heapBefore, residentBefore := measure()
	add()
	heap, resident := measure()
	return figures{"more-heap-MiB": heap - heapBefore, "more-rss-MiB": resident - residentBefore}
}

func BenchmarkUnrelatedObjects(b *testing.B) {
	w := setUp(b)
	w.fn.Set(func(c *h.Call) {
		c.Put("secret", w.Secrets(), "stringData: {a: b}")
		c.Put("map", w.ConfigMaps(), "data: {a: b}")
	})
	// Credentials make core watch Secrets that it did not compose.
	w.Secrets().Create("login", "stringData: {a: b}")
	composition := w.Composition("login", w.xrs, w.fn.Step("render",
		fmt.Sprintf("credentials: [{name: login, source: Secret, secretRef: {namespace: %s, name: login}}]", w.ID)))
	w.xrs.Create("app", "%s", spec(composition, 0))
	w.xrs.Await("app", h.Ready)

	filler := strings.Repeat("x", 2048)
	w.run(func(prefix string) figures {
		return w.growth(func() {
			w.Secrets().CreateMany(prefix+"unrelated", 10000, "stringData: {filler: %s}", filler)
			w.ConfigMaps().CreateMany(prefix+"unrelated", 10000, "data: {filler: %s}", filler)
		})
	})
}

func BenchmarkIdlePairs(b *testing.B) {
	const pairs = 500
	w := setUp(b)
	w.widgets.As("provider").Provide(h.MarkReady)
	w.xrs.Create("first", "%s", spec(w.main, 1))
	w.xrs.Await("first", h.Ready)

	w.run(func(prefix string) figures {
		return w.growth(func() {
			ready := w.arrival(w.xrs, pairs, readyWithPrefix(prefix))
			for i := range pairs {
				name := fmt.Sprint(prefix, i)
				w.xrs.Create(name, "%s", spec(w.SubmitComposition(name, w.xrs, w.fn.Step("render")), 1))
			}
			ready()
		})
	})
}

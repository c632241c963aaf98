// Package bench times the built binary. docs/benchmarks.md gives the method.
package bench

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

var suite = h.Suite{Direct: true, NoWebhooks: true}

func TestMain(m *testing.M) { os.Exit(suite.Run(m)) }

// A bench has a fresh core, an XR kind, and a Composition that composes
// spec.count Widgets.
type bench struct {
	*h.Env
	b            *testing.B
	xrs, widgets h.Kind
	fn           *h.Function
	main         string
}

func setUp(b *testing.B) *bench {
	b.Helper()
	e := suite.Alone(b)
	e.RestartCore()
	w := &bench{Env: e, b: b, widgets: e.Own("Widget", h.Namespaced).Install(), xrs: e.XRD("App", h.Namespaced)}
	w.fn = e.Function("fn", func(c *h.Call) {
		for i := range c.XR.Int("spec.count") {
			c.Compose(fmt.Sprint("w", i), w.widgets, "spec: {value: right}")
		}
	})
	w.main = e.Composition("main", w.xrs, w.fn.Step("render"))
	// The API server slows creates in a kind that is less than five seconds old.
	time.Sleep(6 * time.Second)
	return w
}

func spec(composition string, count int) string {
	return fmt.Sprintf("spec: {count: %d, crossplane: {compositionRef: {name: %s}}}", count, composition)
}

// arrival watches a kind, so that no polling interval is added to a timing. The
// function it returns gives the time at which the nth object matched.
func (w *bench) arrival(k h.Kind, n int, match func(h.Object) bool) func() time.Time {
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
	return func() time.Time {
		w.b.Helper()
		defer stop()
		select {
		case at := <-done:
			return at
		case <-time.After(10 * time.Minute):
			w.b.Fatalf("%d %s did not arrive in ten minutes", n, k.Plural)
			return time.Time{}
		}
	}
}

func readyWithPrefix(prefix string) func(h.Object) bool {
	return func(xr h.Object) bool { return strings.HasPrefix(xr.Name(), prefix) && xr.Is(h.Ready) }
}

// figures maps units to what one run of a workload measured.
type figures map[string]float64

// run reports each figure's median over the benchmark's iterations. It hides
// ns/op, which would include the setting up and the waiting for quiet.
func (w *bench) run(workload func(prefix string) figures) {
	samples := map[string][]float64{}
	for i := 0; w.b.Loop(); i++ {
		for unit, v := range workload(fmt.Sprintf("run%d-", i)) {
			samples[unit] = append(samples[unit], v)
		}
	}
	w.b.ReportMetric(0, "ns/op")
	for unit, s := range samples {
		slices.Sort(s)
		w.b.ReportMetric(s[len(s)/2], unit)
	}
}

func ms(d time.Duration) float64 { return d.Seconds() * 1000 }

func (w *bench) cpuSeconds() float64 { return w.Metrics().Sum("process_cpu_seconds_total") }

func (w *bench) residentMiB() float64 {
	return w.Metrics().Sum("process_resident_memory_bytes") / (1 << 20)
}

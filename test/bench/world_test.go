package bench

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

// A bench is one run of a workload, on a control plane of its own.
type bench struct {
	*h.Env
	b    *testing.B
	side string

	xrs, widgets h.Kind
	fn           *h.Function
	main         string
}

func newBench(b *testing.B, s side) *bench {
	b.Helper()
	suite := &h.Suite{Direct: true, NoWebhooks: true, Throwaway: true, Binary: s.binary, Rules: s.rules}
	if s.crds != "" {
		suite.Environ = []string{"CRDS_PATH=" + s.crds}
	}
	b.Cleanup(func() {
		if err := suite.Stop(); err != nil {
			b.Error(err)
		}
	})
	return &bench{Env: suite.Alone(b), b: b, side: s.name}
}

// define adds an XR kind, and a Composition that composes spec.count Widgets.
func (w *bench) define() {
	w.b.Helper()
	w.widgets, w.xrs = w.Own("Widget", h.Namespaced).Install(), w.XRD("App", h.Namespaced)
	w.fn = w.Function("fn", w.compose)
	w.main = w.Composition("main", w.xrs, w.fn.Step("render"))
	time.Sleep(newKindDelay)
}

// The API server slows creates in a kind that is less than five seconds old.
const newKindDelay = 6 * time.Second

func (w *bench) compose(c *h.Call) {
	for i := range c.XR.Int("spec.count") {
		c.Compose(fmt.Sprint("w", i), w.widgets, "spec: {value: %s}", cmp.Or(c.XR.Str("spec.value"), "right"))
	}
}

func (w *bench) widgetsOf(xr string) h.Kind {
	return w.widgets.Labelled("crossplane.io/composite=" + xr)
}

func spec(composition string, count int) string {
	return fmt.Sprintf("spec: {count: %d, crossplane: {compositionRef: {name: %s}}}", count, composition)
}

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

func oneIf(b bool) float64 {
	if b {
		return 1
	}
	return 0
}

func readyWithPrefix(prefix string) func(h.Object) bool {
	return func(xr h.Object) bool { return strings.HasPrefix(xr.Name(), prefix) && xr.Is(h.Ready) }
}

// figures maps units to what one run of a workload measured.
type figures map[string]float64

func (w *bench) report(workload string, fs figures) {
	for unit, v := range fs {
		if math.IsNaN(v) {
			continue
		}
		measured.add(figure{workload, unit}, w.side, v)
		w.Must(save(os.Getenv("SAMPLES"), figure{workload, unit}, w.side, v))
		w.b.ReportMetric(v, workload+"-"+unit)
	}
}

// repeat reports the medians of several tries of something that takes milliseconds.
func (w *bench) repeat(workload string, try func(i int) figures) {
	tries := map[string][]float64{}
	for i := range 5 {
		for unit, v := range try(i) {
			tries[unit] = append(tries[unit], v)
		}
	}
	medians := figures{}
	for unit, all := range tries {
		medians[unit] = median(all)
	}
	w.report(workload, medians)
}

func median(all []float64) float64 {
	s := slices.Sorted(slices.Values(all))
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}

func (w *bench) cpuSeconds() float64 { return w.Metrics().Sum("process_cpu_seconds_total") }

func (w *bench) residentMiB() float64 {
	return w.Metrics().Sum("process_resident_memory_bytes") / (1 << 20)
}

// peakMiB is the most that was ever resident. It is NaN on systems but Linux.
func (w *bench) peakMiB() float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", w.Core().PID()))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kib float64
	if _, err := fmt.Sscan(rest, &kib); err != nil {
		return math.NaN()
	}
	return kib / (1 << 10)
}

// profile saves one of core's profiles in the directory $PROFILES, if that is
// set. The function that it returns waits until that is done.
func (w *bench) profile(file, name string) (wait func()) {
	dir := os.Getenv("PROFILES")
	if dir == "" {
		return func() {}
	}
	var saving sync.WaitGroup
	saving.Go(func() {
		data, err := w.Profile(name)
		if err == nil {
			err = os.WriteFile(filepath.Join(dir, w.side+"-"+file+".pprof"), data, 0o600)
		}
		if err != nil {
			w.b.Error(err)
		}
	})
	return saving.Wait
}

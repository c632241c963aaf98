package bench

import (
	"flag"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

var createXRs = flag.Int("xrs", 200, "number of XRs in BenchmarkCreate")

func BenchmarkCreate(b *testing.B) {
	w, n := setUp(b), *createXRs
	w.widgets.As("provider").Provide(h.MarkReady)
	w.run(func(prefix string) figures {
		ready := w.arrival(w.xrs, n, readyWithPrefix(prefix))
		m, cpu, start := w.Meter(), w.cpuSeconds(), time.Now()
		w.xrs.CreateMany(prefix+"app", n, "%s", spec(w.main, 5))
		took := ready().Sub(start)
		// Work that trails the last Ready is part of the cost.
		time.Sleep(h.Quiet)
		return figures{
			"s":         took.Seconds(),
			"cpu-s":     w.cpuSeconds() - cpu,
			"rss-MiB":   w.residentMiB(),
			"writes/XR": float64(len(m.Writes())) / float64(n),
			"calls/XR":  float64(m.Calls()) / float64(n),
		}
	})
}

// repair times how long one of an XR's 20 resources stays harmed.
func repair(b *testing.B, harm func(widgets h.Kind, name string)) {
	b.Helper()
	w := setUp(b)
	w.widgets.As("provider").Provide(h.MarkReady)
	w.run(func(prefix string) figures {
		// A new XR each time, as harming one repeatedly would be a fight.
		w.xrs.Create(prefix+"app", "%s", spec(w.main, 20))
		name := w.xrs.Await(prefix+"app", h.Ready).Str("spec.crossplane.resourceRefs[7].name")
		m, old := w.Settle(), w.widgets.Get(name)
		repaired := w.arrival(w.widgets, 1, func(o h.Object) bool {
			changed := o.UID() != old.UID() || o.Int("metadata.generation") > old.Int("metadata.generation")
			return o.Name() == name && changed && o.Str("spec.value") == "right"
		})
		start := time.Now()
		harm(w.widgets, name)
		took := repaired().Sub(start)
		w.Settle()
		return figures{"ms": ms(took), "writes": float64(len(m.Writes()))}
	})
}

func BenchmarkDrift(b *testing.B) {
	repair(b, func(widgets h.Kind, name string) { widgets.Patch(name, "spec: {value: wrong}") })
}

func BenchmarkDelete(b *testing.B) {
	repair(b, h.Kind.Delete)
}

func BenchmarkWide(b *testing.B) {
	const n = 60
	w := setUp(b)
	w.run(func(prefix string) figures {
		m := w.Meter()
		w.xrs.Create(prefix+"app", "%s", spec(w.main, n))
		refs := w.xrs.Await(prefix+"app", h.Synced).List("spec.crossplane.resourceRefs")
		ready := w.arrival(w.xrs, 1, readyWithPrefix(prefix))
		var last time.Time
		for _, patch := range []string{"status: {phase: Creating}", "status: {phase: Configuring}", h.ReadyPatch} {
			for _, ref := range refs {
				time.Sleep(30 * time.Millisecond)
				last = time.Now()
				w.widgets.As("provider").Patch(ref.Str("name"), "%s", patch)
			}
		}
		took := ready().Sub(last)
		w.Settle()
		return figures{"ms": ms(took), "writes": float64(len(m.Writes()))}
	})
}

func BenchmarkStarve(b *testing.B) {
	w := setUp(b)
	hung := w.Function("hung", func(c *h.Call) { <-c.Done })
	w.xrs.CreateMany("stuck", 300, "%s", spec(w.Composition("stuck", w.xrs, hung.Step("wait")), 0))
	w.Settle()
	w.run(func(prefix string) figures {
		composed := w.arrival(w.xrs, 1, func(xr h.Object) bool { return xr.Name() == prefix+"app" && xr.Is(h.Synced) })
		start := time.Now()
		w.xrs.Create(prefix+"app", "%s", spec(w.main, 5))
		return figures{"ms": ms(composed().Sub(start))}
	})
}

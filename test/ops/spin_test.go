package ops

import (
	"fmt"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

var responsive = h.Cond("Responsive", "True", "WatchCircuitClosed")

func damped(texts ...string) h.Check {
	return h.Cond("Responsive", "False", append(texts, "WatchCircuitOpen")...)
}

func (w world) neverDamped() {
	w.T.Helper()
	w.Settle()
	w.watches.Expect(w.ID, responsive)
	if events := w.EventsWith(w.ID, "SpinDetected"); len(events) > 0 {
		w.T.Errorf("core saw spin: %s", events[0].Str("message"))
	}
}

func (w world) policies() h.Kind {
	return w.Kind("apiextensions.crossplane.io/v1alpha1", "DampingPolicy").In("")
}

func (w world) policy(fields string) {
	w.T.Helper()
	w.policies().Temporary(w.ID, `spec: {match: "xr.kind == 'WatchOperation' && xr.name == '%s' && resource.kind == 'Widget'", %s}`, w.ID, fields)
	w.policies().Await(w.ID, h.Ready)
}

func TestUnstableOutputIsDampedUntilItIsFixed(t *testing.T) {
	w := parallel(t)
	stable := func(c *h.Call) { w.put(c, watched(c).Name(), "other: saw-%s", watched(c).Str("spec.value")) }
	fn := w.function("fn", func(c *h.Call) {
		if stable(c); watched(c).Name() == "a" {
			w.put(c, "a", "other: saw-%s, size: %d", watched(c).Str("spec.value"), c.N)
		}
	})
	w.widgets.Create("a", "spec: {value: one}")
	w.watch(fn)
	w.watches.Await(w.ID, damped("UnstableOutput on spec.size", "Widget/"+w.ID+"/a", `Policy "built-in" applies Backoff`))
	if n := calls(fn); n < 32 || n > 34 {
		t.Errorf("it was damped after %d runs, want 32", n)
	}
	metrics, labels := w.Metrics(), []string{"xr_kind", w.watches.GroupKind(), "cause", "UnstableOutput"}
	for _, name := range []string{"stillplane_spin_active", "stillplane_spin_episodes_total", "stillplane_held_writes_total"} {
		if metrics.Sum(name, labels...) < 1 {
			t.Errorf("%s does not count it", name)
		}
	}

	fn.Set(stable)
	w.watches.Await(w.ID, responsive)
	w.AwaitEvent(w.ID, "Normal SpinEnded")
	w.Settle()
	for _, reason := range []string{"Warning SpinDetected", "Normal SpinEnded"} {
		if events := w.EventsWith(w.ID, reason); len(events) != 1 || events[0].Int("count") != 1 {
			t.Errorf("want one event %s, got %v", reason, events)
		}
	}
}

func TestAHeldLoopDelaysNoEditAndNoOtherObject(t *testing.T) {
	w := parallel(t)
	w.policy("delay: duration('1h')")
	fn := w.function("fn", func(c *h.Call) {
		o, size := watched(c), 0
		if o.Name() == "a" {
			size = 1 - o.Int("spec.size")
		}
		w.put(c, o.Name(), "other: saw-%s, size: %d", o.Str("spec.value"), size)
	})
	w.widgets.Create("a", "spec: {value: one}")
	w.watch(fn)
	w.watches.Await(w.ID, damped("Oscillation on spec.size", w.ID+`" applies Backoff`))
	w.Settle()
	before := calls(fn)

	w.widgets.Patch("a", "spec: {value: two}")
	w.widgets.Await("a", h.Has("spec.other", "saw-two"))
	w.widgets.Create("b", "spec: {value: new}")
	w.widgets.Await("b", h.Has("spec.other", "saw-new"))
	w.settledAt(fn, before+3)

	w.policies().Patch(w.ID, "spec: {action: Observe, when: 'true'}")
	w.awaitCalls(fn, before+10)
	w.watches.Await(w.ID, damped("applies Observe"))
}

func TestAFightIsDamped(t *testing.T) {
	w := parallel(t)
	w.widgets.Create("a", "spec: {value: theirs}")
	w.widgets.As("rival").Provide(func(o h.Object) string {
		if o.Str("spec.value") == "theirs" {
			return ""
		}
		return "spec: {value: theirs}"
	})
	w.watch(w.function("fn", func(c *h.Call) { w.put(c, "a", "value: ours") }))
	w.watches.Await(w.ID, damped("Fight on spec.value", `field manager "rival"`))
}

func TestALoopOfTwoWatchOperationsIsDamped(t *testing.T) {
	w := parallel(t)
	w.widgets.Create("a", "spec: {size: 0}")
	w.watch(w.function("there", func(c *h.Call) {
		c.Compose("m", w.ConfigMaps(), "{metadata: {name: m, namespace: %s}, data: {size: '%d'}}", w.ID, watched(c).Int("spec.size"))
	}))
	w.watchKind(w.Name("back"), w.ConfigMaps(), "namespace: "+w.ID, w.function("back", func(c *h.Call) {
		if watched(c).Name() == "m" {
			w.put(c, "a", "size: %d", map[string]int{"0": 1}[watched(c).Str("data.size")])
		}
	}))
	w.Eventually(func() error {
		if w.watches.Get(w.Name("back")).Is(damped("Oscillation")) {
			return nil
		}
		return w.watches.Get(w.ID).Check(damped("Oscillation"))
	})
}

func TestCreatingWithoutEndIsDamped(t *testing.T) {
	w := parallel(t)
	w.policy(`when: "spin.changes >= 5"`)
	w.widgets.Create("w0", "spec: {size: 0}")
	w.watch(w.function("fn", func(c *h.Call) {
		next := watched(c).Int("spec.size") + 1
		w.put(c, fmt.Sprint("w", next), "size: %d", next)
	}))
	w.watches.Await(w.ID, damped("Runaway on (resource count)"))
}

func TestConvergingIsNeverSlowed(t *testing.T) {
	w := parallel(t)
	const steps = 12
	w.widgets.Create("a", "spec: {size: 0}")
	fn := w.function("fn", func(c *h.Call) { w.put(c, "a", "size: %d", min(watched(c).Int("spec.size")+1, steps)) })
	w.watch(fn)
	w.settledAt(fn, steps+1)
	w.widgets.Expect("a", h.Has("spec.size", steps), h.Has("metadata.generation", steps+1))
	w.neverDamped()
}

func TestFollowingEditsIsNeverSlowed(t *testing.T) {
	w := parallel(t)
	w.widgets.Create("source", "spec: {value: none}")
	w.watch(w.function("fn", func(c *h.Call) {
		o := watched(c)
		if w.put(c, o.Name(), "other: %s", o.Str("spec.value")); o.Name() == "source" {
			w.put(c, "copy", "value: %s", o.Str("spec.value"))
		}
	}))
	for i := range 10 {
		value := []string{"left", "right"}[i%2]
		w.widgets.Patch("source", "spec: {value: %s}", value)
		w.widgets.Await("copy", h.Has("spec.other", value))
	}
	w.neverDamped()
}

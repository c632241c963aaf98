package e2e

import (
	"fmt"
	"sync/atomic"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

// awaitPair waits until a Composition's controller has so many XRs, and watches
// exactly these of the composed kinds.
func (w world) awaitPair(composition string, xrs int, kinds ...h.Kind) {
	w.T.Helper()
	var want []string
	for _, k := range kinds {
		want = append(want, k.GroupKind())
	}
	w.Eventually(func() error {
		m := w.Metrics()
		pair := []string{"xr_kind", w.xrs.GroupKind(), "composition", composition}
		if err := same("XRs of "+composition, m.Sum("stillplane_pair_xrs", pair...), xrs); err != nil {
			return err
		}
		return same("watches of "+composition, m.Values("stillplane_pair_watches", "kind", pair...), sorted(want))
	})
}

// awaitWatches waits until the API server serves core n watches of each kind.
func (w world) awaitWatches(n int, kinds ...h.Kind) {
	w.T.Helper()
	for _, k := range kinds {
		w.Eventually(func() error { return same("open watches of "+k.Plural, len(w.Watches().To(k)), n) })
	}
}

func TestEachCompositionHasItsOwnController(t *testing.T) {
	w := parallel(t)
	gadgets := w.Own("Gadget", h.Namespaced).Install()
	ofWidgets := w.Composition("widgets", w.xrs, w.Function("widgets", w.one).Step("render"))
	ofGadgets := w.Composition("gadgets", w.xrs, w.Function("gadgets", func(c *h.Call) {
		c.Put("g", gadgets, "spec: {value: gadget}")
	}).Step("render"))
	w.awaitWatches(0, w.widgets)

	w.start("a", "spec: {%s}", using(ofWidgets))
	w.start("b", "spec: {%s}", using(ofGadgets))
	w.awaitPair(ofWidgets, 1, w.widgets)
	w.awaitPair(ofGadgets, 1, gadgets)
	w.awaitWatches(1, w.widgets)
	w.awaitWatches(1, gadgets)

	w.xrs.Patch("a", "spec: {%s}", using(ofGadgets))
	w.xrs.Await("a", h.Synced, h.Len("spec.crossplane.resourceRefs", 1), h.Has("spec.crossplane.resourceRefs[0].name", "a-g"))
	w.widgets.AwaitAll(0)
	w.awaitPair(ofGadgets, 2, gadgets)
	w.awaitPair(ofWidgets, 0)
	w.awaitWatches(0, w.widgets)
	w.awaitWatches(1, gadgets)

	gadgets.Patch("a-g", "spec: {value: drifted}")
	gadgets.Await("a-g", value("gadget"))

	w.xrs.Delete("a")
	w.awaitPair(ofGadgets, 1, gadgets)
	w.xrs.Delete("b")
	w.awaitPair(ofGadgets, 0)
	w.awaitWatches(0, gadgets)
}

func TestPairsShareAWatchUntilItsLastUserGoes(t *testing.T) {
	w := parallel(t)
	fn := w.Function("fn", w.many)
	first, second := w.Composition("first", w.xrs, fn.Step("render")), w.Composition("second", w.xrs, fn.Step("render"))
	w.start("a", "spec: {count: 1, %s}", using(first))
	w.start("b", "spec: {count: 1, value: right, %s}", using(second))
	w.awaitPair(first, 1, w.widgets)
	w.awaitPair(second, 1, w.widgets)
	w.awaitWatches(1, w.widgets)

	w.xrs.Patch("a", "spec: {count: 0}")
	w.awaitPair(first, 1)
	w.widgets.Patch("b-w0", "spec: {value: drifted}")
	w.widgets.Await("b-w0", value("right"))

	w.xrs.Patch("b", "spec: {count: 0}")
	w.awaitPair(second, 1)
	w.awaitWatches(0, w.widgets)

	w.xrs.Patch("b", "spec: {count: 2}")
	w.xrs.Await("b", h.Synced)
	w.widgets.Patch("b-w1", "spec: {value: drifted}")
	w.widgets.Await("b-w1", value("right"))
}

func TestMovingAnXRCancelsItsPass(t *testing.T) {
	w := parallel(t)
	var cancelled atomic.Bool
	hung := w.Function("hung", func(c *h.Call) {
		<-c.Done
		cancelled.Store(true)
	})
	stuck := w.Composition("stuck", w.xrs, hung.Step("wait"))
	w.pipeline(w.one)
	w.xrs.Create("app", "spec: {%s}", using(stuck))
	hung.AwaitCalls("app", 1)

	w.xrs.Patch("app", "spec: {%s}", using(w.Name("main")))
	w.xrs.Await("app", h.Synced, h.Ready)
	w.Eventually(func() error { return same("the call was cancelled", cancelled.Load(), true) })
}

func TestNewXRIsServedAmongBusyAndFailingOnes(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(func(c *h.Call) {
		switch c.XR.Str("spec.value") {
		case "busy":
			<-c.Done
		case "failing":
			c.Fatal("out of order")
		default:
			w.managed(c)
		}
	})
	for _, trouble := range []string{"busy", "failing"} {
		w.xrs.CreateMany(trouble, 20, "spec: {value: %s}", trouble)
		for i := range 20 {
			fn.AwaitCalls(fmt.Sprint(trouble, "-", i), 1)
		}
	}

	w.xrs.Create("new", "spec: {count: 1}")
	w.xrs.Await("new", h.Synced, h.Cond("Ready", "False"))
	w.widgets.Patch(w.widgets.AwaitAll(1)[0].Name(), h.ReadyPatch)
	w.xrs.Await("new", h.Ready)
	w.Must(same("calls for an XR that is still waiting", fn.Calls()["busy-0"], 1))
}

func TestStoppedPairsLeaveNothingBehind(t *testing.T) {
	const rounds, width = 5, 40
	w := alone(t)
	fn := w.Function("fn", w.one)

	cycle := func(round, width int) {
		kinds := make([]h.Kind, width)
		for i := range kinds {
			kinds[i] = w.SubmitXRD(fmt.Sprintf("Churn%dn%d", round, i), h.Namespaced, h.XRSchema)
			w.SubmitComposition(kinds[i].Plural, kinds[i], fn.Step("render"))
		}
		// The API server holds each create in a new kind for two seconds.
		created := make(chan error, width)
		for _, k := range kinds {
			w.XRDs().Await(k.CRDName(), h.Cond("Established", "True"))
			go func() { created <- k.TryCreate(k.Plural, "spec: {}") }()
		}
		for range kinds {
			w.Must(<-created)
		}
		for _, k := range kinds {
			k.Await(k.Plural, h.Ready)
			w.XRDs().Delete(k.CRDName())
			w.Compositions().Delete(w.Name(k.Plural))
		}
		for _, k := range kinds {
			w.XRDs().AwaitGone(k.CRDName())
		}
	}

	// What core starts on first use, and keeps, belongs to the baseline.
	cycle(0, 2)
	w.Settle()
	heap, watches, before := w.HeapMiB(), len(w.Watches()), w.Metrics()

	for round := range rounds {
		cycle(1+round, width)
	}
	w.Eventually(func() error {
		after := w.Metrics()
		if series := append(after.Mentioning("churn"), after.Mentioning("Churn")...); len(series) > 0 {
			return fmt.Errorf("%d metric series outlive their kinds, such as %s", len(series), series[0])
		}
		if got, was := after.Sum("go_goroutines"), before.Sum("go_goroutines"); got > was+20 {
			return fmt.Errorf("goroutines went from %v to %v", was, got)
		}
		if got, was := after.Sum("stillplane_informers"), before.Sum("stillplane_informers"); got > was {
			return fmt.Errorf("informers went from %v to %v", was, got)
		}
		if got := len(w.Watches()); got > watches {
			return fmt.Errorf("open watches went from %d to %d:%s", watches, got, w.Watches())
		}
		if got := w.HeapMiB(); got > heap+8 {
			return fmt.Errorf("the heap went from %.1f to %.1f MiB", heap, got)
		}
		return nil
	})
}

package e2e

import (
	"fmt"
	"testing"
	"time"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"

	h "github.com/stillplane/stillplane/test/harness"
)

const notReadyPatch = "status: {conditions: [{type: Ready, status: 'False', reason: Unavailable}]}"

func unready(list string) h.Check {
	return func(xr h.Object) error {
		return xr.Condition("Ready").Check(h.Has("status", "False"), h.Has("reason", "Creating"), h.Has("message", "Unready resources: "+list))
	}
}

func TestReadinessFollowsTheResources(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.managed)
	w.xrs.Create("app", "spec: {count: 5}")
	w.xrs.Await("app", h.Synced, unready("w0, w1, w2, and 2 more"), h.Cond("Responsive", "True", "WatchCircuitClosed"))
	names := map[string]string{}
	for _, widget := range w.widgets.AwaitAll(5) {
		names[widget.ResourceName()] = widget.Name()
	}

	for i, left := range []string{"w1, w2, w3, and 1 more", "w2, w3, and w4", "w3, w4", "w4"} {
		w.widgets.Patch(names[fmt.Sprint("w", i)], h.ReadyPatch)
		w.xrs.Await("app", unready(left))
	}
	w.widgets.Patch(names["w4"], h.ReadyPatch)
	w.xrs.Await("app", h.Cond("Ready", "True", "Available"))
	w.widgets.Patch(names["w2"], notReadyPatch)
	w.xrs.Await("app", unready("w2"))
	w.Still()
}

func TestFunctionMayOverrideReadiness(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		w.managed(c)
		c.Rsp.Desired.Composite.Ready = fnv1.Ready(fnv1.Ready_value[c.XR.Str("spec.value")])
	})
	w.start("forced", "spec: {count: 1, value: READY_TRUE}")
	w.start("empty", "spec: {count: 0}")
	w.xrs.Create("held", "spec: {count: 0, value: READY_FALSE}")
	w.xrs.Await("held", h.Synced, h.Cond("Ready", "False", "Creating"))
}

func TestProviderConfigDoesNotHoldBackReadiness(t *testing.T) {
	w := parallel(t)
	configs := w.Own("ProviderConfig", h.Namespaced).Install()
	w.pipeline(func(c *h.Call) {
		w.managed(c)
		c.Compose("config", configs, "spec: {}")
	})
	w.widgets.As("provider").Provide(h.MarkReady)
	w.start("app", "spec: {count: 2}")
	w.Still()
}

func TestResourceThatCannotBeReadyIsNamedOnce(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		w.managed(c)
		c.Compose("settings", w.ConfigMaps(), "data: {a: b}")
	})
	w.widgets.As("provider").Provide(h.MarkReady)
	w.xrs.Create("app", "spec: {count: 2}")
	w.xrs.Await("app", h.Cond("Ready", "False", "settings"))
	w.AwaitEvent("app", "settings")
	for i := range 3 {
		w.xrs.Patch("app", "spec: {value: v%d}", i)
		w.xrs.Await("app", h.Synced)
	}
	w.Still()
	events := w.EventsWith("app", "settings")
	w.Must(same("events about it", len(events), 1))
	w.Must(events[0].Check(h.Has("count", 1)))
}

func TestRestampedStatusCostsNoWrite(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.managed)
	w.xrs.Create("app", "spec: {count: 1}")
	name := w.widgets.AwaitAll(1)[0].Name()
	w.xrs.Await("app", h.Synced)
	m := w.Settle()

	const stamps = 8
	for i := range stamps {
		w.widgets.As("provider").Patch(name, "status: {checkedAt: %d}", i)
		time.Sleep(time.Second)
	}
	w.AtMost(0, m.Writes())
	if m.Calls() > stamps {
		t.Errorf("%d stamps cost %d calls", stamps, m.Calls())
	}
	w.widgets.Patch(name, h.ReadyPatch)
	w.xrs.Await("app", h.Ready)
	w.Still()
}

func TestRepeatedResultCostsAHandfulOfEvents(t *testing.T) {
	const xrs, passes = 10, 1000
	w := parallel(t)
	fn := w.pipeline(func(c *h.Call) {
		w.one(c)
		c.Result(fnv1.Severity_SEVERITY_NORMAL, "all is well")
		c.Result(fnv1.Severity_SEVERITY_WARNING, "this field is deprecated")
	})
	w.xrs.CreateMany("app", xrs, "spec: {}")
	w.xrs.AwaitAll(xrs, h.Synced)
	w.AwaitEvent("app-0", "Warning", "deprecated")
	m := w.Settle()

	// A label is a user's edit, so each earns a pass, but it moves no generation.
	for round := 0; m.Calls() < passes; round++ {
		before := fn.Calls()
		for xr := range before {
			w.xrs.Patch(xr, "metadata: {labels: {round: '%d'}}", round)
		}
		for xr, n := range before {
			fn.AwaitCalls(xr, n+1)
		}
	}
	w.Still()
	w.AtMost(5, m.Writes())
}

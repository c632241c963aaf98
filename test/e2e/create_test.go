package e2e

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

// Both costs are measured on the same XRs, as making them is most of the work.
func TestCreateAndRestartCost(t *testing.T) {
	const xrs, each = 40, 5
	w := alone(t)
	fn := w.pipeline(w.managed)
	w.widgets.As("provider").Provide(h.MarkReady)

	m := w.Settle()
	w.xrs.CreateMany("app", xrs, "spec: {count: %d}", each)
	w.xrs.AwaitAll(xrs, h.Synced, h.Ready, h.Len("spec.crossplane.resourceRefs", each))
	w.widgets.AwaitAll(xrs*each, h.Ready)
	w.Still()
	t.Logf("create: %.1f writes and %.1f calls per XR", float64(len(m.Writes()))/xrs, float64(m.Calls())/xrs)
	w.AtMost(12*xrs, m.Writes())
	if m.Calls() > 5*xrs {
		t.Errorf("create took %d calls for %d XRs, want at most 5 each", m.Calls(), xrs)
	}

	m, calls := w.Meter(), fn.Calls()
	w.RestartCore()
	for xr, n := range calls {
		fn.AwaitCalls(xr, n+1)
	}
	w.Still()
	w.AtMost(0, m.Writes())
}

package e2e

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

// All of a Function's revisions have one address, where the old pods answer for
// a while after an upgrade.
func TestXRsRunAgainOnceAnUpgradedFunctionIsUp(t *testing.T) {
	w := parallel(t)
	says := func(version string) func(*h.Call) {
		return func(c *h.Call) { c.Put("w", w.widgets, "spec: {value: %s}", version) }
	}
	fn := w.pipeline(says("old"))
	report := func(status string) {
		w.FunctionRevisions().Patch(fn.Name, `status: {conditions: [{type: RuntimeHealthy, status: %q, reason: Probed,
		  lastTransitionTime: "2026-01-01T00:00:00Z", observedGeneration: %d}]}`, status, w.FunctionRevisions().Get(fn.Name).Int("metadata.generation"))
	}
	report("True")
	w.start("app", "spec: {}")

	w.FunctionRevisions().Patch(fn.Name, "spec: {image: registry.invalid/test/function:v2, revision: 2}")
	w.Settle()
	fn.Set(says("new"))
	report("True")
	w.widgets.Await("app-w", value("new"))

	m := w.Settle()
	report("False")
	report("True")
	w.Still()
	w.Must(same("calls after a pod's restart", m.Calls(), 0))
}

package e2e

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

const upgrade = "spec: {image: registry.invalid/test/function:v2, revision: 2}"

// version is a function that composes its own name.
func (w world) version(name string) func(*h.Call) {
	return func(c *h.Call) { c.Put("w", w.widgets, "spec: {value: %s}", name) }
}

// All of a Function's revisions have one address, where the old pods answer for
// a while after an upgrade.
func TestXRsRunAgainOnceAnUpgradedFunctionIsUp(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(w.version("old"))
	report := func(status string) {
		w.FunctionRevisions().Patch(fn.Name, `status: {conditions: [{type: RuntimeHealthy, status: %q, reason: Probed,
		  lastTransitionTime: "2026-01-01T00:00:00Z", observedGeneration: %d}]}`, status, w.FunctionRevisions().Get(fn.Name).Int("metadata.generation"))
	}
	report("True")
	w.start("app", "spec: {}")

	w.FunctionRevisions().Patch(fn.Name, upgrade)
	w.Settle()
	fn.Set(w.version("new"))
	report("True")
	w.widgets.Await("app-w", value("new"))

	m := w.Settle()
	report("False")
	report("True")
	w.Still()
	w.Must(same("calls after a pod's restart", m.Calls(), 0))
}

func TestAnAuditDuringAnUpgradeFindsNoFault(t *testing.T) {
	w := alone(t)
	w.RestartCore("--sync-interval=500ms")
	// A later step, whose function stays as it is, must not hide the upgrade.
	fn := w.Function("fn", w.version("old"))
	w.Composition("main", w.xrs, fn.Step("render"), w.Function("steady", func(*h.Call) {}).Step("after"))
	w.start("app", "spec: {}")
	w.FunctionRevisions().Patch(fn.Name, upgrade)
	w.Eventually(func() error {
		return same("packages called", w.Metrics().Values("function_run_function_request_total", "function_package", "function_name", fn.Name),
			[]string{"registry.invalid/test/function:v2"})
	})
	fn.AwaitCalls("app", fn.Calls()["app"]+2)

	fn.Set(w.version("new"))
	w.widgets.Await("app-w", value("new"))
	fn.AwaitCalls("app", fn.Calls()["app"]+2)
	w.Must(same("repairs", w.Metrics().Sum("stillplane_audit_repairs_total"), 0))
	w.Must(same("events about outside state", len(w.EventsWith("app", "crossplane.io/function-ttl")), 0))
}

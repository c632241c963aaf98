package e2e

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func (w world) setPaused(name string, paused bool) {
	w.T.Helper()
	w.xrs.Patch(name, "metadata: {annotations: {crossplane.io/paused: '%t'}}", paused)
	if paused {
		w.xrs.Await(name, h.Cond("Synced", "False", "ReconcilePaused"))
	}
}

func (w world) requestReconcile(name, token string) {
	w.T.Helper()
	w.xrs.Patch(name, "metadata: {annotations: {crossplane.io/reconcile-requested-at: %q}}", token)
}

func TestPauseStopsEverythingUntilLifted(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.one)
	w.start("app", "spec: {value: old}")
	w.setPaused("app", true)
	m := w.Settle()

	w.xrs.Patch("app", "spec: {value: new}")
	w.widgets.Patch("app-w", "spec: {value: drifted}")
	w.Settle()
	w.widgets.Expect("app-w", value("drifted"))
	w.Must(same("calls while paused", m.Calls(), 0))

	w.setPaused("app", false)
	w.widgets.Await("app-w", value("new"))
	w.xrs.Await("app", h.Synced)

	w.setPaused("app", true)
	w.xrs.Delete("app")
	w.Settle()
	w.xrs.Expect("app", h.Has("metadata.finalizers", []string{xrFinalizer}))
	w.setPaused("app", false)
	w.xrs.AwaitGone("app")
}

func TestXRCreatedPausedIsLeftAlone(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(w.one)
	w.xrs.Create("app", "{metadata: {annotations: {crossplane.io/paused: 'true'}}, spec: {}}")
	w.xrs.Await("app", h.Cond("Synced", "False", "ReconcilePaused"), h.Has("metadata.finalizers", nil))
	w.Still()
	w.Must(same("calls while paused", fn.Calls()["app"], 0))
	w.setPaused("app", false)
	w.xrs.Await("app", h.Synced, h.Ready)
}

func TestReconcileRequestRunsThePipeline(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(w.one)
	w.start("app", "spec: {}")
	w.Settle()

	// The answer comes from outside the cluster, so nothing else would find it.
	fn.Set(func(c *h.Call) { c.Put("w", w.widgets, "spec: {value: changed}") })
	w.requestReconcile("app", "first")
	w.widgets.Await("app-w", value("changed"))
	w.AwaitEvent("app", "ReconcileRequestHandled")
	w.Still()
}

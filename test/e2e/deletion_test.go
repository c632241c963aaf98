package e2e

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func TestUndesiredResourcesAreCollected(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.many)
	w.start("app", "spec: {count: 2}")
	kept := w.widgets.Get("app-w0")

	w.xrs.Patch("app", "spec: {count: 1}")
	w.xrs.Await("app", h.Synced, h.Len("spec.crossplane.resourceRefs", 1))
	w.widgets.AwaitGone("app-w1")
	w.Still()
	w.widgets.Expect("app-w0", untouched(kept))

	m := w.Meter()
	w.xrs.Delete("app")
	w.xrs.AwaitGone("app")
	w.widgets.AwaitGone("app-w0")
	w.Still()
	w.Must(same("calls for a deleted XR", m.Calls(), 0))
}

func TestOrphanedResourceIsDroppedButNotDeleted(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.many)
	w.start("app", "spec: {count: 1}")
	w.setPaused("app", true)
	w.widgets.Patch("app-w0", "metadata: {ownerReferences: null}")
	w.xrs.Patch("app", "spec: {count: 0}")
	w.Settle()

	w.setPaused("app", false)
	w.xrs.Await("app", h.Synced, h.Len("spec.crossplane.resourceRefs", 0))
	w.widgets.Expect("app-w0", h.Has("metadata.deletionTimestamp", nil))
}

func TestResourceDesiredAgainWhileTerminatingComesBack(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		if c.XR.Int("spec.count") > 0 {
			c.Put("map", w.ConfigMaps(), "data: {a: b}")
		}
	})
	w.start("app", "spec: {count: 1}")
	w.ConfigMaps().Patch("app-map", "metadata: {finalizers: [example.org/hold]}")
	w.xrs.Patch("app", "spec: {count: 0}")
	old := w.ConfigMaps().Await("app-map", h.Not("metadata.deletionTimestamp", nil))

	w.xrs.Patch("app", "spec: {count: 1}")
	w.Settle()
	w.ConfigMaps().Patch("app-map", "metadata: {finalizers: null}")
	w.ConfigMaps().Await("app-map", h.Not("metadata.uid", old.UID()))
	w.xrs.Await("app", h.Synced)
}

func TestForegroundDeletionWaitsAndRecreatesNothing(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.many)
	w.start("app", "spec: {count: 3}")
	w.widgets.Patch("app-w0", "metadata: {finalizers: [example.org/hold]}")
	w.awaitCollector(w.widgets)
	m := w.Settle()

	w.xrs.DeleteForeground("app")
	w.widgets.AwaitGone("app-w1")
	w.widgets.AwaitGone("app-w2")
	w.Still()
	w.xrs.Expect("app", h.Cond("Ready", "False", "Deleting"))

	w.widgets.Patch("app-w0", "metadata: {finalizers: null}")
	w.xrs.AwaitGone("app")
	w.Still()
	w.AtMost(0, m.Writes().To(w.widgets))
}

// awaitCollector waits until Kubernetes' garbage collector watches a kind.
func (w world) awaitCollector(k h.Kind) {
	w.T.Helper()
	k.Create("probe", "")
	k.DeleteForeground("probe")
	k.AwaitGone("probe")
}

func TestXRDeletedDuringAPassStaysDeleted(t *testing.T) {
	w := parallel(t)
	release := make(chan struct{})
	fn := w.pipeline(func(c *h.Call) {
		select {
		case <-release:
		case <-c.Done:
		}
		w.one(c)
		c.Status("value: late")
	})
	w.xrs.Create("app", "spec: {}")
	fn.AwaitCalls("app", 1)
	m := w.Meter()

	// The pass resumes before core can have heard that its XR is gone.
	w.Proxy().Lag(w.Group, h.Quiet)
	w.xrs.Patch("app", "metadata: {finalizers: null}")
	w.xrs.Delete("app")
	close(release)
	w.Still()
	w.Must(same("XRs", len(w.xrs.List()), 0))
	w.AtMost(0, m.Writes().To(w.widgets))
}

package e2e

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func TestUsageComposedWithAUserGoesStillAndOrdersDeletion(t *testing.T) {
	w := parallel(t)
	usages := w.Kind(protectionAPIs, "Usage")
	w.pipeline(func(c *h.Call) {
		c.Put("db", w.widgets, "metadata: {labels: {role: db}}\nspec: {value: %q}", c.XR.Str("spec.value"))
		c.Put("app", w.widgets, "metadata: {finalizers: [example.org/hold]}")
		c.Compose("usage", usages, `spec: {replayDeletion: true, reason: %q, by: %s,
		  of: {apiVersion: %s, kind: Widget, resourceSelector: {matchControllerRef: true, matchLabels: {role: db}}}}`,
			c.XR.Str("spec.value"), endOf(w.widgets, "a-app"), w.widgets.APIVersion)
	})
	w.start("a", "spec: {value: one}")
	usage := usages.AwaitAll(1, h.Ready, h.Len("metadata.ownerReferences", 2))[0].Name()

	// Applying both again takes away nothing that the Usage controller added.
	w.xrs.Patch("a", "spec: {value: two}")
	w.widgets.Await("a-db", value("two"), inUse)
	usages.Await(usage, h.Has(usageDetails, "two"), h.Len("metadata.ownerReferences", 2), h.Has("spec.of.resourceRef.name", "a-db"))
	w.Still()

	w.xrs.Delete("a")
	usages.Await(usage, h.Len("metadata.ownerReferences", 1))
	w.widgets.Await("a-db", h.Not(attemptedWith, nil), h.Has("metadata.deletionTimestamp", nil))
	w.widgets.Patch("a-app", "metadata: {finalizers: null}")
	usages.AwaitGone(usage)
	w.widgets.AwaitGone("a-db")
}

func TestUsageComposedFromATemplateGoesStill(t *testing.T) {
	w := parallel(t)
	usages := w.Kind(protectionAPIs, "Usage")
	w.widgets.Create("db", "spec: {}")
	w.widgets.Create("app", "spec: {}")
	w.CompositionOf("main", w.xrs, "resources: [%s]", asWritten.resource("usage",
		usages.Base("spec: {of: %s, by: %s}", endOf(w.widgets, "db"), endOf(w.widgets, "app")),
		patches(asWritten.fromXR("spec.value", "spec.reason"))))
	w.start("a", "spec: {value: one}")
	usage := usages.AwaitAll(1, h.Ready, h.Len("metadata.ownerReferences", 2))[0].Name()
	w.Settle()

	// A merge patch replaces lists, so it must carry the Usage controller's owner.
	history := usages.Record()
	w.xrs.Patch("a", "spec: {value: two}")
	usages.Await(usage, h.Has(usageDetails, "two"))
	w.Still()
	for _, o := range history() {
		w.Must(o.Check(h.Len("metadata.ownerReferences", 2)))
	}
}

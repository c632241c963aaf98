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

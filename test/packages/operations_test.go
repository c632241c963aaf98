package packages

import (
	"fmt"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

// Two of core's controllers write its annotations.
func TestAPackagedWatchOperationComesToRest(t *testing.T) {
	w := parallel(t)
	watches := w.Kind("ops.crossplane.io/v1alpha1", "WatchOperation").In("")
	watch := fmt.Sprintf(`{apiVersion: %s, kind: WatchOperation, metadata: {name: %s}, spec: {watch: {apiVersion: v1, kind: ConfigMap, matchLabels: {of: %[2]s}},
  operationTemplate: {spec: {mode: Pipeline, pipeline: [{step: s, functionRef: {name: f}}]}}}}`, watches.APIVersion, w.ID)
	name, _ := w.install(w.configurations, "c", w.Push("c:v1.0.0", w.about("Configuration"), watch))
	handled := h.Not("metadata.annotations[ops.crossplane.io/handled]", nil)
	watches.Await(w.ID, h.Synced, handled)
	w.still()
	watches.Expect(w.ID, handled)

	// With no garbage collector, it would outlast its package.
	w.move(w.configurations, name, w.Push("c:v2.0.0", w.about("Configuration")))
	watches.Delete(w.ID)
}

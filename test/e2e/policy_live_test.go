package e2e

import (
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func TestPolicyChangesApplyLive(t *testing.T) {
	w := parallel(t)
	name := w.policy("tags", "action: Backoff, delay: duration('10m')")
	w.fight()
	w.xrs.Await("app", damped(name))
	w.holds()

	w.policies().Patch(name, "spec: {delay: duration('1s')}")
	w.awaitWrites(3)

	w.policies().Patch(name, "spec: {action: Pause}")
	w.holds()
	w.widgets.Patch("app-contested", "spec: {other: drifted}")
	w.Settle()
	w.widgets.Expect("app-contested", h.Has("spec.other", "drifted"))

	w.policies().Patch(name, "spec: {action: Yield}")
	w.widgets.Await("app-contested", h.Has("spec.other", ""), h.Len("spec.tags", 2))
	w.holds()

	// No delay that a policy can ask for lets this many through in time.
	w.policies().Patch(name, "spec: {action: Observe, delay: duration('10m')}")
	w.awaitWrites(30)
	w.xrs.Expect("app", damped(name))

	w.policies().Patch(name, `spec: {match: "resource.kind == 'Other'"}`)
	w.xrs.Await("app", damped(), func(xr h.Object) error {
		return same("the policy is named", xr.Is(damped(name)), false)
	})
	w.staysSlow()
}

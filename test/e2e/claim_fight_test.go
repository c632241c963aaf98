package e2e

import (
	"fmt"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

// slowOver asserts that a damped fight costs next to nothing.
func (w claimWorld) slowOver(k h.Kind) {
	w.T.Helper()
	m := w.Meter()
	time.Sleep(3 * time.Second)
	w.AtMost(4, m.Writes().To(k))
}

func TestGitOpsToolRevertingAClaimIsNamedAndMakesNoSecondXR(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		field  string
		pinned func(claimWorld) any
	}{
		"RefRemoved": {"resourceRef", func(claimWorld) any { return nil }},
		"RefReplaced": {"resourceRef", func(w claimWorld) any {
			return h.Object{"apiVersion": w.xrs.APIVersion, "kind": w.xrs.Kind, "name": "from-another-cluster"}
		}},
		"Revision": {"compositionRevisionRef", func(claimWorld) any { return h.Object{"name": "pinned"} }},
	} {
		t.Run(name, func(t *testing.T) {
			w := newClaimWorld(suite.Parallel(t))
			w.pipeline(w.one)
			w.claims = w.claims.As("gitops")
			xr := w.claim(w.app, "spec: {value: a}")
			m, pinned := w.Settle(), tc.pinned(w)
			stop := w.claims.Provide(func(claim h.Object) string {
				return when(!claim.Is(h.Has("spec."+tc.field, pinned)), fmt.Sprintf("spec: {%s: %s}", tc.field, h.JSON(pinned)))
			})
			w.claims.Await(w.app, damped("Fight", "spec."+tc.field, "this claim", `"gitops"`), h.Ready)
			w.AwaitEvent(w.app, "Warning", "SpinDetected", "gitops")
			w.slowOver(w.claims)
			w.AtMost(0, m.Writes().To(w.xrs))

			w.claims.Patch(w.app, "spec: {value: b}")
			w.widgets.Await(xr+"-w", value("b"))
			stop()
			w.claims.Await(w.app, responsive, h.Has("spec.resourceRef.name", xr))
			w.xrs.AwaitAll(1)
		})
	}
}

func TestGitOpsToolReapplyingAClaimIsStill(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.pipeline(w.one)
	apply := func(sync int) {
		w.claims.As("gitops").Apply(w.app, "{metadata: {annotations: {gitops.example.org/tracking-id: app, gitops.example.org/sync: '%d'}}, spec: {value: a}}", sync)
	}
	apply(0)
	xr := w.claims.Await(w.app, h.Synced, h.Ready).Str("spec.resourceRef.name")
	m := w.Settle()
	for range 5 {
		apply(0)
	}
	w.Settle()
	w.AtMost(0, m.Requests())

	for sync := range 8 {
		apply(sync % 2)
		w.xrs.Await(xr, h.Has("metadata.annotations[gitops.example.org/sync]", fmt.Sprint(sync%2)))
	}
	w.Still()
	w.AtMost(0, m.Writes().To(w.claims))
}

func TestFightOverAClaimsXRIsDampedButAnEditIsNot(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.pipeline(func(*h.Call) {})
	xr := w.claim(w.app, "spec: {value: ours}")
	w.xrs.As("rival").Provide(func(o h.Object) string { return when(o.Is(value("ours")), "spec: {value: theirs}") })
	w.claims.Await(w.app, damped("Fight", "spec.value", "its XR", `"rival"`))
	w.slowOver(w.xrs)
	w.claims.Patch(w.app, "spec: {ref: edited}")
	w.xrs.Await(xr, h.Has("spec.ref", "edited"))
	w.Must(same("circuit openings", w.Metrics().Sum("circuit_breaker_opens_total", "controller", "claim/"+w.xrs.CRDName()), 1))
}

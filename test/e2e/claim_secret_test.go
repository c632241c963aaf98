package e2e

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	h "github.com/stillplane/stillplane/test/harness"
)

const connectionType = "connection.crossplane.io/v1alpha1"

// withSecret makes a Composition whose XRs pass on the keys of the Secret "source".
func (w claimWorld) withSecret() {
	w.T.Helper()
	w.Secrets().Create("source", "stringData: {password: hunter2, internal: private}")
	fn := w.Function("fn", func(c *h.Call) {
		c.Put("w", w.widgets, "spec: {writeConnectionSecretToRef: {namespace: %s, name: source}}", w.ID)
		c.Rsp.Desired.Composite.ConnectionDetails = c.Req.GetObserved().GetResources()["w"].GetConnectionDetails()
	})
	w.CompositionOf("main", w.xrs, "writeConnectionSecretsToNamespace: %s, pipeline: [%s]", w.ID, fn.Step("render"))
}

func TestRotatedSecretReachesTheClaimsCopy(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t), "connectionSecretKeys: [password]")
	w.withSecret()
	xr := w.claim(w.app, "spec: {writeConnectionSecretToRef: {name: copy}}")
	claim := w.claims.Await(w.app, h.Not("status.connectionDetails.lastPublishedTime", nil))
	w.Secrets().Await("copy", secretHas("password", "hunter2"), secretKeys("password"), h.Has("type", connectionType), controlledBy(claim))
	w.Still()

	w.Secrets().Patch("source", "stringData: {password: hunter3}")
	w.Secrets().Await("copy", secretHas("password", "hunter3"))
	w.Secrets().Patch("copy", "{metadata: {labels: {mine: kept}}, stringData: {password: edited, extra: x}}")
	w.Secrets().Await("copy", secretHas("password", "hunter3"), secretKeys("password"), h.Has("metadata.labels.mine", "kept"))
	w.Secrets().Delete("copy")
	w.Secrets().Await("copy", secretHas("password", "hunter3"))
	w.Still()

	w.Secrets().As("rival").Provide(func(o h.Object) string {
		return when(o.Name() == "copy" && o.Is(secretHas("password", "hunter3")), "stringData: {password: hunter4}")
	})
	w.claims.Await(w.app, damped("Fight", "its connection secret", `"rival"`))
	told := h.JSON([]any{w.claims.Get(w.app), w.xrs.Get(xr), w.Events(w.app), w.Events(xr)}) + w.Core().Log()
	if strings.Contains(told, "hunter") || strings.Contains(told, "aHVudGVy") {
		t.Error("a secret value is in an object, an event or the log")
	}
}

func TestToolThatPrunesConnectionSecretsIsDamped(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.withSecret()
	xr := w.claim(w.app, "spec: {writeConnectionSecretToRef: {name: copy}}")
	prune := func(name string, owner h.Kind, ownerName string) {
		stop := w.Secrets().OnChange(func(o h.Object) {
			if o.Name() == name {
				_ = w.Secrets().TryDelete(name, metav1.DeleteOptions{}) // It may be gone already.
			}
		})
		owner.Await(ownerName, damped("Fight", "keeps deleting it"))
		w.slowOver(w.Secrets())
		stop()
		w.Secrets().Await(name, secretHas("password", "hunter2"))
	}
	prune("copy", w.claims, w.app)
	prune(w.xrs.Get(xr).UID(), w.xrs, xr)
}

func TestClaimNeitherReadsNorOverwritesAnotherSecret(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.withSecret()
	victim := w.xrs.Get(w.claim("victim", "spec: {writeConnectionSecretToRef: {name: copy}}"))
	w.Secrets().Await("copy", secretHas("password", "hunter2"))
	w.Secrets().Create("opaque", "stringData: {mine: kept}")
	w.Secrets().Create("restored", "{type: %s, stringData: {old: gone}}", connectionType)
	for _, name := range []string{"copy", "opaque", "restored"} {
		w.claims.Create(name, "spec: {writeConnectionSecretToRef: {name: %s}}", name)
	}
	w.claims.Await("copy", failing(`Secret "copy" is controlled by App "victim"`), claimWaiting)
	w.claims.Await("opaque", failing("is not a connection secret"), claimWaiting)
	w.Secrets().Await("restored", secretKeys("internal", "password"), controlledBy(w.claims.Get("restored")))

	// The XR is paused so that it stays ready, whatever Secret it names.
	xr := w.claim("thief", "spec: {}")
	w.xrs.Patch(xr, `{metadata: {annotations: {crossplane.io/paused: "true"}}, spec: {writeConnectionSecretToRef: %s}}`, h.JSON(victim.Get("spec.writeConnectionSecretToRef")))
	w.claims.Patch("thief", "spec: {writeConnectionSecretToRef: {name: loot}}")
	w.claims.Await("thief", failing("is not controlled by composite resource"))
	w.Still()
	w.Must(same("the thief's Secret", w.Secrets().Get("loot"), nil))
	w.Secrets().Expect("opaque", secretKeys("mine"))

	w.Secrets().Delete("opaque")
	w.claims.Await("opaque", h.Synced, h.Ready)
}

// A restart costs one read of each Secret, whose bodies are not watched.
func TestSettledClaimsAreStillAcrossARestart(t *testing.T) {
	w := newClaimWorld(suite.Alone(t))
	w.withSecret()
	w.claim(w.app, "spec: {writeConnectionSecretToRef: {name: copy}}")
	w.xrs.Create("static", "spec: {}")
	w.claim("static", "spec: {%s}", w.pointingAt("static"))
	// Crossplane v1.20 leaves conditions that have no observedGeneration.
	w.claim("older", "spec: {}")
	w.Still()
	w.Must(w.Core().Kill())
	conditions := w.claims.Get("older").List("status.conditions")
	for _, c := range conditions {
		delete(c, "observedGeneration")
	}
	w.claims.As("crossplane").Patch("older", "status: {conditions: %s}", h.JSON(conditions))

	m := w.Meter()
	w.RestartCore()
	w.Eventually(func() error {
		return same("claims seen", w.Metrics().Sum("controller_runtime_reconcile_total", "controller", "claim/"+w.xrs.CRDName()) >= 3, true)
	})
	w.Still()
	w.AtMost(0, m.Writes())
	w.AtMost(0, append(m.Requests().To(w.claims), m.Requests().To(w.xrs)...).Verb("get"))
	w.AtMost(1, m.Requests().To(w.Secrets()).Named("copy"))
	w.Secrets().Patch("source", "stringData: {password: hunter3}")
	w.Secrets().Await("copy", secretHas("password", "hunter3"))

	// A new process has only the XR's claimRef to go by.
	w.Must(w.Core().Kill())
	w.claims.Patch("static", "spec: {resourceRef: null}")
	w.RestartCore()
	w.claims.Await("static", h.Has("spec.resourceRef.name", "static"))
	w.xrs.AwaitAll(3)
}

func TestClaimsByMergePatchAndBack(t *testing.T) {
	w := newClaimWorld(suite.Alone(t))
	w.RestartCore("--enable-ssa-claims=false")
	w.pipeline(func(*h.Call) {})
	xr := w.claim(w.app, "spec: {value: a, ref: r}")
	w.claims.Patch(w.app, "spec: {value: b, ref: null}")
	w.xrs.Patch(xr, "spec: {count: 2}")
	w.xrs.Await(xr, value("b"), h.Has("spec.ref", "r"))
	w.claims.Await(w.app, h.Has("spec.count", 2), h.Has("spec.ref", "r"))
	w.Still()

	w.RestartCore()
	w.xrs.Await(xr, func(o h.Object) error {
		return same("applied for the claim", strings.Contains(h.JSON(o.Get("metadata.managedFields")), "apiextensions.crossplane.io/claim"), true)
	})
	w.claims.Patch(w.app, "spec: {ref: null}")
	w.xrs.Await(xr, value("b"), h.Has("spec.ref", nil))
	w.Still()
}

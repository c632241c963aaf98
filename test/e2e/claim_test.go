package e2e

import (
	"errors"
	"fmt"
	"testing"
	"time"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"

	h "github.com/stillplane/stillplane/test/harness"
)

const claimFinalizer = "finalizer.apiextensions.crossplane.io"

// anySchema makes a kind that stores whatever it is given.
const anySchema = `{name: v1, served: true, storage: true, subresources: {status: {}},
  schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}`

// A claimWorld is a world as Crossplane v1 had it: the claim App, its XR kind
// XApp, and cluster-scoped Widgets.
type claimWorld struct {
	world
	claims h.Kind
	// app is a name for a claim, by which its XR's events count as this test's.
	app string
}

func newClaimWorld(e *h.Env, xrdFields ...string) claimWorld {
	e.T.Helper()
	return newClaimWorldOf(e, h.XRSchema, xrdFields...)
}

func newClaimWorldOf(e *h.Env, schema string, xrdFields ...string) claimWorld {
	e.T.Helper()
	w := claimWorld{world: world{Env: e, widgets: e.Own("Widget", h.Cluster).InstallWith("versions: [" + anySchema + "]")}, app: e.Name("app")}
	w.xrs, w.claims = e.ClaimXRD("XApp", "App", schema, xrdFields...)
	return w
}

// claim creates a claim, waits until it is ready, and returns its XR's name.
func (w claimWorld) claim(name, format string, args ...any) string {
	w.T.Helper()
	w.claims.Create(name, format, args...)
	return w.claims.Await(name, h.Synced, h.Ready).Str("spec.resourceRef.name")
}

// pointingAt is the field of a claim's spec that names its XR.
func (w claimWorld) pointingAt(xr string) string {
	return fmt.Sprintf("resourceRef: {apiVersion: %s, kind: %s, name: %s}", w.xrs.APIVersion, w.xrs.Kind, xr)
}

var claimWaiting = h.Cond("Ready", "False", "Waiting")

func TestClaimAndXRFollowEachOther(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.pipeline(func(c *h.Call) {
		c.Compose("w", w.widgets, "spec: {value: %q}", c.XR.Str("spec.value"))
		c.Status("value: %q", c.Observed("w").Str("status.id"))
	})
	m := w.Meter()
	w.claims.Create(w.app, `{metadata: {labels: {team: red, app.kubernetes.io/name: x}, annotations: {note: hi, crossplane.io/damping: "[]"}},
	  spec: {value: a, ref: r, compositeDeletePolicy: Background}}`)
	claim := w.claims.Await(w.app, h.Synced, claimWaiting, h.Has("metadata.finalizers", []string{claimFinalizer}),
		h.Has("spec.compositionRef.name", w.Name("main")), h.Has("spec.compositionRevisionRef.name", w.AwaitRevision(w.Name("main"), 1).Name()))
	xr := claim.Str("spec.resourceRef.name")
	w.xrs.Expect(xr, value("a"), h.Has("metadata.ownerReferences", nil), h.Has("metadata.annotations", h.Object{"note": "hi"}),
		h.Has("spec.claimRef", h.Object{"apiVersion": w.claims.APIVersion, "kind": "App", "namespace": w.ID, "name": w.app}),
		h.Has("metadata.labels", h.Object{"team": "red", "crossplane.io/claim-name": w.app, "crossplane.io/claim-namespace": w.ID, "crossplane.io/composite": xr}))

	widget := w.widgets.AwaitAll(1, value("a"), h.Has("metadata.labels[crossplane.io/claim-name]", w.app))[0].Name()
	w.widgets.As("provider").Patch(widget, "status: {id: i-1, conditions: [{type: Ready, status: 'True', reason: Available}]}")
	w.claims.Await(w.app, h.Ready, statusValue("i-1"), h.Len("status.conditions", 2))
	w.Still()
	t.Logf("%d writes to the claim and %d to the XR", len(m.Writes().To(w.claims)), len(m.Writes().To(w.xrs)))
	w.Must(same("bind events", len(w.EventsWith(w.app, "Successfully bound composite resource")), 1))
	w.Must(same("warnings", len(w.EventsWith(w.app, "Warning")), 0))

	w.claims.Patch(w.app, "{metadata: {labels: {team: null}, annotations: {note: null, crossplane.io/reconcile-requested-at: now}}, spec: {value: b, ref: null}}")
	w.xrs.Await(xr, value("b"), h.Has("spec.ref", nil), h.Has("metadata.labels.team", nil), h.Has("metadata.annotations.note", nil),
		h.Has("status.lastHandledReconcileAt", "now"))
	w.xrs.Patch(xr, "{metadata: {annotations: {crossplane.io/external-name: theirs}}, spec: {value: drifted}}")
	w.claims.Await(w.app, h.Synced, h.Has("metadata.annotations[crossplane.io/external-name]", "theirs"))
	w.xrs.Await(xr, value("b"))
	w.Still()
}

func TestClaimPinsARevisionFromTheStart(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	fn := w.Function("fn", w.fromInput)
	main := w.Composition("main", w.xrs, fn.Step("render", h.Input("value: old")))
	w.Compositions().Patch(main, "spec: {pipeline: [%s]}", fn.Step("render", h.Input("value: new")))
	first, second := w.AwaitRevision(main, 1).Name(), w.AwaitRevision(main, 2).Name()
	seen := w.widgets.Record()

	xr := w.claim(w.app, "spec: {compositionUpdatePolicy: Manual, compositionRevisionRef: {name: %s}}", first)
	w.Still()
	w.Must(same("composed values", field(seen(), "spec.value"), []string{"old"}))

	w.claims.Patch(w.app, "spec: {compositionUpdatePolicy: Automatic}")
	w.claims.Await(w.app, h.Has("spec.compositionRevisionRef.name", second))
	w.widgets.Await(xr+"-w", value("new"))
	w.claims.Patch(w.app, "spec: {compositionUpdatePolicy: Manual, compositionRevisionRef: {name: %s}}", first)
	w.widgets.Await(xr+"-w", value("old"))

	enforced := w.Composition("enforced", w.xrs, fn.Step("render", h.Input("value: enforced")))
	w.claims.Patch(w.app, "spec: {compositionUpdatePolicy: null}")
	w.XRDs().Patch(w.xrs.CRDName(), "spec: {enforcedCompositionRef: {name: %s}}", enforced)
	w.claims.Await(w.app, h.Has("spec.compositionRef.name", enforced))
	w.widgets.Await(xr+"-w", value("enforced"))
	w.Still()
}

func TestFunctionSpeaksToTheClaim(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.pipeline(func(c *h.Call) {
		c.Condition("Database", fnv1.Status_STATUS_CONDITION_TRUE, "Reachable", "at "+c.XR.Str("spec.value"))
		c.Condition("Internal", fnv1.Status_STATUS_CONDITION_TRUE, "Fine", "")
		c.Result(fnv1.Severity_SEVERITY_NORMAL, "for both")
		c.Result(fnv1.Severity_SEVERITY_NORMAL, "for the XR")
		c.Rsp.GetConditions()[0].Target = fnv1.Target_TARGET_COMPOSITE_AND_CLAIM.Enum()
		c.Rsp.GetResults()[0].Target = fnv1.Target_TARGET_COMPOSITE_AND_CLAIM.Enum()
	})
	w.claim(w.app, "spec: {value: a}")
	w.claims.Patch(w.app, "spec: {value: b}")
	w.claims.Await(w.app, h.Cond("Database", "True", "at b"), h.Len("status.conditions", 3), h.Has("status.claimConditionTypes", nil))
	w.AwaitEvent(w.app, "for both")
	w.Still()
	w.Must(same("events meant for the XR", len(w.EventsWith(w.app, "for the XR")), 0))
}

func TestClaimNeverGetsAnotherClaimsXR(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.pipeline(func(c *h.Call) {
		if c.XR.Str("spec.value") == "root" {
			c.Put("nested", w.xrs, "spec: {value: nested}")
		}
	})
	xr := w.claim(w.app, "spec: {value: root}")
	w.xrs.Await(xr+"-nested", h.Ready)
	w.Namespace(w.Name("other"))
	others := w.claims.In(w.Name("other"))
	m := w.Settle()

	others.Create(w.app, "spec: {value: stolen, %s}", w.pointingAt(xr))
	others.Create("nested", "spec: {value: stolen, %s}", w.pointingAt(xr+"-nested"))
	others.Await(w.app, failing("refusing to operate", xr, "bound to claim"))
	others.Await("nested", failing("refusing to operate", "composed by"))
	w.Still()
	others.Delete(w.app)
	others.AwaitGone(w.app)
	w.Still()
	w.AtMost(0, m.Writes().To(w.xrs))
}

func TestOfClaimsThatReachForOneXROnlyOneGetsIt(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.pipeline(func(*h.Call) {})
	w.xrs.Create("existing", "spec: {value: unclaimed}")
	w.xrs.Await("existing", h.Ready)
	seen := w.xrs.Record()
	w.Proxy().Lag(w.Group+"/v1/"+w.xrs.Plural, 500*time.Millisecond)
	for _, xr := range []string{"existing", "absent"} {
		w.claims.CreateMany(xr, 6, "spec: {%s}", w.pointingAt(xr))
	}

	w.claims.AwaitAll(12, func(claim h.Object) error {
		if w.xrs.Get(claim.Str("spec.resourceRef.name")).Str("spec.claimRef.name") == claim.Name() {
			return claim.Check(h.Ready)
		}
		return claim.Check(failing("bound to claim"), h.Has("status.conditions[1]", nil))
	})
	holders := map[string]string{}
	for _, xr := range seen() {
		if was := holders[xr.Name()]; was != "" && was != xr.Str("spec.claimRef.name") {
			t.Errorf("XR %s passed from claim %s to %q", xr.Name(), was, xr.Str("spec.claimRef.name"))
		}
		holders[xr.Name()] = xr.Str("spec.claimRef.name")
	}
	w.xrs.AwaitAll(2, h.Not("spec.claimRef", nil))
}

func TestClaimDeletePolicies(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.pipeline(w.one)
	const hold, release = "metadata: {finalizers: [example.org/hold]}", "metadata: {finalizers: null}"
	background, foreground := w.claim("background", "spec: {}"), w.claim("foreground", "spec: {compositeDeletePolicy: Foreground}")

	before := w.xrs.Get(background)
	w.xrs.Delete(background)
	w.xrs.Await(background, h.Not("metadata.uid", before.UID()), h.Ready)

	w.claims.Patch("background", `metadata: {annotations: {crossplane.io/paused: "true"}}`)
	w.claims.Await("background", h.Cond("Synced", "False", "ReconcilePaused"))
	w.claims.Delete("background")
	w.Settle()
	w.xrs.Expect(background, h.Has("metadata.deletionTimestamp", nil))
	w.xrs.Patch(background, hold)
	w.claims.Patch("background", "metadata: {annotations: null}")
	w.claims.AwaitGone("background")
	w.xrs.Expect(background, h.Not("metadata.deletionTimestamp", nil))
	w.xrs.Patch(background, release)

	w.widgets.Patch(foreground+"-w", hold)
	w.claims.Delete("foreground")
	w.claims.Await("foreground", h.Cond("Ready", "False", "Deleting"))
	w.widgets.Await(foreground+"-w", h.Not("metadata.deletionTimestamp", nil))
	w.Settle()
	w.claims.Expect("foreground", h.Has("metadata.finalizers", []string{claimFinalizer}))
	w.widgets.Patch(foreground+"-w", release)
	w.claims.AwaitGone("foreground")
	w.Must(same("XRs left", len(w.xrs.List()), 0))
}

func TestClaimSaysThatAUsageHoldsItsXR(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.pipeline(func(*h.Call) {})
	xr, usages := w.claim(w.app, "spec: {}"), newUsageWorld(w.Env).clusterUsages
	usages.Temporary(w.Name("keep"), "spec: {of: %s, reason: precious}", endOf(w.xrs, xr))
	usages.Await(w.Name("keep"), h.Ready)
	w.claims.Delete(w.app)
	w.claims.Await(w.app, failing("cannot delete bound composite resource", "precious"), h.Cond("Ready", "False", "Deleting"))
	usages.Delete(w.Name("keep"))
	w.claims.AwaitGone(w.app)
	w.xrs.AwaitGone(xr)
}

func TestKillingCoreLeavesOneXRPerClaim(t *testing.T) {
	w := newClaimWorld(suite.Alone(t))
	w.pipeline(func(*h.Call) {})
	w.Proxy().Lag(w.Group, 500*time.Millisecond)
	created := w.xrs.Record()
	w.claims.CreateMany("app", 30, "spec: {}")
	w.Eventually(func() error { return same("an XR exists", len(created()) > 0, true) })
	w.RestartCore()
	claims := w.claims.AwaitAll(30, h.Ready)
	w.Must(same("XRs", sorted(field(w.xrs.List(), "metadata.name")), sorted(field(claims, "spec.resourceRef.name"))))
}

func TestEditThatTheXRRefusesIsReportedOnTheClaim(t *testing.T) {
	const rule = `x-kubernetes-validations: [{rule: "self.kind == 'App' || self.spec.value != 'bad'", message: no bad values}], `
	w := newClaimWorldOf(suite.Parallel(t), "{"+rule+h.XRSchema[1:])
	w.pipeline(w.managed)
	w.claims.Create(w.app, "spec: {value: a, count: 1}")
	widget := w.widgets.AwaitAll(1)[0].Name()
	w.claims.Patch(w.app, "spec: {value: bad}")
	w.claims.Await(w.app, failing("cannot apply composite resource", "no bad values"))
	w.widgets.As("provider").Patch(widget, h.ReadyPatch)
	w.claims.Await(w.app, h.Ready, failing())
	w.AwaitEvent(w.app, "Warning", "BindCompositeResource")

	w.claims.Patch(w.app, "spec: {value: b}")
	w.claims.Await(w.app, h.Synced)
	w.widgets.Await(widget, value("b"))
	w.Must(same("warnings", field(w.EventsWith(w.app, "Warning"), "reason"), []string{"BindCompositeResource"}))

	w.claims.Patch(w.app, "spec: {value: bad}")
	w.xrs.Delete(w.claims.Await(w.app, h.Ready, failing()).Str("spec.resourceRef.name"))
	w.claims.Await(w.app, claimWaiting, failing("no bad values"))
}

func TestClaimSideOfAnXRD(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	name, controller := w.xrs.CRDName(), "claim/"+w.xrs.CRDName()
	w.XRDs().Expect(name, h.Has("status.controllers.compositeResourceClaimType", h.Object{"apiVersion": w.claims.APIVersion, "kind": "App"}),
		h.Has("metadata.finalizers", []string{"defined.apiextensions.crossplane.io", "offered.apiextensions.crossplane.io"}))
	crd := w.CRDs().Get(w.claims.CRDName())
	w.CRDs().Delete(crd.Name())
	w.CRDs().Await(crd.Name(), h.Not("metadata.uid", crd.UID()), h.Cond("Established", "True"))
	w.pipeline(w.one)
	xr := w.claim(w.app, "spec: {value: a}")
	if w.Metrics().Sum("controller_runtime_reconcile_total", "controller", controller, "result", "success") == 0 {
		t.Error("no pass over the claim was counted")
	}

	w.XRDs().Patch(name, "spec: {versions: [%s, %s]}", h.XRVersion("v1", false, h.XRSchema), h.XRVersion("v2", true, h.XRSchema))
	w.xrs.Await(xr, h.Has("spec.claimRef.apiVersion", w.Group+"/v2"))
	w.claims.Await(w.app, h.Synced, h.Has("spec.resourceRef.apiVersion", w.Group+"/v2"))

	w.claims.Patch(w.app, "metadata: {finalizers: [%s, example.org/hold]}", claimFinalizer)
	w.XRDs().Delete(name)
	w.XRDs().Await(name, h.Cond("Offered", "False", "TerminatingCompositeResourceClaim"), h.Cond("Established", "False", "TerminatingCompositeResource"))
	w.xrs.AwaitGone(xr)
	w.claims.Await(w.app, h.Has("metadata.finalizers", []string{"example.org/hold"}))
	w.CRDs().Expect(crd.Name(), h.Has("metadata.deletionTimestamp", nil))
	w.claims.Patch(w.app, "metadata: {finalizers: null}")
	w.XRDs().AwaitGone(name)
	w.Must(errors.Join(same("claim CRD", w.CRDs().Get(crd.Name()), nil), same("XR CRD", w.CRDs().Get(name), nil),
		same("metrics left", w.Metrics().Mentioning(controller), nil)))
}

func TestClaimNamesThatCannotBeOffered(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	for kind, tc := range map[string]struct{ claimNames, want string }{
		"Taken": {"{kind: App, plural: apps}", "is controlled by"},
		"Same":  {"{kind: Other, plural: sames}", "conflicts with composite resource name"},
	} {
		xrs := w.SubmitXRD(kind, h.LegacyCluster, h.XRSchema)
		w.XRDs().Patch(xrs.CRDName(), "spec: {claimNames: %s}", tc.claimNames)
		w.XRDs().Await(xrs.CRDName(), h.Cond("Established", "True"), h.Cond("Offered", "False", tc.want))
		w.XRDs().Delete(xrs.CRDName())
		w.XRDs().AwaitGone(xrs.CRDName())
	}
	w.pipeline(w.one)
	w.claim(w.app, "spec: {}")
}

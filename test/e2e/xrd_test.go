package e2e

import (
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

const xrFinalizer = "composite.apiextensions.crossplane.io"

func TestEveryScopeComposes(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct{ scope, crdScope, machinery string }{
		{h.Namespaced, "Namespaced", "spec.crossplane"},
		{h.Cluster, "Cluster", "spec.crossplane"},
		{h.LegacyCluster, "Cluster", "spec"},
	} {
		t.Run(tc.scope, func(t *testing.T) {
			w := newWorld(suite.Parallel(t), tc.scope)
			xrd := w.XRDs().Expect(w.xrs.CRDName(),
				h.Has("metadata.finalizers", []string{"defined.apiextensions.crossplane.io"}),
				h.Has("status.controllers.compositeResourceType", h.Object{"apiVersion": w.xrs.APIVersion, "kind": "App"}))
			w.CRDs().Expect(w.xrs.CRDName(), h.Has("spec.scope", tc.crdScope), controlledBy(xrd))

			w.pipeline(func(c *h.Call) {
				c.Put("w", w.widgets, "{metadata: {namespace: %s}, spec: {value: right}}", w.ID)
			})
			name := w.Name("app")
			w.start(name, "spec: {}")
			ref := h.Object{"apiVersion": w.widgets.APIVersion, "kind": "Widget", "name": name + "-w"}
			if tc.scope != h.Namespaced {
				ref["namespace"] = w.ID
			}
			xr := w.xrs.Expect(name,
				h.Has("metadata.finalizers", []string{xrFinalizer}),
				h.Has("metadata.labels[crossplane.io/composite]", name),
				h.Has(tc.machinery+".compositionRef.name", w.Name("main")),
				h.Has(tc.machinery+".compositionRevisionRef.name", w.AwaitRevision(w.Name("main"), 1).Name()),
				h.Has(tc.machinery+".resourceRefs", []h.Object{ref}))
			w.widgets.Expect(name+"-w", controlledBy(xr))

			w.widgets.Patch(name+"-w", "spec: {value: drifted}")
			w.widgets.Await(name+"-w", value("right"))
			w.Still()
		})
	}
}

func controlledBy(owner h.Object) h.Check {
	return func(o h.Object) error {
		return o.Check(h.Len("metadata.ownerReferences", 1), h.Has("metadata.ownerReferences[0].uid", owner.UID()),
			h.Has("metadata.ownerReferences[0].controller", true), h.Has("metadata.ownerReferences[0].blockOwnerDeletion", true))
	}
}

func TestXRDEditsTakeEffectUnderLoad(t *testing.T) {
	w := newWorld(suite.Parallel(t), h.LegacyCluster)
	xrd, busy := w.xrs.CRDName(), w.Name("busy")
	fn := w.Function("fn", func(c *h.Call) {
		c.Put("w", w.widgets, "{metadata: {namespace: %s}, spec: {value: %q, other: %s}}", w.ID, c.XR.Str("spec.value"), c.XR.Str("apiVersion"))
		c.Rsp.Desired.Composite.ConnectionDetails = map[string][]byte{"k0": {1}, "k1": {1}, "k2": {1}, "k3": {1}, "k4": {1}, "never": {1}}
	})
	version, schema := "v1", h.XRSchema
	setVersions := func() {
		w.XRDs().Patch(xrd, "spec: {versions: [%s, %s]}", h.XRVersion("v1", version == "v1", schema), h.XRVersion("v2", version == "v2", schema))
	}
	w.XRDs().Patch(xrd, "spec: {connectionSecretKeys: [none]}")
	w.start(busy, "spec: {compositionRef: {name: %s}, writeConnectionSecretToRef: {namespace: %s, name: out}}", w.Composition("v1", w.xrs, fn.Step("render")), w.ID)
	w.Composition("v2", w.xrs.Version("v2"), fn.Step("render"))

	// The load is a user who never stops editing an XR.
	stop := w.xrs.Provide(func(xr h.Object) string {
		if xr.Name() != busy {
			return ""
		}
		time.Sleep(200 * time.Millisecond)
		return fmt.Sprintf("spec: {value: edit-%d}", xr.Int("metadata.generation"))
	})

	var keys []string
	for round := range 5 {
		added := fmt.Sprint("field", round)
		schema = strings.Replace(schema, "count:", added+": {type: string}, count:", 1)
		setVersions()
		w.Eventually(func() error {
			w.xrs.Patch(busy, "spec: {%s: set}", added)
			return w.xrs.Get(busy).Check(h.Has("spec."+added, "set"))
		})

		keys = append(keys, fmt.Sprint("k", round))
		w.XRDs().Patch(xrd, "spec: {connectionSecretKeys: %s}", h.JSON(keys))
		w.Secrets().Await("out", secretKeys(keys...))

		fallback := w.Composition(fmt.Sprint("default", round), w.xrs.Version(version), fn.Step("render"))
		w.XRDs().Patch(xrd, "spec: {defaultCompositionRef: {name: %s}}", fallback)
		w.awaitXRD()
		fresh := w.Name(fmt.Sprint("new", round))
		w.xrs.Create(fresh, "spec: {}")
		w.xrs.Await(fresh, h.Synced, h.Has("spec.compositionRef.name", fallback))
		w.xrs.Delete(fresh)

		version = map[string]string{"v1": "v2", "v2": "v1"}[version]
		setVersions()
		w.xrs.Patch(busy, "spec: {compositionRef: {name: %s}}", w.Name(version))
		w.XRDs().Await(xrd, h.Has("status.controllers.compositeResourceType.apiVersion", w.Group+"/"+version))
		w.widgets.Await(busy+"-w", h.Has("spec.other", w.Group+"/"+version))
	}
	stop()
	w.widgets.Await(busy+"-w", value(w.xrs.Await(busy, h.Synced).Str("spec.value")))
	w.Still()
}

// awaitXRD waits until core has acted on the XRD as it is now.
func (w world) awaitXRD() {
	w.T.Helper()
	w.XRDs().Await(w.xrs.CRDName(), func(xrd h.Object) error {
		return same("the established generation", xrd.Condition("Established").Int("observedGeneration"), xrd.Int("metadata.generation"))
	})
}

func secretKeys(want ...string) h.Check {
	return func(secret h.Object) error {
		data, _ := secret["data"].(map[string]any)
		return same("keys", slices.Sorted(maps.Keys(data)), want)
	}
}

func secretHas(key, want string) h.Check {
	return h.Has("data."+key, base64.StdEncoding.EncodeToString([]byte(want)))
}

func TestDeletingAnXRDRemovesXRsThenCRDThenXRD(t *testing.T) {
	w := parallel(t)
	name := w.xrs.CRDName()
	w.pipeline(w.one)
	w.Namespace(w.Name("other"))
	elsewhere := w.xrs.In(w.Name("other"))
	elsewhere.Create("free", "spec: {}")
	elsewhere.Await("free", h.Ready)
	w.start("held", "{metadata: {finalizers: [example.org/hold]}, spec: {}}")

	w.XRDs().Delete(name)
	elsewhere.AwaitGone("free")
	w.xrs.Await("held", h.Not("metadata.deletionTimestamp", nil), h.Has("metadata.finalizers", []string{"example.org/hold"}))
	w.XRDs().Await(name, h.Cond("Established", "False", "TerminatingCompositeResource"))
	w.CRDs().Expect(name, h.Has("metadata.deletionTimestamp", nil))

	w.CRDs().Patch(name, "metadata: {finalizers: [example.org/hold]}")
	w.xrs.Patch("held", "metadata: {finalizers: null}")
	w.CRDs().Await(name, h.Not("metadata.deletionTimestamp", nil), h.Has("metadata.finalizers", []string{"example.org/hold"}))
	time.Sleep(h.Quiet)
	w.XRDs().Expect(name)

	w.CRDs().Patch(name, "metadata: {finalizers: null}")
	w.XRDs().AwaitGone(name)
}

func TestDeletedCRDIsDefinedAgain(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.one)
	old := w.CRDs().Get(w.xrs.CRDName())
	w.CRDs().Delete(old.Name())
	w.CRDs().Await(old.Name(), h.Not("metadata.uid", old.UID()), h.Cond("Established", "True"))
	w.start("app", "spec: {}")
}

func TestInvalidXRDSaysWhyAndRecovers(t *testing.T) {
	e := suite.Parallel(t)
	broken := strings.Replace(h.XRSchema, "type: integer", "type: intger", 1)
	w := world{Env: e, widgets: e.Own("Widget", h.Namespaced).Install(), xrs: e.SubmitXRD("App", h.Namespaced, broken)}
	name := w.xrs.CRDName()
	w.XRDs().Await(name, explains("intger"))

	w.XRDs().Patch(name, "spec: {versions: [%s]}", h.XRVersion("v1", true, h.XRSchema))
	w.XRDs().Await(name, h.Cond("Established", "True"))
	w.pipeline(w.one)
	w.start("app", "spec: {value: old}")

	// A bad edit leaves the last good definition at work.
	w.XRDs().Patch(name, "spec: {versions: [%s]}", h.XRVersion("v1", true, broken))
	w.XRDs().Await(name, explains("intger"))
	w.xrs.Patch("app", "spec: {value: new}")
	w.widgets.Await("app-w", value("new"))
}

// explains checks that some condition's message holds a text.
func explains(text string) h.Check {
	return func(o h.Object) error {
		messages := field(o.List("status.conditions"), "message")
		if !strings.Contains(strings.Join(messages, "\n"), text) {
			return fmt.Errorf("no condition mentions %q among %q", text, messages)
		}
		return nil
	}
}

func TestXRDLeavesAnotherControllersCRDAlone(t *testing.T) {
	e := suite.Parallel(t)
	apps := e.Own("App", h.Namespaced).Install()
	owner := e.Kind("v1", "Namespace").In("").Get(e.ID)
	e.CRDs().Patch(apps.CRDName(), "metadata: {ownerReferences: [{apiVersion: v1, kind: Namespace, name: %s, uid: %s, controller: true}]}", e.ID, owner.UID())
	apps.Create("theirs", "")
	crd, theirs := e.CRDs().Get(apps.CRDName()), apps.Get("theirs")

	e.SubmitXRD("App", h.Namespaced, h.XRSchema)
	e.XRDs().Await(apps.CRDName(), explains("Namespace"))
	e.XRDs().Delete(apps.CRDName())
	e.XRDs().AwaitGone(apps.CRDName())
	e.CRDs().Expect(apps.CRDName(), untouched(crd))
	apps.Expect("theirs", untouched(theirs))
}

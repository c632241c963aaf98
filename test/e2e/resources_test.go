package e2e

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func digest(s string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(s))) }

// managers checks that an object has the given field managers, among others.
func managers(want ...string) h.Check {
	return func(o h.Object) error {
		got := field(o.List("metadata.managedFields"), "manager")
		for _, m := range want {
			if !slices.Contains(got, m) {
				return fmt.Errorf("the field managers are %q, want %q among them", got, m)
			}
		}
		return nil
	}
}

func TestNamesLabelsAndFieldManagers(t *testing.T) {
	w := parallel(t)
	long := strings.Repeat("x", 60)
	fn := w.pipeline(func(c *h.Call) {
		c.Compose("plain", w.widgets, "")
		c.Compose("prefixed", w.widgets, "metadata: {generateName: db}")
		c.Compose("long", w.widgets, "metadata: {generateName: %s}", long)
		c.Compose("named", w.widgets, "metadata: {name: chosen, namespace: elsewhere}")
		c.Status("value: set")
	})
	w.xrs.Create("app", "{metadata: {labels: {team: red}}, spec: {}}")
	xr := w.xrs.Await("app", h.Synced, managers("apiextensions.crossplane.io/composite"))

	names := map[string]string{"plain": "app-", "prefixed": "db-", "long": long[:50] + "-"}
	for resource := range names {
		names[resource] += digest(xr.UID() + resource)[:12]
	}
	names["named"] = "chosen"
	for resource, name := range names {
		w.widgets.Expect(name, controlledBy(xr),
			h.Has("metadata.labels", h.Object{"crossplane.io/composite": "app"}),
			h.Has("metadata.annotations", h.Object{"crossplane.io/composition-resource-name": resource}),
			managers("apiextensions.crossplane.io/composed/"+digest("app"+w.xrs.GroupKind())))
	}
	w.Must(same("refs", field(xr.List("spec.crossplane.resourceRefs"), "name"), []string{names["plain"], "chosen", names["prefixed"], names["long"]}))
	w.AwaitEvent("app", "Warning", "NamespaceOverridden")

	// An object that exists keeps its name, whatever the function asks for.
	fn.Set(func(c *h.Call) { c.Compose("named", w.widgets, "{metadata: {name: renamed}, spec: {value: new}}") })
	w.requestReconcile("app", "now")
	w.widgets.AwaitAll(1, h.Has("metadata.name", "chosen"), value("new"))
}

func TestFieldsThatAreNoLongerDesiredAreRemoved(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		if c.XR.Str("spec.value") == "full" {
			c.Put("w", w.widgets, "{metadata: {labels: {a: b}}, spec: {value: kept, other: x, tags: [{key: a}, {key: b}], free: {a: 1, b: 2}}}")
			c.Status("value: set, step: 1")
			return
		}
		c.Put("w", w.widgets, "spec: {value: kept, tags: [{key: a}], free: {a: 1}}")
		c.Status("step: 1")
	})
	w.start("app", "spec: {value: full}")
	w.widgets.As("provider").Patch("app-w", "spec: {size: 3}")

	w.xrs.Patch("app", "spec: {value: lean}")
	w.widgets.Await("app-w", h.Has("metadata.labels.a", nil),
		h.Has("spec", h.Object{"value": "kept", "size": 3, "tags": []h.Object{{"key": "a"}}, "free": h.Object{"a": 1}}))
	w.xrs.Await("app", h.Has("status.value", nil), h.Has("status.step", 1))
	w.Still()
}

func TestUncontrolledObjectIsAdopted(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.one)
	w.widgets.Create("app-w", "spec: {value: old}")
	old := w.widgets.Get("app-w")
	xr := w.start("app", "spec: {value: new}")
	w.widgets.Expect("app-w", h.Has("metadata.uid", old.UID()), value("new"), controlledBy(xr))
	w.Still()
}

func TestSecondXRToComposeAnObjectNamesItsOwner(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		c.Compose("w", w.widgets, "{metadata: {name: shared}, spec: {value: %s}}", c.XR.Name())
	})
	w.xrs.Create("first", "spec: {}")
	w.xrs.Await("first", h.Synced)
	widget := w.widgets.Expect("shared", value("first"))
	m := w.Settle()

	w.xrs.Create("second", "spec: {}")
	w.xrs.Await("second", failing("first"))
	// Retries back off, so core goes quiet between them.
	w.Settle()
	w.NeverDamped()
	w.AtMost(0, m.Writes().Named("first"))

	w.xrs.Delete("second")
	w.xrs.AwaitGone("second")
	w.Still()
	w.widgets.Expect("shared", untouched(widget))
}

func TestEditedSecretDataIsRepaired(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) { c.Put("s", w.Secrets(), "stringData: {password: right}") })
	w.start("app", "spec: {}")
	m := w.Settle()

	w.Secrets().Patch("app-s", "data: {password: d3Jvbmc=}")
	w.Secrets().Await("app-s", secretHas("password", "right"))
	w.Still()
	w.AtMost(1, m.Writes())
}

func TestAFailedPipelineCannotQuoteASecretThatItDesired(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		c.Put("s", w.Secrets(), "stringData: {password: swordfish}")
		c.Fatal("swordfish is too weak")
	})
	w.xrs.Create("app", "spec: {}")
	w.AwaitEvent("app", "[redacted] is too weak")
	w.xrs.Await("app", h.Cond("Synced", "False"))
	w.Must(same("the value in the XR", strings.Contains(h.JSON(w.xrs.Get("app")), "swordfish"), false))
}

func TestNestedXRsShareTheRootsLabel(t *testing.T) {
	w := parallel(t)
	parts := w.XRD("Part", h.Namespaced)
	w.Composition("part", parts, w.Function("part", w.managed).Step("render"))
	w.pipeline(func(c *h.Call) { c.Compose("part", parts, "spec: {count: 2, value: %s}", c.XR.Str("spec.value")) })
	w.widgets.As("provider").Provide(h.MarkReady)

	w.start("app", "spec: {value: old}")
	w.widgets.AwaitAll(2, h.Has("metadata.labels[crossplane.io/composite]", "app"), controlledBy(parts.AwaitAll(1, h.Ready)[0]))
	w.xrs.Patch("app", "spec: {value: new}")
	widgets := w.widgets.AwaitAll(2, value("new"))
	w.widgets.Patch(widgets[0].Name(), "spec: {value: drifted}")
	w.widgets.AwaitAll(2, value("new"))
	w.Still()
}

func TestConnectionSecretOfALegacyXR(t *testing.T) {
	w := newWorld(suite.Parallel(t), h.LegacyCluster)
	w.pipeline(func(c *h.Call) {
		c.Rsp.Desired.Composite.ConnectionDetails = map[string][]byte{"password": []byte(c.XR.Str("spec.value"))}
	})
	name := w.Name("app")
	xr := w.start(name, "spec: {value: old, writeConnectionSecretToRef: {namespace: %s, name: out}}", w.ID)
	w.Secrets().Await("out", controlledBy(xr), h.Has("type", "connection.crossplane.io/v1alpha1"), secretHas("password", "old"))
	w.xrs.Await(name, h.Not("status.connectionDetails.lastPublishedTime", nil))

	w.xrs.Patch(name, "spec: {value: new}")
	w.Secrets().Await("out", secretHas("password", "new"))
	w.Settle()
	w.Secrets().Delete("out")
	w.Secrets().Await("out", secretHas("password", "new"))
	w.Still()

	w.Secrets().Create("theirs", "stringData: {password: theirs}")
	theirs := w.Secrets().Get("theirs")
	w.xrs.Patch(name, "spec: {writeConnectionSecretToRef: {name: theirs}}")
	w.xrs.Await(name, failing("cannot publish connection details"))
	w.Secrets().Expect("theirs", untouched(theirs))
}

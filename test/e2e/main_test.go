// Package e2e tests the built binary from outside, against a real API server.
package e2e

import (
	"fmt"
	"os"
	"slices"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

var suite h.Suite

func TestMain(m *testing.M) { os.Exit(suite.Run(m)) }

// A world is what most tests start from: a namespaced XR kind, App, and a
// namespaced kind for it to compose, Widget.
type world struct {
	*h.Env
	xrs, widgets h.Kind
}

func newWorld(e *h.Env, scope string) world {
	e.T.Helper()
	return world{Env: e, widgets: e.Own("Widget", h.Namespaced).Install(), xrs: e.XRD("App", scope)}
}

func parallel(t *testing.T) world {
	t.Helper()
	return newWorld(suite.Parallel(t), h.Namespaced)
}

func alone(t *testing.T) world {
	t.Helper()
	return newWorld(suite.Alone(t), h.Namespaced)
}

// pipeline creates the Composition "main", whose one step, "render", calls run.
func (w world) pipeline(run func(*h.Call)) *h.Function {
	w.T.Helper()
	fn := w.Function("fn", run)
	w.Composition("main", w.xrs, fn.Step("render"))
	return fn
}

// start creates an XR and waits until it is composed and ready.
func (w world) start(name, format string, args ...any) h.Object {
	w.T.Helper()
	w.xrs.Create(name, format, args...)
	return w.xrs.Await(name, h.Synced, h.Ready)
}

// one composes the Widget <XR>-w, which holds the XR's value.
func (w world) one(c *h.Call) {
	c.Put("w", w.widgets, "spec: {value: %q}", c.XR.Str("spec.value"))
}

// many composes spec.count Widgets, <XR>-w0 onwards, which hold the XR's value.
func (w world) many(c *h.Call) {
	for i := range c.XR.Int("spec.count") {
		c.Put(fmt.Sprint("w", i), w.widgets, "spec: {value: %q}", c.XR.Str("spec.value"))
	}
}

// managed is many for Widgets that core names and a provider makes ready.
func (w world) managed(c *h.Call) {
	for i := range c.XR.Int("spec.count") {
		c.Compose(fmt.Sprint("w", i), w.widgets, "spec: {value: %q}", c.XR.Str("spec.value"))
	}
}

// fromInput composes the Widget <XR>-w, which holds the step's input value.
func (w world) fromInput(c *h.Call) {
	c.Put("w", w.widgets, "spec: {value: %q}", c.Input.Str("value"))
}

// awaitMetric waits until the test's XR kind has a metric of least or more.
func (w world) awaitMetric(least float64, name string, labels ...string) {
	w.T.Helper()
	w.Eventually(func() error {
		if got := w.Metrics().Sum(name, append(labels, "xr_kind", w.xrs.GroupKind())...); got < least {
			return fmt.Errorf("%s%v is %v, want at least %v", name, labels, got, least)
		}
		return nil
	})
}

func value(want string) h.Check       { return h.Has("spec.value", want) }
func statusValue(want string) h.Check { return h.Has("status.value", want) }

// failing checks for an error whose message holds all the texts.
func failing(texts ...string) h.Check {
	return h.Cond("Synced", "False", append(texts, "ReconcileError")...)
}

// untouched checks that an object has been neither written nor replaced.
func untouched(before h.Object) h.Check {
	return h.Has("metadata.resourceVersion", before.Str("metadata.resourceVersion"))
}

// using is the spec field that picks a Composition.
func using(composition string) string {
	return "crossplane: {compositionRef: {name: " + composition + "}}"
}

// field returns the string at a path in each object.
func field(objects []h.Object, path string) []string {
	out := make([]string, len(objects))
	for i, o := range objects {
		out[i] = o.Str(path)
	}
	return out
}

func sorted(s []string) []string { return slices.Sorted(slices.Values(s)) }

// same returns an error unless two values are equal as JSON.
func same(what string, got, want any) error {
	if h.JSON(got) != h.JSON(want) {
		return fmt.Errorf("%s: got %s, want %s", what, h.JSON(got), h.JSON(want))
	}
	return nil
}

package e2e

import (
	"strings"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func TestCompositionSelection(t *testing.T) {
	w := parallel(t)
	fn := w.Function("fn", w.fromInput)
	for _, name := range []string{"named", "labelled", "default", "enforced"} {
		w.Composition(name, w.xrs, fn.Step("render", h.Input("value: %s", name)))
	}
	w.XRDs().Patch(w.xrs.CRDName(), "spec: {defaultCompositionRef: {name: %s}}", w.Name("default"))
	w.awaitXRD()
	const selector = "compositionSelector: {matchLabels: {tier: gold}}"

	w.start("plain", "spec: {}")
	w.widgets.Expect("plain-w", value("default"))

	w.start("both", "spec: {crossplane: {compositionRef: {name: %s}, %s}}", w.Name("named"), selector)
	w.widgets.Expect("both-w", value("named"))

	// A Composition of another kind is no match, whatever its labels.
	w.Compositions().Patch(w.Composition("foreign", w.Own("Other", h.Namespaced), fn.Step("render")), "metadata: {labels: {tier: gold}}")
	w.xrs.Create("picky", "spec: {crossplane: {%s}}", selector)
	w.xrs.Await("picky", failing("no compatible Compositions found"))
	w.Compositions().Patch(w.Name("labelled"), "metadata: {labels: {tier: gold}}")
	w.widgets.Await("picky-w", value("labelled"))
	w.xrs.Await("picky", h.Synced)

	w.XRDs().Patch(w.xrs.CRDName(), "spec: {enforcedCompositionRef: {name: %s}}", w.Name("enforced"))
	w.xrs.AwaitAll(3, h.Synced, h.Has("spec.crossplane.compositionRef.name", w.Name("enforced")))
	w.widgets.AwaitAll(3, value("enforced"))
}

func (w world) setInput(fn *h.Function, v string) {
	w.T.Helper()
	w.Compositions().Patch(w.Name("main"), "spec: {pipeline: [%s]}", fn.Step("render", h.Input("value: %s", v)))
}

func TestRevisionsAndUpdatePolicies(t *testing.T) {
	w := parallel(t)
	fn := w.Function("fn", w.fromInput)
	name := w.Composition("main", w.xrs, fn.Step("render", h.Input("value: one")))
	first := w.AwaitRevision(name, 1, controlledBy(w.Compositions().Get(name)), h.Cond("Synced", "True"))
	hash := first.Str("metadata.labels[crossplane.io/composition-hash]")
	if len(hash) != 63 || first.Name() != name+"-"+hash[:7] {
		t.Fatalf("the revision %s has the hash %q", first.Name(), hash)
	}
	w.start("automatic", "spec: {}")
	w.start("manual", "spec: {crossplane: {compositionUpdatePolicy: Manual}}")

	w.setInput(fn, "two")
	second := w.AwaitRevision(name, 2)
	w.widgets.Await("automatic-w", value("two"))
	w.Settle()
	w.widgets.Expect("manual-w", value("one"))
	w.xrs.Patch("manual", "spec: {crossplane: {compositionRevisionRef: {name: %s}}}", second.Name())
	w.widgets.Await("manual-w", value("two"))

	// Going back reuses the first revision, under a new number.
	w.setInput(fn, "one")
	w.AwaitRevision(name, 3, h.Has("metadata.uid", first.UID()))
	w.widgets.Await("automatic-w", value("one"))
	w.Still()
	w.widgets.Expect("manual-w", value("two"))
	w.Must(same("revisions", len(w.RevisionsOf(name)), 2))
}

func TestRevisionSelectorFollowsAChannel(t *testing.T) {
	w := parallel(t)
	fn := w.Function("fn", w.fromInput)
	name := w.Composition("main", w.xrs, fn.Step("render"))
	release := func(number int, channel, v string) {
		w.Compositions().Patch(name, "{metadata: {labels: {channel: %s}}, spec: {pipeline: [%s]}}", channel, fn.Step("render", h.Input("value: %s", v)))
		w.AwaitRevision(name, number, h.Has("metadata.labels.channel", channel))
	}
	w.xrs.Create("stable", "spec: {crossplane: {compositionUpdatePolicy: Automatic, compositionRevisionSelector: {matchLabels: {channel: stable}}}}")
	w.xrs.Await("stable", failing("no compatible CompositionRevisions found"))
	w.start("latest", "spec: {}")

	release(2, "stable", "two")
	w.widgets.AwaitAll(2, value("two"))
	release(3, "beta", "three")
	w.widgets.Await("latest-w", value("three"))
	w.Settle()
	w.widgets.Expect("stable-w", value("two"))
}

func TestRevisionHashedByAnotherReleaseIsReused(t *testing.T) {
	w := alone(t)
	fn := w.Function("fn", w.one)
	w.Must(w.Core().Kill())
	name := w.SubmitComposition("main", w.xrs, fn.Step("render"))
	spec, _ := w.Compositions().Get(name)["spec"].(map[string]any)
	spec["revision"] = 1
	// With no owner, as after a restore from backup.
	w.Revisions().Create(name+"-0000000", "{metadata: {labels: {crossplane.io/composition-name: %s, crossplane.io/composition-hash: %q}}, spec: %s}",
		name, strings.Repeat("0", 63), h.JSON(spec))

	w.RestartCore()
	w.start("app", "spec: {}")
	w.Settle()
	w.xrs.Expect("app", h.Has("spec.crossplane.compositionRevisionRef.name", name+"-0000000"))
	w.Must(same("revisions", len(w.RevisionsOf(name)), 1))
	w.AwaitRevision(name, 1, controlledBy(w.Compositions().Get(name)))
}

func TestNewSpecNeverMeetsAnOldRevision(t *testing.T) {
	w := parallel(t)
	fn := w.Function("fn", func(c *h.Call) {
		if spec, revision := c.XR.Str("spec.value"), c.Input.Str("value"); spec != revision {
			t.Errorf("the spec for %s met the Composition %s", spec, revision)
		}
		w.one(c)
	})
	for _, name := range []string{"a", "b"} {
		w.Composition(name, w.xrs, fn.Step("render", h.Input("value: %s", name)))
	}
	w.start("app", "spec: {value: a, %s}", using(w.Name("a")))
	for i := range 21 {
		name := []string{"b", "a"}[i%2]
		w.xrs.Patch("app", "spec: {value: %s, %s}", name, using(w.Name(name)))
		if i%4 == 0 {
			w.widgets.Await("app-w", value(name))
		}
	}
	w.xrs.Await("app", h.Synced)
	w.Still()
	w.widgets.Expect("app-w", value("b"))
}

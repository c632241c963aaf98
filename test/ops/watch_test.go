package ops

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	opsv1alpha1 "github.com/crossplane/crossplane/apis/v2/ops/v1alpha1"
	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"

	h "github.com/stillplane/stillplane/test/harness"
)

// watch creates a WatchOperation of the test's Widgets.
func (w world) watch(fn *h.Function, fields ...string) {
	w.T.Helper()
	w.watchKind(w.ID, w.widgets, "", fn, fields...)
	w.watches.Await(w.ID, h.Synced, h.Cond("Watching", "True", "WatchActive"))
}

func (w world) watchKind(name string, k h.Kind, selector string, fn *h.Function, fields ...string) {
	w.T.Helper()
	w.watches.Temporary(name, "spec: {watch: {apiVersion: %s, kind: %s, %s}, operationTemplate: {spec: {pipeline: [%s]}}, %s}",
		k.APIVersion, k.Kind, selector, fn.Step("s"), strings.Join(fields, ", "))
}

// watched is nil if the object is gone.
func watched(c *h.Call) h.Object {
	for _, o := range c.Required(opsv1alpha1.RequirementNameWatchedResource) {
		return o
	}
	return nil
}

// A diary notes which state each call was given.
type diary struct {
	mu    sync.Mutex
	lines []string
}

func (d *diary) note(c *h.Call) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lines = append(d.lines, watched(c).Name()+"="+watched(c).Str("spec.value"))
}

// await waits until the calls so far are exactly these.
func (d *diary) await(w world, want string) {
	w.T.Helper()
	w.Eventually(func() error {
		d.mu.Lock()
		defer d.mu.Unlock()
		if got := strings.Join(d.lines, " "); got != want {
			return fmt.Errorf("the function saw %q, want %q", got, want)
		}
		return nil
	})
}

func TestWatchRunsForEachChangeOfAMatch(t *testing.T) {
	w, d := parallel(t), &diary{}
	const mine = "{metadata: {labels: {use: me}}, spec: {value: %s}}"
	w.Namespace(w.Name("far"))
	w.widgets.In(w.Name("far")).Create("far", mine, "x")
	w.widgets.Create("other", "spec: {value: x}")
	w.widgets.Create("a", mine, "one")
	fn := w.function("fn", d.note)
	w.watchKind(w.ID, w.widgets, "matchLabels: {use: me}, namespace: "+w.ID, fn)
	d.await(w, "a=one")
	parent := w.watches.Await(w.ID, h.Synced, h.Has("status.watchingResources", 1), h.Not("status.lastSuccessfulTime", nil), h.Len("metadata.finalizers", 1))
	const prefix = "metadata.annotations[ops.crossplane.io/watched-resource-"
	w.awaitChildren(ofWatch, 1, succeeded, h.Has("metadata.ownerReferences[0].uid", parent.UID()),
		h.Has(prefix+"name]", "a"), h.Has(prefix+"namespace]", w.ID), h.Has(prefix+"resourceversion]", w.widgets.Get("a").Str("metadata.resourceVersion")))

	want := "a=one"
	for _, step := range []struct {
		change func()
		sees   string
	}{
		{func() { w.widgets.Patch("a", "spec: {value: two}") }, "a=two"},
		{func() { w.widgets.Patch("a", "status: {phase: up}") }, "a=two"},
		{func() { w.widgets.Create("b", mine, "new") }, "b=new"},
		{func() { w.widgets.Patch("b", "metadata: {labels: {use: null}}") }, "b=new"},
		{func() { w.widgets.Patch("b", "spec: {value: unseen}"); w.widgets.Delete("a") }, "="},
		{func() { w.watches.Patch(w.ID, "spec: {watch: {namespace: %s}}", w.Name("far")) }, "far=x"},
	} {
		step.change()
		want += " " + step.sees
		d.await(w, want)
	}
	w.widgets.Create("near", mine, "x")
	w.settledAt(fn, 7)
	w.awaitChildren(ofWatch, 3, succeeded)

	w.watches.Delete(w.ID)
	w.watches.AwaitGone(w.ID)
	w.Eventually(func() error {
		if open := w.Watches(); len(open) > 0 {
			return fmt.Errorf("core still has watches:%s", open)
		}
		return nil
	})
}

func TestWatchOfManyObjects(t *testing.T) {
	w := parallel(t)
	const n = 60 // More than one pass takes on.
	w.widgets.CreateMany("w", n, "spec: {value: x}")
	fn := w.function("fn", func(*h.Call) {})
	w.watch(fn)
	w.settledAt(fn, n)
	w.watches.Expect(w.ID, h.Has("status.watchingResources", n), h.Has("status.runningOperationRefs", nil))
	w.awaitChildren(ofWatch, 3)
}

func TestAPauseLosesNoChange(t *testing.T) {
	w, d := parallel(t), &diary{}
	w.widgets.Create("a", "spec: {value: one}")
	fn := w.function("fn", d.note)
	w.watch(fn)
	d.await(w, "a=one")
	w.watches.Patch(w.ID, pause)
	w.watches.Await(w.ID, h.Cond("Watching", "False", "WatchPaused"), h.Cond("Synced", "False", "ReconcilePaused"))
	w.widgets.Patch("a", "spec: {value: two}")
	w.widgets.Patch("a", "spec: {value: three}")
	w.settledAt(fn, 1)
	w.watches.Patch(w.ID, unpause)
	d.await(w, "a=one a=three")
}

func TestWatchOfAKindThatIsNotThere(t *testing.T) {
	w := parallel(t)
	fn, late := w.function("fn", func(*h.Call) {}), w.Own("Late", h.Cluster)
	w.watchKind(w.ID, late, "namespace: ignored", fn)
	w.watchKind(w.Name("denied"), w.Kind("v1", "LimitRange"), "", fn)
	w.watchKind(w.Name("labels"), w.widgets, "matchLabels: {'not valid': x}", fn)
	w.watches.Await(w.ID, h.Cond("Watching", "False", "WatchFailed", `does not serve kind "Late"`), h.Cond("Synced", "False"))
	w.watches.Await(w.Name("denied"), h.Cond("Watching", "False", "is not allowed to [list watch]"))
	w.watches.Await(w.Name("labels"), h.Cond("Watching", "False", "invalid labels"))

	late.Install().Create(w.ID, "spec: {value: x}")
	w.watches.Await(w.ID, h.Synced, h.Cond("Watching", "True"))
	w.awaitChildren(ofWatch, 1, succeeded)
}

func TestForbidDelaysOthersChangesAndDropsItsOwn(t *testing.T) {
	w, d, g := parallel(t), &diary{}, newGate()
	w.widgets.Create("a", "spec: {value: one}")
	w.widgets.Create("b", "spec: {value: one}")
	fn := w.function("fn", func(c *h.Call) {
		d.note(c)
		g.wait(c)
		w.put(c, watched(c).Name(), "other: run-%d", c.N)
	})
	w.watch(fn, "concurrencyPolicy: Forbid")
	d.await(w, "a=one")
	w.widgets.Patch("a", "spec: {value: two}")
	w.settledAt(fn, 1)
	g.open()
	w.settledAt(fn, 3)
	d.await(w, "a=one b=one a=two")
}

func TestReplaceEndsTheRunningOperation(t *testing.T) {
	w := parallel(t)
	w.widgets.Create("a", "spec: {value: hang}")
	cancelled := newGate()
	fn := w.function("fn", func(c *h.Call) {
		if watched(c).Str("spec.value") == "hang" {
			<-c.Done
			cancelled.open()
		}
		w.put(c, "a", "other: %s", watched(c).Str("spec.value"))
	})
	w.watch(fn, "concurrencyPolicy: Replace")
	w.awaitCalls(fn, 1)
	w.widgets.Patch("a", "spec: {value: go}")
	// The second is not replaced by the run that its own write starts.
	w.awaitChildren(ofWatch, 2, succeeded)
	w.widgets.Expect("a", h.Has("spec.other", "go"))
	w.Eventually(func() error {
		select {
		case <-cancelled.opened:
			return nil
		default:
			return fmt.Errorf("the first call of %s goes on", fn.Name)
		}
	})
}

func TestWatchOfOperationsIgnoresItsOwn(t *testing.T) {
	w := parallel(t)
	fn := w.function("fn", func(*h.Call) {})
	w.operations.Temporary(w.Name("seed"), "{metadata: {labels: {of: %s}}, spec: {pipeline: [%s]}}", w.ID, fn.Step("s"))
	w.operations.Await(w.Name("seed"), succeeded)
	w.watches.Temporary(w.ID, `spec: {successfulHistoryLimit: 0, watch: {apiVersion: %s, kind: Operation, matchLabels: {of: %s}},
		operationTemplate: {metadata: {labels: {of: %[2]s}}, spec: {pipeline: [%s]}}}`, w.operations.APIVersion, w.ID, fn.Step("s"))
	w.settledAt(fn, 2)
}

func TestWatchesOfEventsDoNotStartEachOther(t *testing.T) {
	w := alone(t)
	const rbac = "rbac.authorization.k8s.io/v1"
	w.Kind(rbac, "ClusterRole").In("").Temporary(w.Name("events"),
		"{metadata: {}, rules: [{apiGroups: [''], resources: [events], verbs: [get, list, watch]}]}")
	w.Kind(rbac, "ClusterRoleBinding").In("").Temporary(w.Name("events"),
		"{roleRef: {kind: ClusterRole, name: %s}, subjects: [{kind: Group, name: 'system:serviceaccounts'}]}", w.Name("events"))
	events := w.Kind("v1", "Event").In("default")
	fn := w.function("fn", func(c *h.Call) { c.Result(fnv1.Severity_SEVERITY_NORMAL, "seen") })
	w.Settle()
	for _, event := range events.List() {
		events.Delete(event.Name())
	}
	for _, name := range []string{"a", "b"} {
		w.watchKind(w.Name(name), events, "namespace: default", fn)
		w.watches.Await(w.Name(name), h.Cond("Watching", "True"))
	}
	events.Temporary(w.Name("seed"), "involvedObject: {kind: Node, name: any}")
	w.settledAt(fn, 2)
}

func TestAStepGetsTheLatestStateHoweverTheWatchLags(t *testing.T) {
	w, d := parallel(t), &diary{}
	w.widgets.Create("a", "spec: {value: one}")
	fn := w.function("fn", d.note)
	w.watch(fn) // From its run on, the cache holds the Widget.
	d.await(w, "a=one")

	later, widgets := &diary{}, w.widgets.APIVersion+"/widgets"
	reader := w.function("reader", later.note)
	w.Proxy().Lag(widgets, 10*time.Second)
	defer w.Proxy().Heal(widgets)
	w.widgets.Patch("a", "spec: {value: two}")
	w.operations.Temporary(w.Name("reader"), "spec: {pipeline: [%s]}", reader.Step("s", fmt.Sprintf(
		"requirements: {requiredResources: [{requirementName: %s, apiVersion: %s, kind: Widget, namespace: %s, name: a}]}",
		opsv1alpha1.RequirementNameWatchedResource, w.widgets.APIVersion, w.ID)))
	later.await(w, "a=two")
}

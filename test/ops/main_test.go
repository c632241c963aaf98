// Package ops tests Operations, CronOperations and WatchOperations on the built
// binary, against a real API server.
package ops

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"

	opsv1alpha1 "github.com/crossplane/crossplane/apis/v2/ops/v1alpha1"

	h "github.com/stillplane/stillplane/test/harness"
)

var suite = h.Suite{Flags: []string{"--enable-operations"}, NoWebhooks: true}

func TestMain(m *testing.M) { os.Exit(suite.Run(m)) }

// A world has a namespaced kind, Widget. A test's one Operation, CronOperation or
// WatchOperation is named for its ID.
type world struct {
	*h.Env
	widgets, operations, crons, watches h.Kind
}

func newWorld(e *h.Env) world {
	e.T.Helper()
	kind := func(name string) h.Kind { return e.Kind("ops.crossplane.io/v1alpha1", name).In("") }
	return world{Env: e, widgets: e.Own("Widget", h.Namespaced).Install(), operations: kind("Operation"), crons: kind("CronOperation"), watches: kind("WatchOperation")}
}

func parallel(t *testing.T) world {
	t.Helper()
	return newWorld(suite.Parallel(t))
}

func alone(t *testing.T) world {
	t.Helper()
	return newWorld(suite.Alone(t))
}

// function serves a function that Operations may call.
func (w world) function(suffix string, run func(*h.Call)) *h.Function {
	w.T.Helper()
	fn := w.Function(suffix, run)
	w.FunctionRevisions().Patch(fn.Name, "status: {capabilities: [Operation]}")
	// Once this has run, core has seen the capability, and no test loses an attempt to that.
	probe := w.Name("probe-" + suffix)
	fn.Set(func(*h.Call) {})
	w.operations.Temporary(probe, "spec: {pipeline: [%s]}", fn.Step("probe"))
	w.operations.Await(probe, succeeded)
	fn.Set(run)
	return fn
}

// calls leaves out that of the probe.
func calls(fn *h.Function) int { return fn.Calls()[""] - 1 }

func (w world) awaitCalls(fn *h.Function, n int) {
	w.T.Helper()
	fn.AwaitCalls("", n+1)
}

// settledAt asserts that core does nothing more, after exactly n calls.
func (w world) settledAt(fn *h.Function, n int) {
	w.T.Helper()
	w.awaitCalls(fn, n)
	w.Settle()
	if got := calls(fn); got != n {
		w.T.Fatalf("the function was called %d times, want %d", got, n)
	}
}

// put desires a Widget in the test's namespace.
func (w world) put(c *h.Call, name, format string, args ...any) {
	c.Compose(name, w.widgets, "{metadata: {name: %s, namespace: %s}, spec: {%s}}", name, w.ID, fmt.Sprintf(format, args...))
}

// A gate keeps calls waiting until it is opened.
type gate struct {
	opened chan struct{}
	open   func()
}

func newGate() gate {
	opened := make(chan struct{})
	return gate{opened, sync.OnceFunc(func() { close(opened) })}
}

func (g gate) wait(c *h.Call) {
	select {
	case <-g.opened:
	case <-c.Done:
	}
}

func (w world) children(label string) []h.Object {
	w.T.Helper()
	return w.operations.Live(label + "=" + w.ID)
}

// awaitChildren waits for exactly n children, which all pass the checks.
func (w world) awaitChildren(label string, n int, checks ...h.Check) (all []h.Object) {
	w.T.Helper()
	w.Eventually(func() error {
		all = w.children(label)
		if i := slices.IndexFunc(all, func(o h.Object) bool { return !o.Is(checks...) }); i >= 0 {
			return all[i].Check(checks...)
		}
		if len(all) != n {
			return fmt.Errorf("there are %d children, want %d", len(all), n)
		}
		return nil
	})
	return all
}

const (
	ofCron  = opsv1alpha1.LabelCronOperationName
	ofWatch = opsv1alpha1.LabelWatchOperationName

	pause   = `metadata: {annotations: {crossplane.io/paused: "true"}}`
	unpause = `metadata: {annotations: {crossplane.io/paused: null}}`
)

var (
	succeeded = h.Cond("Succeeded", "True", "PipelineSuccess")
	running   = h.Cond("Succeeded", "Unknown", "PipelineRunning")
)

func failed(texts ...string) h.Check {
	return h.Cond("Succeeded", "False", append(texts, "PipelineError")...)
}
